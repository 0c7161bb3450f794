"""Copy on write for tensors: during a replay, memory that existed before it can be read and never changed."""

from __future__ import annotations

import sys
from collections.abc import Collection
from typing import Any

import torch
from torch import Tensor
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils._python_dispatch import TorchDispatchMode

from ...compat import modes
from ...measure.blocks import has_storage
from ...observe.run import NotReplayable
from ...trace.calls import map_leaves, tensors_in

MOST_BYTES = 256 << 20
_UNDECLARED_WRITES = ("running_mean", "running_var")  # the schemas of batch normalisation call them read-only
_RAW_ACCESS = frozenset(
    {"numpy", "__array__", "__dlpack__", "data_ptr", "untyped_storage", "storage", "apply_", "map_"}
)


class WriteGuard(TorchDispatchMode):
    """Sends the first write to an older storage, and every use after it, to a private copy of that storage."""

    def __init__(self, stand_ins: Collection[int]) -> None:
        """`stand_ins` are the ids of the tensors that share their values with the real ones."""
        super().__init__()  # type: ignore[no-untyped-call]
        self._stand_ins = stand_ins
        self._new: set[StorageWeakRef] = set()
        self._copies: dict[StorageWeakRef, torch.UntypedStorage] = {}

    def current(self, tensor: Tensor) -> Tensor:
        """A tensor's values as the replay has left them."""
        copy = self._copies.get(_key(tensor)) if self._copies and has_storage(tensor) else None
        if copy is None:
            return tensor
        with torch._C._DisableTorchDispatch():
            empty = torch.empty(0, dtype=tensor.dtype, device=tensor.device)
            return empty.set_(copy, tensor.storage_offset(), tensor.shape, tensor.stride())

    def is_new(self, tensor: Tensor) -> bool:
        return has_storage(tensor) and _key(tensor) in self._new

    def make_private(self, tensor: Tensor) -> None:
        if not has_storage(tensor):
            if id(tensor) in self._stand_ins:
                raise NotReplayable("the step writes to a sparse tensor")
        elif (key := _key(tensor)) not in self._new and key not in self._copies:
            storage = tensor.untyped_storage()
            if storage.nbytes() + sum(copy.nbytes() for copy in self._copies.values()) > MOST_BYTES:
                raise NotReplayable(f"the step writes to more than {MOST_BYTES >> 20} MB of tensors that outlive it")
            with torch._C._DisableTorchDispatch():
                self._copies[key] = storage.clone()

    def __torch_dispatch__(self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        with torch._C.DisableTorchFunction():
            given = tensors_in((args, kwargs))
            if func.is_view or torch.Tag.inplace_view in func.tags:  # it touches no values
                self._check_view(func, given)
                return func(*args, **kwargs)
            for target in _written(func, args, kwargs):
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
            with torch._C.DisableTorchFunction():
                if name != "tolist":
                    self._guard.make_private(args[0])
                args = (self._guard.current(args[0]), *args[1:])
        return func(*args, **kwargs)


def _key(tensor: Tensor) -> StorageWeakRef:
    """Keeps a storage's address from being reused, but not its memory from being freed."""
    return StorageWeakRef(tensor.untyped_storage())


def _written(func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[Tensor]:
    targets = []
    for position, formal in enumerate(func._schema.arguments):
        if (formal.alias_info and formal.alias_info.is_write) or formal.name in _UNDECLARED_WRITES:
            targets.append(args[position] if position < len(args) else kwargs.get(formal.name))
    return tensors_in(targets)
