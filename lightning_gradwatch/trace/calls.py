"""Reads a call to torch: its name, and which of its arguments go into its result."""

from __future__ import annotations

from collections.abc import Callable
from functools import lru_cache
from typing import Any

import torch
from torch import Tensor

from ..analysis.operations import Kind, is_kind, kinds_of
from ..record.trace import OPAQUE, Operand, Source

_PLAIN = (bool, int, float, complex, str, type(None), type(Ellipsis), torch.dtype)
_MAX_NUMBERS = 8
_VIEW_PROPERTIES = frozenset({"data", "grad", "T", "mT", "H", "mH", "real", "imag"})


def name_of(func: Callable[..., Any]) -> str | None:
    """`data` for reading that property and `data=` for setting it. None for properties that hold no values."""
    name = getattr(func, "__name__", None) or type(func).__name__
    if name not in ("__get__", "__set__"):
        return name
    attribute = getattr(getattr(func, "__self__", None), "__name__", "")
    if name == "__set__":
        return attribute + "="
    return attribute if attribute in _VIEW_PROPERTIES else None


def leaves_of(value: Any) -> list[Any]:
    if isinstance(value, dict):
        value = tuple(value.values())
    elif not isinstance(value, (list, tuple)):
        return [value]
    leaves: list[Any] = []
    if len(value) <= 64 or not isinstance(value[0], (int, float)):  # a long list of numbers is data
        for item in value:
            if isinstance(item, (list, tuple, dict)):
                leaves += leaves_of(item)
            else:
                leaves.append(item)
    return leaves


def tensors_in(value: Any) -> list[Tensor]:
    return [value] if type(value) is Tensor else [leaf for leaf in leaves_of(value) if isinstance(leaf, Tensor)]


def tensors_and_numbers(args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[list[Tensor], tuple[float, ...]]:
    tensors, numbers = [], []
    for leaf in leaves_of((args, kwargs) if kwargs else args):
        if isinstance(leaf, Tensor):
            tensors.append(leaf)
        elif isinstance(leaf, (int, float)):
            numbers.append(leaf)
    return tensors, tuple(numbers[:_MAX_NUMBERS])


def node_of(tensor: Tensor) -> Any:
    """Return a tensor's `grad_fn`. Asking raises for a view that was made with gradients off and then written to."""
    try:
        return tensor.grad_fn
    except RuntimeError:
        return None


def map_leaves(value: Any, kind: type, convert: Callable[[Any], Any]) -> Any:
    if isinstance(value, kind):
        return convert(value)
    if isinstance(value, dict):
        return {key: map_leaves(item, kind, convert) for key, item in value.items()}
    if type(value) in (list, tuple):
        return type(value)(map_leaves(item, kind, convert) for item in value)
    return value


def as_plain_data(value: Any, operands: dict[int, Operand]) -> Any:
    """The arguments of a call, with nothing in them that could keep a tensor or the user's objects alive.

    `operands` stand for its ordinary tensors, by their ids.
    """
    if isinstance(value, (list, tuple)) and (len(value) <= 64 or not isinstance(value[0], (int, float))):
        parts = [operands.get(id(part)) or as_plain_data(part, operands) for part in value]
        return parts if isinstance(value, list) else tuple(parts)
    if isinstance(value, _PLAIN):
        return value
    if isinstance(value, Tensor):
        return operands.get(id(value), OPAQUE)
    if isinstance(value, slice) and all(isinstance(part, _PLAIN) for part in (value.start, value.stop, value.step)):
        return value
    return OPAQUE


class Traits:
    """What the recorder asks about every call, and its name alone decides."""

    def __init__(self, name: str) -> None:
        kinds = kinds_of(name)
        self.reads_values = Kind.METADATA not in kinds
        self.imports = Kind.IMPORT in kinds
        self.exports = Kind.EXPORT in kinds
        self.detaches = Kind.DETACHMENT in kinds
        self.uninitialised = Kind.UNINITIALISED in kinds
        self.may_compare = is_kind(name, Kind.COMPARES | Kind.SUBTRACTION | Kind.MULTIPLICATION)
        sources = Source.RANDOM if Kind.RANDOM in kinds else Source.BOUND if Kind.BOUND in kinds else Source.NOTHING
        self.sources = sources.value
        self.contributing = slice(None)
        """The tensors whose values go into the result. The others lend only their shape, dtype or device."""
        if Kind.SHAPED_LIKE_FIRST in kinds:
            self.contributing = slice(1, None)
        elif Kind.SHAPED_LIKE_SECOND in kinds:
            self.contributing = slice(1)


traits_of = lru_cache(maxsize=4096)(Traits)


def replaces(name: str, func: Callable[..., Any], args: tuple[Any, ...]) -> bool:
    """Whether a write sets its target without reading it."""
    if name == "__setitem__":
        parts = args[1] if isinstance(args[1], tuple) else (args[1],)
        return all(part is Ellipsis or (isinstance(part, slice) and part == slice(None)) for part in parts)
    return is_kind(name, Kind.OVERWRITE) or getattr(func, "__module__", "") == "torch.nn.init"
