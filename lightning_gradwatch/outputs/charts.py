"""Lays curves out on two axes, for the SVG that `charts.html` writes."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import groupby
from typing import NamedTuple

from ..naming import format_number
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

    def __call__(self, value: float) -> float:
        value = max(-LARGEST, min(value, LARGEST))
        return self._pixel(math.log10(value) if self.is_logarithmic else value)

    def ticks(self) -> list[tuple[float, str]]:
        """Return the pixel and the label of each tick. Ticks are 1, 2 or 5 times a power of ten apart."""
        least_gap = max((self.high - self.low) / _MOST_TICKS, 1 if self.is_whole or self.is_logarithmic else 0)
        power = 10.0 ** math.floor(math.log10(least_gap))
        gap = next(factor * power for factor in (1, 2, 5, 10) if factor * power >= least_gap)
        values = [gap * count for count in range(math.ceil(self.low / gap), math.floor(self.high / gap) + 1)]
        return [(self._pixel(value), self._label(value)) for value in values]

    def _label(self, value: float) -> str:
        if self.is_logarithmic:
            return format_number(10**value)
        return f"{value:,.0f}" if self.is_whole else f"{value:.5g}"

    def _pixel(self, value: float) -> float:
        return round(self.start + (value - self.low) / (self.high - self.low) * (self.end - self.start), 1)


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

    def places(stretch: Sequence[Point], value: Callable[[Point], float]) -> str:
        return " ".join(f"{x((point.first_step + point.last_step) / 2)},{y(value(point))}" for point in stretch)

    means, bands = [], []
    for is_finite, group in groupby(points, lambda point: point.count > 0):
        if is_finite:
            stretch = list(group)
            means.append(f"M{places(stretch, lambda point: point.mean)}")
            upper, lower = places(stretch, lambda point: point.high), places(stretch[::-1], lambda point: point.low)
            bands.append(f"M{upper} {lower}Z")
    return Line(label, "".join(means), "".join(bands), len(points) <= _FEW_POINTS)
