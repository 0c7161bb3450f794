"""What is known about each parameter, as arrays with one slot for each."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, fields, replace
from typing import Any, ClassVar

import numpy as np
import numpy.typing as npt

from .arrays import Floats, Ints, Mask
from .where import Where


def _column(fill: bool | float) -> Any:
    return field(default=None, metadata={"fill": fill})


@dataclass(frozen=True, eq=False)
class Params:
    """A slot is a parameter's index in these arrays. It is never reused for another name.

    Only the observer writes to its own table. A record holds a read-only copy.
    """

    locked_with_record: ClassVar[bool] = True

    names: tuple[str, ...] = ()
    aliases: tuple[Sequence[str], ...] = ()
    """All the names of each, as a tied parameter has several."""
    dtypes: tuple[str, ...] = ()
    replaced_at: Mapping[int, Where] = field(default_factory=dict)
    """Where a new tensor was registered under an old name."""
    version: int = 0
    """Goes up whenever the names may have changed."""

    size: Ints = _column(0)
    ndim: Ints = _column(0)
    exists: Mask = _column(False)
    is_buffer: Mask = _column(False)
    trainable: Mask = _column(False)
    optimized: Mask = _column(False)
    must_not_change: Mask = _column(False)
    """Listed in `frozen`."""
    steps: Ints = _column(0)
    """Observed steps of its own optimizer while it was trainable."""
    last_step: Ints = _column(-1)
    absent: Ints = _column(0)
    """For how many of those steps in a row its gradient has been None or zero."""
    absent_since: Ints = _column(0)
    longest_gap: Ints = _column(0)
    is_none: Mask = _column(False)
    had_any: Mask = _column(False)
    had_nonzero: Mask = _column(False)
    had_nonfinite_cleaned: Mask = _column(False)
    norm: Floats = _column(np.nan)
    log10_rms: Floats = _column(np.nan)
    """Of its gradient, smoothed over the steps on which that was not zero."""
    best: Floats = _column(np.nan)
    """The highest `log10_rms` so far."""
    first: Floats = _column(np.nan)
    """The first `log10_rms`."""
    lr: Floats = _column(np.nan)
    scheduled: Mask = _column(False)
    """A scheduler owns its learning rate."""
    resting_since: Ints = _column(-1)
    """The value of `steps` when its learning rate became zero, or -1."""
    owed_since: Ints = _column(-1)
    """The step since which it has had gradients and its optimizer has never stepped, or -1."""
    has_moved: Mask = _column(False)
    dropped: Mask = _column(False)
    """Its gradient was there after backward, and gone at the step."""
    updated_externally: Mask = _column(False)
    """Something other than an observed optimizer trains it."""
    writes_hidden: Mask = _column(False)
    """Its updates cannot be told from other writes."""

    def __post_init__(self) -> None:
        self._grow()

    def __len__(self) -> int:
        return len(self.names)

    def rename(self, aliases: Sequence[Sequence[str]], dtypes: Sequence[str], replaced_at: Mapping[int, Where]) -> None:
        """For the observer's own table, which everything else refers to and which therefore changes in place."""
        assert self.size.flags.writeable
        vars(self).update(names=tuple(names[0] for names in aliases), aliases=tuple(aliases), dtypes=tuple(dtypes))
        vars(self).update(replaced_at=replaced_at, version=self.version + 1)
        self._grow()

    def _grow(self) -> None:
        for name, fill in _FILLS.items():
            if (column := vars(self)[name]) is None or len(column) < len(self.names):
                vars(self)[name] = padded(column, len(self.names), fill)

    def copy(self) -> Params:
        columns = {name: vars(self)[name].copy() for name in _FILLS}
        return replace(self, **columns)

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

    @property
    def unusual_gap(self) -> Ints:
        """For how many steps each gradient must be absent before that is worth a look."""
        return np.maximum(2, 2 * self.longest_gap + 1)


_FILLS = {column.name: column.metadata["fill"] for column in fields(Params) if column.metadata}


def padded(column: npt.NDArray[Any] | None, size: int, fill: bool | float) -> npt.NDArray[Any]:
    """A column of `size` values, which begins with those of `column`."""
    longer = np.full(size, fill, np.int64 if type(fill) is int else type(fill))
    if column is not None:
        longer[: len(column)] = column
    return longer
