"""The history of a run, in bounded memory: curves, the size of each tensor's gradient, and the loss."""

from __future__ import annotations

import math
import statistics
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from enum import IntEnum
from typing import Any

import numpy as np
import numpy.typing as npt

from .arrays import Floats, Ints
from .norms import ClipCount, Distribution, Spike

_MAX_POINTS = 256


def bin_of(step: int, widest: int) -> range:
    """The steps that are kept together with this one. `widest` is a power of two, and doubles as a run goes on.

    The bins depend on nothing else, so those of any two runs nest, and can be compared. The early ones stay narrow,
    as a short trial may have to be compared with the start of a long run.
    """
    width = min(widest, 1 << max(0, step.bit_length() - 2))
    return range(step - step % width, step - step % width + width)


@dataclass(slots=True)
class Point:
    """The values of the steps in one bin. All but `nonfinite` are of the finite ones."""

    first_step: int = 0
    last_step: int = 0
    count: int = 0
    mean: float = 0.0
    low: float = math.inf
    high: float = -math.inf
    nonfinite: bool = False

    def merged(self, other: Point) -> Point:
        count = self.count + other.count
        share = other.count / max(1, count)
        return Point(
            first_step=min(self.first_step, other.first_step),
            last_step=max(self.last_step, other.last_step),
            count=count,
            mean=self.mean * (1 - share) + other.mean * share,
            low=min(self.low, other.low),
            high=max(self.high, other.high),
            nonfinite=self.nonfinite or other.nonfinite,
        )


class Curve:
    """A point keeps the mean, which unlike the maximum does not depend on how many steps it covers."""

    def __init__(self, widest: int = 1, points: list[Point] | None = None) -> None:
        self.widest = widest
        self.bins = {bin_of(point.first_step, widest).start: point for point in points or ()}
        self._steps = range(0)
        self._point = Point()

    def add(self, step: int, value: float) -> None:
        if step not in self._steps:
            self._open(step)
        point = self._point
        if step > point.last_step:
            point.last_step = step
        if not math.isfinite(value):
            point.nonfinite = True
            return
        point.count += 1
        point.mean += (value - point.mean) / point.count
        if value < point.low:
            point.low = value
        if value > point.high:
            point.high = value

    def points(self) -> list[Point]:
        """A last bin that has only just begun joins the one before, as its few values could look like a dip."""
        points = [self.bins[start] for start in sorted(self.bins)]
        if len(points) > 1 and 2 * points[-1].count < points[-2].count and not points[-1].nonfinite:
            points[-2:] = [points[-2].merged(points[-1])]
        return points

    def in_bins(self, widest: int) -> dict[int, Point]:
        """Return the points merged into bins that are at least as wide as its own, by the first step of each."""
        bins: dict[int, Point] = {}
        for start, point in self.bins.items():
            wider = bin_of(start, widest).start
            bins[wider] = bins[wider].merged(point) if wider in bins else point
        return bins

    def _open(self, step: int) -> None:
        while len(self.bins) >= _MAX_POINTS and bin_of(step, self.widest).start not in self.bins:
            self.widest = 2 * self.widest
            self.bins = self.in_bins(self.widest)
        self._steps = bin_of(step, self.widest)
        self._point = self.bins.setdefault(self._steps.start, Point(step, step))


GRADIENT, UPDATE, WEIGHT = _KINDS = range(3)
_MAX_BINS, _MAX_BINS_FOR_MANY, _MANY_PARAMS = 64, 32, 4096


class GradState(IntEnum):
    """What a gradient was in a bin, apart from its size. Of several states, the highest is kept."""

    UNSEEN = 0
    UNTRAINED = 1
    NONE = 2
    ZERO = 3
    NONFINITE = 4


