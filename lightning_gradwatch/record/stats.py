"""The statistics of gradients and weights, and the table of the latest ones."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, fields

import numpy as np

from .arrays import Floats, Ints, Mask
from .params import Params

# The columns of a table of sums. All but the largest magnitude add up over blocks, shards and layers.
SQUARES, SUM, NONZERO, LARGEST, SIZE, WEIGHT_SQUARES, UPDATE_SQUARES = range(7)
_REFERENCE_QUANTILE = 0.9
"""High, as most layers may have vanished, but not the maximum, as one may be an outlier."""
_MINUTE_LEVELS = ((5, -4), (4, -6))
"""Pairs of the orders below the reference and the log10 of the RMS. The smaller a gradient, the less gap it takes."""
_MINUTE_NORM = 1e-6
"""A norm that is too small whatever the other gradients are."""


@dataclass(frozen=True)
class Stats(Mapping[str, float]):
    """The latest statistics of a gradient, read as attributes or by key. What was not measured is NaN."""

    norm: float
    rms: float
    mean: float
    max_abs: float
    zero_fraction: float
    weight_norm: float
    update_ratio: float

    def __getitem__(self, key: str) -> float:
        return vars(self)[key]

    def __iter__(self) -> Iterator[str]:
        return iter(STAT_NAMES)

    def __len__(self) -> int:
        return len(STAT_NAMES)


STAT_NAMES = tuple(field.name for field in fields(Stats))


def rms(norms: Floats | float, sizes: Ints) -> Floats:
    return norms / np.sqrt(np.maximum(sizes, 1))


def joint_level(levels: Floats, sizes: Ints, starts: Ints) -> Floats:
    """The level of each group of parameters that begins at `starts` on the last axis. NaN is left out."""
    known = ~np.isnan(levels)
    with np.errstate(all="ignore"):
        squares = np.add.reduceat(np.where(known, 100.0**levels, 0) * sizes, starts, -1)
        return 0.5 * np.log10(squares / np.add.reduceat(known * sizes, starts, -1))


def reference_level(levels: Floats) -> float:
    """The level (log10 of the RMS) of a model's larger gradients, against which a small one is judged."""
    ordered = np.sort(levels[np.isfinite(levels)])
    return float(ordered[int(_REFERENCE_QUANTILE * len(ordered))]) if len(ordered) else np.nan


def is_tiny(levels: Floats, sizes: Ints, reference: float) -> Mask:
    """The gradients that are far below the larger ones and small in themselves, or too small outright."""
    limit = max(min(reference - orders, ceiling) for orders, ceiling in _MINUTE_LEVELS)
    return (levels < limit) | (10**levels < rms(_MINUTE_NORM, sizes))


def combine(table: Floats, starts: Ints) -> Floats:
    """Merge the rows of a table of sums into groups that begin at `starts`."""
    merged: Floats = np.add.reduceat(table, starts)
    merged[:, LARGEST] = np.maximum.reduceat(table[:, LARGEST], starts)
    return merged


def derive(table: Floats) -> Floats:
    """Turn rows of sums into rows of statistics, in the order of `STAT_NAMES`."""
    squares, total, nonzero, largest, size, weight_squares, update_squares = table.T
    with np.errstate(all="ignore"):
        ratio = np.where(weight_squares > 0, np.sqrt(update_squares / weight_squares), np.nan)
        count = np.maximum(size, 1)
        of_gradient = [np.sqrt(squares), np.sqrt(squares / count), total / count, largest, (size - nonzero) / count]
        return np.array([*of_gradient, np.sqrt(weight_squares), ratio]).T


def median(values: Floats) -> float:
    """NaN if any is. On the few values of a small model, NumPy's own takes ten times as long."""
    ordered, middle = np.sort(values).tolist(), len(values) // 2
    return math.nan if not ordered or math.isnan(ordered[-1]) else (ordered[middle] + ordered[-1 - middle]) / 2


class StatsTable(Mapping[str, Stats]):
    """Maps parameter names to statistics. A gradient of None counts as all zero."""

    def __init__(self) -> None:
        self.names: list[str] = []
        self.sums: Floats = np.zeros((0, UPDATE_SQUARES + 1))
        self.measured = np.zeros(0, bool)
        self.taken_at = -1
        self._slots: dict[str, int] = {}
        self._version = -1

    def follow_names(self, params: Params) -> None:
        if self._version == params.version:
            return
        self._version = params.version
        more = len(params.names) - len(self.names)
        self.names = list(params.names)
        self.sums = np.pad(self.sums, ((0, more), (0, 0)))
        self.measured = np.pad(self.measured, (0, more))
        self._slots = {name: slot for slot, group in enumerate(params.aliases) for name in group}

    def set_gradients(self, slots: Ints, sums: Floats, sizes: Ints, scale: float = 1.0) -> None:
        self.sums[slots, :SIZE] = sums
        self.sums[slots, SIZE] = sizes
        if scale != 1:
            self.sums[slots, SQUARES] /= scale**2
            self.sums[slots[:, None], [SUM, LARGEST]] /= scale
        self.measured[slots] = True

    def set_weights(self, slots: Ints, squares: Floats) -> None:
        self.sums[slots, WEIGHT_SQUARES] = squares
        self.sums[slots, UPDATE_SQUARES] = np.nan

    def set_updates(self, slots: Ints, squares: Floats) -> None:
        self.sums[slots, UPDATE_SQUARES] = squares

    def __getitem__(self, name: str) -> Stats:
        slot = self._slots[name]
        if not self.measured[slot]:
            raise KeyError(f"{name!r} has no statistics, because no optimizer trained it on a measured step")
        return Stats(*derive(self.sums[slot : slot + 1])[0].tolist())

    def __iter__(self) -> Iterator[str]:
        return (self.names[slot] for slot in np.flatnonzero(self.measured))

    def __len__(self) -> int:
        return int(self.measured.sum())

    def __repr__(self) -> str:
        return repr(dict(self))
