"""Copy on write for tensors: during a replay, memory that existed before it can be read and never changed."""

from __future__ import annotations

import sys
from collections.abc import Collection
from typing import Any

import torch
from torch import Tensor

from ...compat import modes
from ...compat.tensors import (
    DispatchMode,
    StoragePin,
    has_storage,
    without_dispatch_modes,
    without_function_modes,
    written_arguments,
)
from ...observe.run import NotReplayable
from ...trace.calls import map_leaves, tensors_in

MOST_BYTES = 256 << 20
HAS_COLLECTIVES = "the step has collectives of its own"
_RAW_ACCESS = frozenset(
    {"numpy", "__array__", "__dlpack__", "data_ptr", "untyped_storage", "storage", "apply_", "map_"}
)


class WriteGuard(DispatchMode):
    """Sends the first write to an older storage, and every use after it, to a private copy of that storage."""

    def __init__(self, aliases: Collection[int]) -> None:
        """`aliases` are the ids of the tensors that share their values with the real ones."""
        super().__init__()  # type: ignore[no-untyped-call]
        self._aliases = aliases
        self._new: set[StoragePin] = set()
        self._copies: dict[StoragePin, torch.UntypedStorage] = {}

    def current(self, tensor: Tensor) -> Tensor:
        """A tensor's values as the replay has left them."""
        copy = self._copies.get(_key(tensor)) if self._copies and has_storage(tensor) else None
        if copy is None:
            return tensor
        with without_dispatch_modes():
            empty = torch.empty(0, dtype=tensor.dtype, device=tensor.device)
            return empty.set_(copy, tensor.storage_offset(), tensor.shape, tensor.stride())

    def is_new(self, tensor: Tensor) -> bool:
        return has_storage(tensor) and _key(tensor) in self._new

    def make_private(self, tensor: Tensor) -> None:
        if not has_storage(tensor):
            if id(tensor) in self._aliases:
                raise NotReplayable("the step writes to a sparse tensor")
        elif (key := _key(tensor)) not in self._new and key not in self._copies:
            storage = tensor.untyped_storage()
            if storage.nbytes() + sum(copy.nbytes() for copy in self._copies.values()) > MOST_BYTES:
                raise NotReplayable(f"the step writes to more than {MOST_BYTES >> 20} MB of tensors that outlive it")
            with without_dispatch_modes():
                self._copies[key] = storage.clone()

    def __torch_dispatch__(self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        with without_function_modes():
            if "c10d" in func.namespace:  # the other ranks would not join it
                raise NotReplayable(HAS_COLLECTIVES)
            given = tensors_in((args, kwargs))
            if func.is_view or torch.Tag.inplace_view in func.tags:  # it touches no values
                self._check_view(func, given)
                return func(*args, **kwargs)
            for target in tensors_in(written_arguments(func, args, kwargs)):
                self.make_private(target)
            swapped = {id(tensor): self.current(tensor) for tensor in given}
            args, kwargs = map_leaves((args, kwargs), Tensor, lambda tensor: swapped[id(tensor)])
            result = func(*args, **kwargs)
            older = {_key(tensor) for tensor in swapped.values() if has_storage(tensor)}
            self._new |= {_key(tensor) for tensor in tensors_in(result) if has_storage(tensor)} - older
            originals = {id(swapped[id(tensor)]): tensor for tensor in given}
            return map_leaves(result, Tensor, lambda tensor: originals.get(id(tensor), tensor))

    def _check_view(self, func: Any, given: list[Tensor]) -> None:
        if not has_storage(given[0]):
            return
        if func is torch.ops.aten.lift_fresh.default and given[0].untyped_storage().resizable():
            self._new.add(_key(given[0]))  # from `torch.tensor`, and not from a NumPy array
        if func.__name__.startswith("resize") and _key(given[0]) not in self._new:
            raise NotReplayable("the step resizes a tensor that outlives it")


class RawAccessGuard(modes.InvisibleMode):
    """Gives private memory to whatever would reach a tensor's values behind torch's back, as NumPy does."""

    def __init__(self, guard: WriteGuard) -> None:
        super().__init__()
        self._guard = guard

    def __torch_function__(self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None) -> Any:
        kwargs = modes.complete_arguments(func, args, kwargs, sys._getframe(1))
        name = getattr(func, "__name__", "")
        if (name in _RAW_ACCESS or name == "tolist") and args and isinstance(args[0], Tensor):
            with without_function_modes():
                if name != "tolist":
                    self._guard.make_private(args[0])
                args = (self._guard.current(args[0]), *args[1:])
        return func(*args, **kwargs)


def _key(tensor: Tensor) -> StoragePin:
    return StoragePin(tensor.untyped_storage())