class ParamHistory:
    """A level is the log10 of an RMS. Its mean over a bin is steady, and one spike does not hide the rest."""

    def __init__(self) -> None:
        self.widest = 1
        self.rows: dict[int, int] = {}
        """The row of each bin in the arrays, by the step on which that bin starts."""
        self.first_step = 0
        self.last_step = -1
        self.sums: npt.NDArray[np.float32] = np.zeros((len(_KINDS), 0, 0), np.float32)
        """`GRADIENT`, `UPDATE`, and the `WEIGHT` at each measured update, by row and by slot."""
        self.counts = np.zeros_like(self.sums)
        self.states: npt.NDArray[np.int8] = np.zeros((0, 0), np.int8)

    def add(self, kind: int, steps: Sequence[int], slots: Ints, levels: Floats) -> None:
        """`levels` has a row for each step, and a column for each slot."""
        if len(slots):
            rows, cuts = self._rows_for(steps, slots)
            self.sums[kind][rows, slots] += np.add.reduceat(levels, cuts[:-1])
            self.counts[kind][rows, slots] += np.diff(cuts)[:, None]

    def mark(self, steps: Sequence[int], slots: Ints, states: Ints | GradState) -> None:
        if len(slots) and len(steps):
            rows, _ = self._rows_for(steps, slots)
            self.states[rows, slots] = np.maximum(self.states[rows, slots], states)

    def spans(self) -> list[tuple[int, int]]:
        """The first and the last step of each bin, in order."""
        bins = (bin_of(start, self.widest) for start in sorted(self.rows))
        return [(max(steps[0], self.first_step), min(steps[-1], self.last_step)) for steps in bins]

    def in_order(self, size: int) -> tuple[Floats, Floats, Ints]:
        """The mean levels (NaN where there is none), their counts and the states, by bin and for `size` slots."""
        self._make_room(0, size)
        order = [row for _, row in sorted(self.rows.items())]
        sums, counts = (values[:, order, :size].astype(float) for values in (self.sums, self.counts))
        with np.errstate(all="ignore"):
            return sums / counts, counts, self.states[order, :size].astype(np.int64)

    def _rows_for(self, steps: Sequence[int], slots: Ints) -> tuple[Ints, list[int]]:
        """The rows that ascending steps fall in, as a column; and the positions at which they begin and end."""
        size = int(slots.max()) + 1
        most = _MAX_BINS if max(size, self.states.shape[1]) <= _MANY_PARAMS else _MAX_BINS_FOR_MANY
        self.first_step = min(self.first_step, steps[0]) if self.rows else steps[0]
        self.last_step = max(self.last_step, steps[-1])
        starts = self._starts(steps)
        while len(self.rows.keys() | starts.keys()) > most and self.widest <= self.last_step:
            self._widen()
            starts = self._starts(steps)
        rows = [self.rows.setdefault(start, len(self.rows)) for start in starts]
        self._make_room(len(self.rows), size)
        return np.array(rows)[:, None], [*starts.values(), len(steps)]

    def _starts(self, steps: Sequence[int]) -> dict[int, int]:
        starts, current = {}, range(0)
        for position, step in enumerate(steps):
            if step not in current:
                current = bin_of(step, self.widest)
                starts[current.start] = position
        return starts

    def _widen(self) -> None:
        self.widest *= 2
        if not self.rows:
            return
        old_starts, order = zip(*sorted(self.rows.items()), strict=True)
        starts = self._starts(old_starts)
        self.rows = {start: row for row, start in enumerate(starts)}
        cuts = list(starts.values())
        self.sums, self.counts = (np.add.reduceat(values[:, order], cuts, 1) for values in (self.sums, self.counts))
        self.states = np.maximum.reduceat(self.states[list(order)], cuts)

    def _make_room(self, rows: int, size: int) -> None:
        has_rows, has_size = self.states.shape
        if rows > has_rows or size > has_size:
            shape = max(rows, has_rows + 16) if rows > has_rows else has_rows, max(size, has_size)
            self.sums, self.counts, self.states = (_grown(old, shape) for old in (self.sums, self.counts, self.states))


def _grown(old: npt.NDArray[Any], shape: tuple[int, int]) -> npt.NDArray[Any]:
    """Pad the last two axes with zeros, in a tenth of the time that `np.pad` takes."""
    new = np.zeros(old.shape[:-2] + shape, old.dtype)
    new[..., : old.shape[-2], : old.shape[-1]] = old
    return new


_MAX_AVERAGED, _SHARE_AVERAGED = 10, 0.1
"""The latest loss is a mean over so many steps, as one batch is noisy, but over no more than this share of the run."""
_MAX_NONFINITE = 64
_NEAR_START = 0.15
"""A loss that has fallen by less than this share has not got anywhere."""


