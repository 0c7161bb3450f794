"""Paints a `LayerMap`. The page, TensorBoard and W&B all show this one picture."""

from __future__ import annotations

import numpy as np
import numpy.typing as npt
from PIL import Image, ImageColor, ImageDraw, ImageFont

from ..record.arrays import Floats
from ..record.history import GradState
from .layer_map import LayerMap, Panel

Pixels = npt.NDArray[np.uint8]

_STATES = {
    GradState.NONE: ("no gradient (None)", "#d7191c"),
    GradState.ZERO: ("exactly zero", "#ff9f1c"),
    GradState.NONFINITE: ("NaN or Inf", "#ff4fd8"),
    GradState.UNTRAINED: ("not being trained", "#d9d9d9"),
}
_FROM_SMALL_TO_LARGE = ("#ffffd9", "#c7e9b4", "#41b6c4", "#225ea8", "#081d58")
_INK, _FLAGGED = "#1d232a", "#b3120f"
_STEP_LABELS = 6

# In pixels
_WIDTH, _ABOVE, _BELOW, _GAP = 1052, 52, 76, 8
_ROW_HEIGHT, _LEAST_HEIGHT = 21, 126
_BAR_WIDTH, _ROOM_FOR_THE_BAR, _LONGEST_LABEL = 10, 72, 420
_FONT_SIZE = 14


def paint(layers: LayerMap) -> Image.Image:
    return _Painter(layers).picture


class _Painter:
    """The labels of the rows stand on the left, the panels side by side, and the legend below."""

    def __init__(self, layers: LayerMap) -> None:
        self._layers = layers
        self._row_height = max(_ROW_HEIGHT, _LEAST_HEIGHT // len(layers.rows))
        self._bottom = _ABOVE + self._row_height * len(layers.rows)
        self.picture = Image.new("RGB", (_WIDTH, self._bottom + _BELOW), "white")
        self._pen = ImageDraw.Draw(self.picture)
        self._font = ImageFont.load_default(_FONT_SIZE)
        self._write(_WIDTH // 2, 14, _in_ascii(layers.title), "mm")
        left = self._label_rows()
        room = (_WIDTH - left) // len(layers.panels)
        for position, panel in enumerate(layers.panels):
            self._panel(panel, left + position * room, room - _ROOM_FOR_THE_BAR)
        self._legend(left)

    def _label_rows(self) -> int:
        """Returns where the first panel can begin."""
        rows = self._layers.rows
        labels = [_in_ascii(f"{row.label}  [{row.checks}]" if row.checks else row.label) for row in rows]
        right = _GAP + min(_LONGEST_LABEL, round(max(map(self._font.getlength, labels))))
        for position, (row, label) in enumerate(zip(rows, labels, strict=True)):
            middle = _ABOVE + position * self._row_height + self._row_height // 2
            colour = _FLAGGED if row.checks else _INK
            self._write(right, middle, label, "rm", colour)
            if row.checks or row.is_odd:  # the font has no bold
                self._write(right + 1, middle, label, "rm", colour)
        return right + _GAP

    def _panel(self, panel: Panel, left: int, width: int) -> None:
        cells = _colours(panel.levels, panel)
        for state, (_, colour) in _STATES.items():
            cells[np.isnan(panel.levels) & (self._layers.states == state)] = ImageColor.getrgb(colour)
        self._stretch(cells, left, width)
        for top in range(_ABOVE + self._row_height, self._bottom, self._row_height):
            self._pen.line((left, top, left + width - 1, top), "white")
        self._write(left + width // 2, _ABOVE - 13, panel.title, "mm")
        self._label_steps(left, width)
        self._colour_bar(panel, left + width + _GAP)

    def _label_steps(self, left: int, width: int) -> None:
        steps = self._layers.first_steps
        for column in set(np.linspace(0, len(steps) - 1, _STEP_LABELS).round().astype(int).tolist()):
            middle = left + round((column + 0.5) * width / len(steps))
            self._pen.line((middle, self._bottom, middle, self._bottom + 4), _INK)
            self._write(middle, self._bottom + 15, str(steps[column]), "mm")
        is_even = len(set(np.diff(steps))) < 2
        self._write(left + width // 2, self._bottom + 34, "step" if is_even else "step (not to scale)", "mm")

    def _colour_bar(self, panel: Panel, left: int) -> None:
        height = self._bottom - _ABOVE
        self._stretch(_colours(np.linspace(panel.top, panel.bottom, height)[:, None], panel), left, _BAR_WIDTH)
        per_order = height / (panel.top - panel.bottom)
        for level in range(panel.top, panel.bottom - 1, -1 if per_order > _FONT_SIZE else -2):
            self._write(left + _BAR_WIDTH + 4, _ABOVE + round((panel.top - level) * per_order), f"1e{level}", "lm")

    def _legend(self, left: int) -> None:
        middle = self._bottom + 60
        for label, colour in _STATES.values():
            self._pen.rectangle((left, middle - 5, left + 20, middle + 5), colour)
            self._write(left + 26, middle, label, "lm")
            left += 48 + round(self._font.getlength(label))

    def _stretch(self, cells: Pixels, left: int, width: int) -> None:
        size = width, self._bottom - _ABOVE
        self.picture.paste(Image.fromarray(cells).resize(size, Image.Resampling.NEAREST), (left, _ABOVE))

    def _write(self, x: int, y: int, text: str, anchor: str, colour: str = _INK) -> None:
        self._pen.text((x, y), text, colour, self._font, anchor)


def _colours(levels: Floats, panel: Panel) -> Pixels:
    scale = np.array([ImageColor.getrgb(colour) for colour in _FROM_SMALL_TO_LARGE])
    stops = np.linspace(panel.bottom, panel.top, len(scale))
    channels = [np.interp(np.nan_to_num(levels), stops, channel) for channel in scale.T]
    return np.stack(channels, -1).astype(np.uint8)


def _in_ascii(text: str) -> str:
    """Pillow's own font has no other letters, and an escape says more than an empty box."""
    return text.encode("unicode_escape").decode()
