"""Keeps the batches of the current step for a replay, within a bound on the memory that this adds."""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from itertools import islice
from types import ModuleType
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ...compat.tensors import has_storage
from .global_state import RandomState, random_state_reader
from .stand_in import Withheld, slot_values

MOST_BYTES = 32 << 20
_MOST_BATCHES = 32
_MOST_PARTS = 2000


@dataclass(slots=True)
class Batch:
    """A batch, and what is needed to run it again as it ran."""

    data: Any
    index: int
    random_state: RandomState
    entries: dict[Any, Any] | None
    """Of a dictionary as it came, because steps often pop their labels."""
    loss: Tensor | None = None
    size: int = 0


class KeptBatches:
    """The running batch is alive anyway. Earlier ones of an accumulation window are kept while they are small."""

    def __init__(self, device: torch.device) -> None:
        self.batches: list[Batch] = []
        self.dropped_some = False
        self._random_state = random_state_reader(device)

    def add(self, data: Any, index: int) -> None:
        self.batches.append(Batch(data, index, self._random_state(), data.copy() if type(data) is dict else None))

    def batch_ends(self, loss: Tensor | None) -> None:
        """The step goes on with another batch. `loss` has no graph."""
        if not self.batches:
            return
        latest = self.batches[-1]
        latest.loss, latest.size = loss, sum(map(_size, parts_of((latest.data, latest.entries))))
        if len(self.batches) >= _MOST_BATCHES or sum(batch.size for batch in self.batches) > MOST_BYTES:
            self.batches.pop()
            self.dropped_some = True

    def clear(self) -> None:
        self.batches.clear()
        self.dropped_some = False


def parts_of(batch: Any) -> list[Any]:
    """What a batch holds in its containers and attributes, the nearest first. None of the user's code is run."""
    found, waiting, seen = [], [batch], set()
    for value in waiting:
        if id(value) in seen and type(value) not in (int, float, str):
            continue
        seen.add(id(value))
        if (parts := _parts(value)) is None:
            found.append(value)
        else:
            waiting += islice(parts, max(0, _MOST_PARTS - len(waiting)))
    return found


def _parts(value: Any) -> Iterable[Any] | None:
    kind = type(value)
    if issubclass(kind, dict):
        return dict.values(value)
    if issubclass(kind, (list, tuple)):
        return list.__iter__(value) if issubclass(kind, list) else tuple.__iter__(value)
    if issubclass(kind, (Tensor, np.ndarray, ModuleType, Withheld)) or callable(value):
        return None
    parts = list(object.__getattribute__(value, "__dict__").values()) if kind.__dictoffset__ else []
    return [*parts, *slot_values(value).values()] or None


def same_data(real: Any, replayed: Any, current: Callable[[Tensor], Tensor]) -> bool:
    """Whether the replay has left its batch as it found it. If not, the step changes it, and had done so before."""
    ours, theirs = parts_of(real), parts_of(replayed)
    pairs = zip(ours, theirs, strict=True)
    return len(ours) == len(theirs) and all(_same(first, second, current) for first, second in pairs)


def _same(first: Any, second: Any, current: Callable[[Tensor], Tensor]) -> bool:
    if issubclass(type(first), Tensor) and issubclass(type(second), Tensor):
        second = current(second)
        if (first.shape, first.dtype, first.device) != (second.shape, second.dtype, second.device):
            return False
        if not (has_storage(first) and has_storage(second)) or first.is_set_to(second):
            return True
        return bool(((first == second) | (first.isnan() & second.isnan())).all())
    if type(first) is type(second) is np.ndarray and first.dtype.kind != "O":
        return np.array_equal(first, second, equal_nan=first.dtype.kind in "fc")
    if type(first) in (int, float, str) and type(second) is not Withheld:
        return first is second or bool(first == second)
    return not isinstance(first, Tensor) or type(second) is Withheld


def _size(value: Any) -> int:
    if isinstance(value, Tensor):  # a view keeps all of its storage alive
        return value.untyped_storage().nbytes() if has_storage(value) else value.numel() * value.element_size()
    return value.nbytes if isinstance(value, np.ndarray) else sys.getsizeof(value)
