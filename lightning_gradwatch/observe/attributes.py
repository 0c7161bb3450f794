"""Searches a model's plain attributes for tensors and optimizers that it does not register."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from types import ModuleType
from typing import Any

from torch import Tensor, nn
from torch.optim import Optimizer

from ..compat.modules import plain_attributes, unwrapped

_LONGEST_CONTAINER = 4096
_DEPTH = 3


def hidden_in(model: nn.Module) -> Iterator[tuple[str, Any, bool]]:
    """Yield the path, the tensor or optimizer, and whether it belongs to a module in eval mode."""
    modules = dict(model.named_modules())
    seen = set(map(id, modules.values()))
    for path, module in modules.items():
        prefix = unwrapped(path)
        for name, value in plain_attributes(module).items():
            yield from _search(f"{prefix}.{name}" if prefix else name, value, seen, _DEPTH)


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
