"""Lays curves out on two axes, for the SVG that `charts.html` writes."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import groupby
from typing import NamedTuple

import numpy as np
import numpy.typing as npt

from ..naming import format_number
from ..record.arrays import Floats
from ..record.history import Point

WIDTH, HEIGHT = 510, 222
LEFT, RIGHT, TOP, BOTTOM = 62, 494, 6, 188
"""The edges of the area between the axes."""
LARGEST = 1e100
"""Larger values are drawn as this one, so that the span of an axis stays finite."""
_MOST_TICKS = 7
_FEW_POINTS = 40


@dataclass(frozen=True)
class Axis:
    """Turns values from `low` to `high` into pixels from `start` to `end`. A logarithmic one is given exponents."""

    low: float
    high: float
    start: int
    end: int
    is_logarithmic: bool = False
    is_whole: bool = False

    def __call__(self, values: npt.ArrayLike) -> Floats:
        values = np.clip(np.array(values, float), -LARGEST, LARGEST)
        return self._pixels(np.log10(values) if self.is_logarithmic else values)

    def ticks(self) -> list[tuple[float, str]]:
        """Return the pixel and the label of each tick. Ticks are 1, 2 or 5 times a power of ten apart."""
        least_gap = max((self.high - self.low) / _MOST_TICKS, 1 if self.is_whole or self.is_logarithmic else 0)
        power = 10.0 ** math.floor(math.log10(least_gap))
        gap = next(factor * power for factor in (1, 2, 5, 10) if factor * power >= least_gap)
        values = [gap * count for count in range(math.ceil(self.low / gap), math.floor(self.high / gap) + 1)]
        return list(zip(self._pixels(np.array(values)).tolist(), map(self._label, values), strict=True))

    def _label(self, value: float) -> str:
        if self.is_logarithmic:
            return format_number(10**value)
        return f"{value:,.0f}" if self.is_whole else f"{value:.5g}"

    @np.errstate(under="ignore")
    def _pixels(self, values: Floats) -> Floats:
        return np.round(self.start + (values - self.low) / (self.high - self.low) * (self.end - self.start), 1)


def step_axis(first: int, last: int) -> Axis:
    margin = 0.03 * (last - first) or 1
    return Axis(first - margin, last + margin, LEFT, RIGHT, is_whole=True)


def value_axis(lowest: float, highest: float, *, from_zero: bool, logarithmic_above: float) -> Axis:
    """The axis is logarithmic if `highest` exceeds `lowest` by that factor."""
    lowest, highest = (max(-LARGEST, min(value, LARGEST)) for value in (lowest, highest))
    is_logarithmic = highest > logarithmic_above * lowest > 0
    if is_logarithmic:
        lowest, highest = math.log10(lowest), math.log10(highest)
    elif lowest >= 0 and (from_zero or lowest == highest):
        lowest = 0.0
    margin = max(0.05 * (highest - lowest), 1e-3 * abs(highest))
    if margin < 1 / LARGEST:
        margin = 1.0
    return Axis(lowest - margin, highest + margin, BOTTOM, TOP, is_logarithmic)


class Line(NamedTuple):
    """A curve as SVG paths."""

    label: str
    mean: str
    band: str
    """The range of the values in each point."""
    has_dots: bool


def line_of(label: str, points: Sequence[Point], x: Axis, y: Axis) -> Line:
    """A point without a finite value leaves a gap."""
    means, bands = [], []
    for is_finite, group in groupby(points, lambda point: point.count > 0):
        if is_finite:
            stretch = list(group)
            across = x([(point.first_step + point.last_step) / 2 for point in stretch])
            mean, low, high = y([(point.mean, point.low, point.high) for point in stretch]).T
            means.append(f"M{_places(across, mean)}")
            if (low != high).any():
                bands.append(f"M{_places(across, high)} {_places(across[::-1], low[::-1])}Z")
    return Line(label, "".join(means), "".join(bands), len(points) <= _FEW_POINTS)


def _places(across: Floats, down: Floats) -> str:
    return " ".join(map("{},{}".format, across.tolist(), down.tolist()))
