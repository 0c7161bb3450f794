"""Holds the latest full statistics of every parameter."""

from __future__ import annotations

from collections.abc import Iterator, Mapping

import numpy as np

from .arrays import Floats, Ints, Mask
from .params import Params
from .statistics import LARGEST, SIZE, SQUARES, SUM, UPDATE_SQUARES, WEIGHT_SQUARES, Stats, derive


class StatsTable(Mapping[str, Stats]):
    """Maps parameter names to statistics. A gradient of None counts as all zero."""

    def __init__(self) -> None:
        self.names: list[str] = []
        self.sums: Floats = np.zeros((0, UPDATE_SQUARES + 1))
        self.measured = np.zeros(0, bool)
        self.is_none = np.zeros(0, bool)
        self.taken_at = -1
        self._slots: dict[str, int] = {}
        self._version = -1

    def follow_names(self, params: Params) -> None:
        if self._version == params.version:
            return
        self._version, names, aliases = params.version, params.names, params.aliases
        more = len(names) - len(self.names)
        self.names = list(names)
        self.sums = np.pad(self.sums, ((0, more), (0, 0)))
        self.measured, self.is_none = np.pad(self.measured, (0, more)), np.pad(self.is_none, (0, more))
        self._slots = {name: slot for slot, group in enumerate(aliases) for name in group}

    def set_gradients(self, slots: Ints, sums: Floats, sizes: Ints, is_none: Mask, scale: float = 1.0) -> None:
        self.sums[slots, :SIZE] = sums
        self.sums[slots, SIZE] = sizes
        if scale != 1:
            self.sums[slots, SQUARES] /= scale**2
            self.sums[slots[:, None], [SUM, LARGEST]] /= scale
        self.measured[slots], self.is_none[slots] = True, is_none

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
