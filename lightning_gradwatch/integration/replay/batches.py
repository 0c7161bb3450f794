"""Keeps the batches of the current step for a finding, a capture and a replay, in bounded memory."""

from __future__ import annotations

import sys
from collections import UserDict
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import dataclass
from itertools import islice
from types import MemberDescriptorType, ModuleType
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ...compat.tensors import has_storage
from ...core.statistics import LARGEST
from ...measure.readable import has_memory, is_ordinary
from ...measure.statistics import sums
from ...options.schema import Options
from .global_state import RandomState, random_state_reader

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

    @property
    def as_it_came(self) -> Any:
        return self.data if self.entries is None else {**self.entries, **self.data}


class KeptBatches:
    """The running batch is alive anyway. Earlier ones of an accumulation window are kept while they are small."""

    def __init__(self, device: torch.device, options: Options) -> None:
        self.batches: list[Batch] = []
        self.at_fault: Batch | None = None
        """According to a replay."""
        self._keeps_all = options.capture
        self.dropped_some = False
        self._random_state = random_state_reader(device) if options.capture or options.explain == "replay" else tuple

    def add(self, data: Any, index: int) -> None:
        self.batches.append(Batch(data, index, self._random_state(), data.copy() if type(data) is dict else None))

    def batch_ends(self, loss: Tensor | None) -> None:
        """The step goes on with another batch. `loss` has no graph."""
        if not self.batches:
            return
        latest = self.batches[-1]
        latest.loss, latest.size = loss, sum(map(_size, parts_of((latest.data, latest.entries))))
        too_much = len(self.batches) >= _MOST_BATCHES or sum(batch.size for batch in self.batches) > MOST_BYTES
        if too_much and not self._keeps_all:
            self.batches.pop()
            self.dropped_some = True

    def clear(self) -> None:
        self.batches.clear()
        self.dropped_some, self.at_fault = False, None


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


def nonfinite_field(value: Any, path: str = "batch", depth: int = 4) -> tuple[str, tuple[int, ...]] | None:
    """The first part of a batch that holds a NaN or Inf, as an expression, and the rows of it that do."""
    if isinstance(value, Tensor):
        readable = is_ordinary(value) and (value.is_floating_point() or value.is_complex()) and has_memory(value)
        if not readable or np.isfinite(sums([value])[0, LARGEST]):
            return None
        return path, _rows(~value.detach().isfinite()) if has_storage(value) else ()
    if isinstance(value, (float, np.ndarray)):
        is_bad = np.asarray(value).dtype.kind in "fc" and not np.isfinite(value).all()
        return (path, _rows(torch.as_tensor(~np.isfinite(value)))) if is_bad else None
    if isinstance(value, (dict, UserDict)):
        parts: Iterable[tuple[str, Any]] = ((f"{path}[{key!r}]", part) for key, part in value.items())
    elif isinstance(value, (list, tuple)):
        parts = ((f"{path}[{position}]", part) for position, part in enumerate(value))
    elif _parts(value):
        parts = ((f"{path}.{name}", part) for name, part in _attributes(value).items())
    else:
        return None
    fields = (nonfinite_field(part, name, depth - 1) for name, part in islice(parts, _MOST_PARTS if depth else 0))
    return next(filter(None, fields), None)


def _rows(bad: Tensor) -> tuple[int, ...]:
    return tuple(bad.reshape(len(bad), -1).any(1).nonzero().flatten().tolist()) if bad.ndim else ()


def _attributes(value: Any) -> dict[str, Any]:
    """What an object holds in its `__dict__` and its `__slots__`, without running a property."""
    found = dict(object.__getattribute__(value, "__dict__")) if type(value).__dictoffset__ else {}
    for base in type(value).__mro__:
        for name, member in vars(base).items() if "__slots__" in vars(base) else ():
            if type(member) is MemberDescriptorType:
                with suppress(AttributeError):  # not set
                    found[name] = member.__get__(value)
    return found


def _parts(value: Any) -> Iterable[Any] | None:
    kind = type(value)
    if issubclass(kind, dict):
        return dict.values(value)
    if issubclass(kind, (list, tuple)):
        return list.__iter__(value) if issubclass(kind, list) else tuple.__iter__(value)
    if issubclass(kind, (Tensor, np.ndarray, ModuleType)) or callable(value):
        return None
    return _attributes(value).values() or None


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
    if type(first) in (int, float, str):
        return first is second or bool(first == second)
    return not isinstance(first, Tensor)


def _size(value: Any) -> int:
    if isinstance(value, Tensor):  # a view keeps all of its storage alive
        return value.untyped_storage().nbytes() if has_storage(value) else value.numel() * value.element_size()
    return value.nbytes if isinstance(value, np.ndarray) else sys.getsizeof(value)
