"""Tells whether a model runs compiled code, which the tracer must stay out of."""

from __future__ import annotations

import inspect
from collections.abc import Iterable, Iterator
from contextlib import suppress
from functools import partial
from types import CodeType, FunctionType, ModuleType
from typing import Any

from torch import nn

from ..compat.modules import children_of, is_compiled
from .frames import is_user_code

_LONGEST_CONTAINER = 256
"""A longer container is data, and is not searched. What this search misses, the tracer notices when it runs."""


def runs_compiled_code(model: nn.Module) -> bool:
    """Look through the modules, their attributes, and all that the user's methods and functions refer to by name."""
    modules = list(model.modules())
    waiting: list[Any] = [*{type(module) for module in modules}]
    attributes = (value for module in modules for value in vars(module).values())
    # Most of what a module holds are empty tables of hooks.
    waiting += [value for value in attributes if callable(value) or (type(value) in (list, tuple, dict) and value)]
    waiting += [module for module in modules if is_compiled(module)]
    return reaches_compiled_code(waiting)


def reaches_compiled_code(values: Iterable[Any]) -> bool:
    waiting = list(values)
    seen: dict[int, Any] = {}
    while waiting:
        value = waiting.pop()
        if id(value) in seen:
            continue
        seen[id(value)] = value
        if is_compiled(value):
            return True
        waiting += _referents(value)
    return False


def _referents(value: Any) -> Iterator[Any]:
    if isinstance(value, type):
        for base in value.__mro__:
            if not base.__module__.startswith(("torch.", "builtins", "lightning.", "pytorch_lightning.")):
                yield from vars(base).values()
    elif type(value) in (list, tuple, dict) and len(value) <= _LONGEST_CONTAINER:
        yield from filter(callable, value.values() if type(value) is dict else value)
    elif isinstance(value, nn.Module):
        yield from children_of(value).values()
    elif isinstance(value, partial):
        yield value.func
    elif inspect.ismethod(value) or isinstance(value, (staticmethod, classmethod)):
        yield value.__func__
    elif isinstance(value, FunctionType):
        if "__wrapped__" in vars(value):
            yield vars(value)["__wrapped__"]
        if is_user_code(value.__code__):
            for cell in value.__closure__ or ():
                with suppress(ValueError):  # an empty cell
                    yield cell.cell_contents
            yield from named_by(value.__code__, value.__globals__)


def named_by(code: CodeType, scope: dict[str, Any]) -> Iterator[Any]:
    """The values in `scope`, and in its Python modules, that a piece of code mentions."""
    for name in code.co_names:
        found = scope.get(name)
        yield found
        if isinstance(found, ModuleType):
            # The code may call `module.function`, so each of its names is tried as an attribute.
            yield from (vars(found).get(attribute) for attribute in code.co_names)
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from named_by(constant, scope)
