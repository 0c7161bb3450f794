"""Finds tensors that collect gradients although the model's `parameters()` does not list them."""

from __future__ import annotations

import weakref
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from types import ModuleType
from typing import Any

from torch import Tensor, nn
from torch.optim import Optimizer

from ...core.naming import unwrapped
from ...core.where import NOWHERE, Where
from ...measure.blocks import has_memory, is_ordinary
from ...measure.fingerprints import fingerprint
from ...trace.graph import leaves
from ..param_registry import ParamRegistry

_MODULE_INTERNALS = frozenset(vars(nn.Module())) - {"_buffers"} | {
    "_trainer",
    "_fabric",
    "_hparams",
    "_hparams_initial",
}
_LONGEST_CONTAINER = 4096
_DEPTH = 3


@dataclass(frozen=True)
class UnregisteredTensor:
    path: str
    """The attribute that leads to it, or an empty string."""
    shape: tuple[int, ...]
    is_parameter: bool
    through_copy: bool
    """The attribute holds the result of an operation on it."""
    in_eval_mode: bool
    born_at: Where
    seen_before: bool
    changed: bool
    handled: bool
    """The user's code takes its gradient."""
    optimized: bool


@dataclass(frozen=True)
class _Holder:
    path: str
    through_copy: bool = False
    in_eval_mode: bool = False


class UnregisteredSearch:
    def __init__(self, registry: ParamRegistry) -> None:
        self._registry = registry
        self._candidates: dict[int, Tensor] = {}
        self._handled: set[int] = set()
        self._earlier: dict[int, tuple[weakref.ref[Tensor], int]] = {}
        self.optimized: set[int] = set()
        """The ids of the tensors in any optimizer that has stepped."""

    def add_graph(self, losses: Iterable[Tensor]) -> None:
        self._candidates.update((id(leaf), leaf) for leaf in leaves(losses) if id(leaf) not in self._registry.slots)

    def mark_handled(self, tensors: Iterable[Tensor]) -> None:
        self._handled.update(map(id, tensors))

    def held_optimizers(self) -> list[Optimizer]:
        return [value for _, value, _ in self._attributes() if isinstance(value, Optimizer)]

    def conclude(self) -> list[UnregisteredTensor]:
        registry, holders = self._registry, {}
        for path, value, in_eval_mode in self._attributes():
            if isinstance(value, Optimizer):
                self.optimized.update(id(param) for group in value.param_groups for param in group["params"])
            elif value.requires_grad and id(value) not in registry.slots:
                behind = [value] if value.is_leaf else leaves([value])
                if len(behind) == 1 and id(behind[0]) not in registry.slots:
                    if value.is_leaf or id(behind[0]) not in holders:
                        holders[id(behind[0])] = _Holder(path, not value.is_leaf, in_eval_mode)
                    self._candidates.setdefault(id(behind[0]), behind[0])

        found = [
            tensor
            for key, tensor in self._candidates.items()
            if key not in registry.slots and is_ordinary(tensor) and has_memory(tensor)
            if tensor.grad is not None or key in self.optimized
        ]
        checksums = fingerprint(found).checksums.tolist()
        unregistered = []
        for tensor, checksum in zip(found, checksums, strict=True):
            holder = holders.get(id(tensor), _Holder(""))
            known, earlier = self._earlier.get(id(tensor), (None, checksum))
            seen_before = known is not None and known() is tensor
            tensor_found = UnregisteredTensor(
                holder.path,
                tuple(tensor.shape),
                isinstance(tensor, nn.Parameter),
                holder.through_copy,
                holder.in_eval_mode,
                registry.born_at.get(id(tensor), NOWHERE) if isinstance(tensor, nn.Parameter) else NOWHERE,
                seen_before,
                changed=seen_before and earlier != checksum,
                handled=id(tensor) in self._handled,
                optimized=id(tensor) in self.optimized,
            )
            unregistered.append(tensor_found)
        self._earlier = {id(t): (weakref.ref(t), checksum) for t, checksum in zip(found, checksums, strict=True)}
        self._candidates, self._handled = {}, set()
        return unregistered

    def _attributes(self) -> Iterator[tuple[str, Any, bool]]:
        """Yield the tensors and optimizers behind the model's plain attributes."""
        modules = dict(self._registry.model.named_modules())
        seen = set(map(id, modules.values()))
        for path, module in modules.items():
            prefix = unwrapped(path)
            for key, value in vars(module).items():
                if key not in _MODULE_INTERNALS:
                    for name, item in value.items() if key == "_buffers" else [(key, value)]:
                        yield from _search(f"{prefix}.{name}" if prefix else name, item, seen, _DEPTH)


def _search(path: str, value: Any, seen: set[int], depth: int) -> Iterator[tuple[str, Any, bool]]:
    kind = type(value)
    if value is None or kind in (bool, int, float, str) or id(value) in seen:
        return
    seen.add(id(value))
    children: Iterable[tuple[str, Any]] = ()
    if issubclass(kind, (Tensor, Optimizer)):
        yield path, value, False
    elif issubclass(kind, nn.Module):
        yield from ((f"{path}.{name}", param, not value.training) for name, param in value.named_parameters())
    elif issubclass(kind, dict) and len(value) <= _LONGEST_CONTAINER:
        children = ((f"{path}[{key!r}]", item) for key, item in dict.items(value))
    elif issubclass(kind, (list, tuple, set)) and len(value) <= _LONGEST_CONTAINER:
        children = ((f"{path}[{position}]", item) for position, item in enumerate(value))
    elif kind.__dictoffset__ and not issubclass(kind, (type, ModuleType)) and "lightning" not in kind.__module__:
        children = ((f"{path}.{key}", item) for key, item in object.__getattribute__(value, "__dict__").items())
    if depth:
        for name, child in list(children):
            yield from _search(name, child, seen, depth - 1)
