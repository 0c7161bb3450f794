"""What is known about each parameter, as arrays with one slot for each."""

from __future__ import annotations

from typing import Any

import numpy as np
import numpy.typing as npt

from .arrays import Floats, Ints, Mask
from .where import Where

HISTORY = (
    *("steps", "absent", "absent_since", "longest_gap", "is_none", "had_any", "had_nonzero", "has_moved"),
    *("log10_rms", "best", "first", "tiny_since", "resting_since", "owed_since"),
)
"""The columns that checkpoints keep."""


class ParamTable:
    """Slots are never reused for another name, so a slot number stays valid for the whole run."""

    size: Ints
    ndim: Ints
    exists: Mask
    is_buffer: Mask
    trainable: Mask
    optimized: Mask
    must_not_change: Mask
    """Listed in `frozen`."""
    steps: Ints
    """Observed steps of its own optimizer while it was trainable."""
    last_step: Ints
    absent: Ints
    """For how many of those steps in a row its gradient has been None or zero."""
    absent_since: Ints
    longest_gap: Ints
    is_none: Mask
    had_any: Mask
    had_nonzero: Mask
    norm: Floats
    log10_rms: Floats
    """The smoothed log10 of its gradient's RMS, over the steps on which that was not zero."""
    best: Floats
    first: Floats
    tiny_since: Ints
    """The value of `steps` when its gradient became too small to learn from, or -1."""
    lr: Floats
    scheduled: Mask
    """A scheduler owns its learning rate."""
    resting_since: Ints
    """The value of `steps` when its learning rate became zero, or -1."""
    owed_since: Ints
    """The step since which it has had gradients and its optimizer has never stepped, or -1."""
    has_moved: Mask
    dropped: Mask
    """Its gradient was there after backward, and gone at the step."""
    updated_externally: Mask
    """Something other than an observed optimizer trains it."""
    write_known: Mask
    """It is written outside the step, and that has been looked into."""

    def __init__(self) -> None:
        self.names: list[str] = []
        self.aliases: list[list[str]] = []
        self.dtypes: list[str] = []
        self.replaced_at: dict[int, Where] = {}
        self._columns: dict[str, tuple[Any, Any]] = {}
        for name in ("size", "ndim", "steps", "absent", "absent_since", "longest_gap"):
            self.column(name, 0)
        for name in ("exists", "is_buffer", "trainable", "optimized", "must_not_change", "is_none"):
            self.column(name, False)
        for name in (
            "had_any",
            "had_nonzero",
            "has_moved",
            "scheduled",
            "dropped",
            "updated_externally",
            "write_known",
        ):
            self.column(name, False)
        for name in ("norm", "log10_rms", "best", "first", "lr"):
            self.column(name, np.nan)
        for name in ("last_step", "tiny_since", "resting_since", "owed_since"):
            self.column(name, -1)
        self.version = 0
        """Goes up whenever the names may have changed."""

    def __len__(self) -> int:
        return len(self.names)

    def column(self, name: str, fill: bool | float) -> npt.NDArray[Any]:
        """A column that grows with the table. Fetch it anew for each use."""
        if name not in self._columns:
            self._columns[name] = fill, np.int64 if type(fill) is int else type(fill)
            setattr(self, name, np.full(len(self), *self._columns[name]))
        column: npt.NDArray[Any] = getattr(self, name)
        return column

    def settled(self, check: str) -> Mask:
        """The parameters that a check need not look into, because they are ignored or already reported."""
        return self.column(f"settled_{check}", False)

    def grow(self) -> None:
        self.version += 1
        for name, (fill, dtype) in self._columns.items():
            column = getattr(self, name)
            setattr(self, name, np.append(column, np.full(len(self) - len(column), fill, dtype)))

    def note_rate(self, slots: Ints, rate: Any, *, scheduled: bool) -> None:
        self.lr[slots] = rate = float(rate) if hasattr(rate, "__float__") else np.nan
        self.scheduled[slots] = scheduled
        since = self.resting_since[slots]
        self.resting_since[slots] = np.where(since < 0, self.steps[slots], since) if rate == 0 else -1

    def nothing(self) -> Mask:
        return np.zeros(len(self), bool)

    def mask(self, slots: Ints | list[int]) -> Mask:
        chosen = self.nothing()
        chosen[slots] = True
        return chosen

    @property
    def learning(self) -> Mask:
        """The parameters that an optimizer is meant to move."""
        return self.exists & self.trainable & self.optimized & (self.size > 0)
