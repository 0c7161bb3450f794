"""Keeps the batches of the current step for a replay, within a bound on the memory that this adds."""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ...measure.blocks import has_storage
from .random_state import RandomState, random_state_reader

MOST_BYTES = 32 << 20
_MOST_BATCHES = 32
_DEPTH = 6


@dataclass(slots=True)
class Batch:
    """A batch, and what is needed to run it again as it ran."""

    data: Any
    index: int
    random_state: RandomState
    loss: Tensor | None = None
    size: int = 0


class KeptBatches:
    """The running batch is alive anyway. Earlier ones of an accumulation window are kept while they are small."""

    def __init__(self, device: torch.device) -> None:
        self.batches: list[Batch] = []
        self.dropped_some = False
        self._random_state = random_state_reader(device)

    def add(self, data: Any, index: int) -> None:
        self.batches.append(Batch(data, index, self._random_state()))

    def batch_ends(self, loss: Tensor | None) -> None:
        """The step goes on with another batch. `loss` has no graph."""
        if not self.batches:
            return
        latest = self.batches[-1]
        latest.loss, latest.size = loss, sum(map(_size, leaves(latest.data)))
        if len(self.batches) >= _MOST_BATCHES or sum(batch.size for batch in self.batches) > MOST_BYTES:
            self.batches.pop()
            self.dropped_some = True

    def clear(self) -> None:
        self.batches.clear()
        self.dropped_some = False


def leaves(value: Any, depth: int = _DEPTH) -> Iterator[Any]:
    """What a batch holds in its containers and attributes."""
    parts: Any = None
    if isinstance(value, dict):
        parts = dict.values(value)
    elif isinstance(value, (list, tuple)):
        parts = value
    elif hasattr(value, "__dict__") and not isinstance(value, (Tensor, np.ndarray)) and not callable(value):
        parts = vars(value).values()
    if parts is None or not depth:
        yield value
    else:
        for part in list(parts):
            yield from leaves(part, depth - 1)


def same_data(real: Any, replayed: Any, current: Callable[[Tensor], Tensor]) -> bool:
    """Whether the replay has left its batch as it found it. If not, the step changes it, and had done so before."""
    ours, theirs = list(leaves(real)), list(leaves(replayed))
    pairs = zip(ours, theirs, strict=True)
    return len(ours) == len(theirs) and all(_same(first, second, current) for first, second in pairs)


def _same(first: Any, second: Any, current: Callable[[Tensor], Tensor]) -> bool:
    if isinstance(first, Tensor) and isinstance(second, Tensor):
        second = current(second)
        if (first.shape, first.dtype, first.device) != (second.shape, second.dtype, second.device):
            return False
        if not (has_storage(first) and has_storage(second)) or first.is_set_to(second):
            return True
        return bool(((first == second) | (first.isnan() & second.isnan())).all())
    if isinstance(first, np.ndarray):
        return np.array_equal(first, second, equal_nan=first.dtype.kind in "fc")
    return first is second or not isinstance(first, (int, float, str, Tensor)) or bool(first == second)


def _size(value: Any) -> int:
    if isinstance(value, Tensor):  # a view keeps all of its storage alive
        return value.untyped_storage().nbytes() if has_storage(value) else value.numel() * value.element_size()
    return value.nbytes if isinstance(value, np.ndarray) else sys.getsizeof(value)
