"""Reads a call to torch: its name, and which of its arguments go into its result."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any

from torch import Tensor

EXPORTS = frozenset(
    {
        "item",
        "tolist",
        "numpy",
        "__array__",
        "__float__",
        "__int__",
        "__bool__",
        "__index__",
        "__complex__",
        "__dlpack__",
    }
)
IMPORTS = frozenset({"tensor", "as_tensor", "asarray", "new_tensor", "full", "scalar_tensor"})
RANDOM = ("rand", "normal", "uniform", "bernoulli")

_VIEW_PROPERTIES = frozenset({"data", "grad", "T", "mT", "H", "mH", "real", "imag"})
_NOT_IN_PLACE = frozenset({"__int__", "__index__", "__invert__", "__iter__"})
_SHAPED_LIKE_OTHER = frozenset({"type_as", "expand_as", "view_as", "reshape_as", "to"})
_REPLACING = frozenset({"copy_", "fill_", "zero_", "set_", "normal_", "uniform_", "bernoulli_", "random_", "data="})


def name_of(func: Callable[..., Any]) -> str | None:
    """`data` for reading that property and `data=` for setting it. None for properties that hold no values."""
    name = getattr(func, "__name__", type(func).__name__)
    if name not in ("__get__", "__set__"):
        return name
    attribute = getattr(getattr(func, "__self__", None), "__name__", "")
    if name == "__set__":
        return attribute + "="
    return attribute if attribute in _VIEW_PROPERTIES else None


def leaves_of(value: Any) -> Iterator[Any]:
    if isinstance(value, dict):
        value = tuple(value.values())
    if not isinstance(value, (list, tuple)):
        yield value
    elif len(value) <= 64 or not isinstance(value[0], (int, float)):  # a long list of numbers is data
        for item in value:
            yield from leaves_of(item)


def tensors_in(value: Any) -> list[Tensor]:
    return [leaf for leaf in leaves_of(value) if isinstance(leaf, Tensor)]


def node_of(tensor: Tensor) -> Any:
    """Its `grad_fn`. Asking raises for a view that was made with gradients off and has been written to."""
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


def contributing(name: str, tensors: list[Tensor]) -> list[Tensor]:
    """Leave out the arguments that lend only their shape, dtype or device."""
    if name.endswith("_like") or name.startswith("new"):
        return tensors[1:]
    return tensors[:1] if name in _SHAPED_LIKE_OTHER else tensors


def replaces(name: str, func: Callable[..., Any], args: tuple[Any, ...]) -> bool:
    """Whether a write sets its target without reading it."""
    if name == "__setitem__":
        return covers_all(args[1])
    return name.removeprefix("_foreach_") in _REPLACING or getattr(func, "__module__", "") == "torch.nn.init"


def covers_all(index: Any) -> bool:
    parts = index if isinstance(index, tuple) else (index,)
    return all(part is Ellipsis or (isinstance(part, slice) and part == slice(None)) for part in parts)


def looks_like_write(name: str) -> bool:
    if name.endswith("__"):
        return name == "__setitem__" or (name.startswith("__i") and name not in _NOT_IN_PLACE)
    return name.endswith(("_", "="))