@dataclass(frozen=True)
class LossHistory:
    """The first loss and the latest. Values that are not finite are left out."""

    first: float = math.nan
    latest: float = math.nan
    recent: tuple[tuple[int, float], ...] = ()
    """The steps and values that `latest` is the mean of."""
    ended_nonfinite: bool = False
    """The last value that was read is NaN or infinite."""
    nonfinite_steps: tuple[int, ...] = ()
    """The latest steps on which it was."""
    when_saved: float = math.nan
    """The latest loss of the run that this one resumes."""

    def after(self, losses: Mapping[int, float]) -> LossHistory:
        """Add the losses of some steps, in order."""
        finite = [(step, value) for step, value in losses.items() if math.isfinite(value)]
        ended_nonfinite = not math.isfinite(losses[max(losses)]) if losses else self.ended_nonfinite
        bad = (*self.nonfinite_steps, *(step for step, value in losses.items() if not math.isfinite(value)))
        history = replace(self, ended_nonfinite=ended_nonfinite, nonfinite_steps=bad[-_MAX_NONFINITE:])
        if not finite:
            return history
        newest = finite[-1][0]
        span = min(_MAX_AVERAGED, _SHARE_AVERAGED * newest)
        recent = tuple((at, value) for at, value in (*self.recent, *finite) if at == newest or newest - at < span)
        first = self.first if abs(self.first) > 0 else finite[0][1]
        return replace(history, first=first, latest=statistics.fmean(value for _, value in recent), recent=recent)

    @property
    def seen_at(self) -> int:
        """The step of the latest finite value, or -1."""
        return self.recent[-1][0] if self.recent else -1

    @property
    def near_start(self) -> bool:
        """Whether the loss has been seen since the first steps, and is no better than it was then."""
        return self.seen_at > 2 and self.first - self.latest < _NEAR_START * abs(self.first)

    def before(self, step: int) -> float:
        """The mean of the recent values up to a step, or the first loss if there are none."""
        return statistics.fmean([value for at, value in self.recent if at <= step] or [self.first])

    def fell_by(self, factor: float) -> bool:
        return self.first - self.latest >= abs(self.first) * (1 - 1 / factor) > 0


MAX_OPTIMIZERS = 16
"""This many optimizers get curves and logged keys. Some libraries make one optimizer for each parameter."""


_MAX_KEYS = 16


@dataclass
class ValidationHistory:
    """The course of the validation loss, of each monitored value, and of the first other keys that validation logs."""

    curves: dict[str, Curve] = field(default_factory=dict)
    latest: dict[str, float] = field(default_factory=dict)
    loss_key: str = ""
    monitored: list[str] = field(default_factory=list)

    def add(self, step: int, values: Mapping[str, float]) -> None:
        for key, value in values.items():
            if key in self.curves or key in self.main_keys() or len(self.curves) < _MAX_KEYS:
                self.curves.setdefault(key, Curve()).add(step, value)
                self.latest[key] = value

    def step_of(self, key: str, value: float) -> int | None:
        """Return the last step of the first bin in which a key had this value as its lowest or highest."""
        points = self.curves[key].bins.values() if key in self.curves else ()
        steps = (
            point.last_step
            for point in points
            if any(math.isclose(value, extreme, rel_tol=1e-6) for extreme in (point.low, point.high))
        )
        return min(steps, default=None)

    def main_keys(self) -> list[str]:
        """Return the key of the loss and the monitored ones, or else the first that was logged."""
        return list(dict.fromkeys(filter(None, [self.loss_key, *self.monitored]))) or list(self.curves)[:1]


@dataclass
class Timeline:
    """All the curves of a run. Their size does not grow with the run."""

    params: ParamHistory = field(default_factory=ParamHistory)
    loss: Curve = field(default_factory=Curve)
    norms: Curve = field(default_factory=Curve)
    """The total gradient norm at each step of any optimizer."""
    update_ratios: Curve = field(default_factory=Curve)
    rates: dict[str, Curve] = field(default_factory=dict)
    """The highest learning rate of each optimizer, by its label."""
    norms_by_optimizer: dict[str, Curve] = field(default_factory=dict)
    """Empty unless there are several."""
    validation: ValidationHistory = field(default_factory=ValidationHistory)
    spikes: list[Spike] = field(default_factory=list)
    """Largest first."""
    norm_distribution: Distribution = field(default_factory=Distribution)
    clipping: ClipCount = field(default_factory=ClipCount)

    def add_losses(self, losses: Mapping[int, float]) -> None:
        for step, value in losses.items():
            self.loss.add(step, value)
        for position, spike in enumerate(self.spikes):
            if spike.step in losses:
                self.spikes[position] = replace(spike, loss=losses[spike.step])
