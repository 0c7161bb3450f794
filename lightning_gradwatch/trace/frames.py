"""Finds the user's line in the call stack."""

from __future__ import annotations

import linecache
import os
import re
import sys
import sysconfig
from enum import Enum, auto
from functools import lru_cache
from types import CodeType, FrameType
from typing import NamedTuple

import torch

from ..findings import Location

_OURS = os.path.dirname(os.path.dirname(__file__)) + os.sep
_TORCH = os.path.dirname(torch.__file__) + os.sep
_STDLIB = sysconfig.get_paths()["stdlib"] + os.sep
_LIGHTNING = re.compile(
    r"/(?:lightning/(?:pytorch|fabric)|pytorch_lightning|lightning_fabric|lightning_utilities)/"
    r"(?:(?P<loop>trainer|loops)/|(?:accelerators|callbacks|core|loggers|overrides|plugins|strategies|utilities)/"
    r"|fabric\.py|wrappers\.py)"
)


class Where(NamedTuple):
    location: Location | None = None
    user_location: Location | None = None
    via: str = ""
    """The function of torch or Lightning that was called at `location`, if it is written in Python."""


NOWHERE = Where()


class _Owner(Enum):
    GLUE = auto()
    FRAMEWORK = auto()
    LOOP = auto()
    LIBRARY = auto()
    USER = auto()


@lru_cache(maxsize=4096)
def _owner(path: str) -> _Owner:
    if lightning := _LIGHTNING.search(path.replace(os.sep, "/")):
        return _Owner.LOOP if lightning["loop"] else _Owner.FRAMEWORK
    if path.startswith(_TORCH):
        return _Owner.FRAMEWORK
    if path.startswith((_OURS, "<frozen", "<eval_with_key")):
        return _Owner.GLUE
    if "-packages" + os.sep in path:
        return _Owner.LIBRARY
    return _Owner.GLUE if path.startswith(_STDLIB) else _Owner.USER


def is_users(code: CodeType) -> bool:
    return _owner(code.co_filename) is _Owner.USER


@lru_cache(maxsize=4096)
def _location(path: str, line: int, function: str) -> Location:
    return Location(path, line, function, linecache.getline(path, line).strip())


def here(frame: FrameType | None = None) -> Where:
    """The innermost lines outside the frameworks, and outside all installed packages."""
    frame = frame or sys._getframe(1)
    location, via = None, ""
    while frame is not None:
        code = frame.f_code
        owner = _owner(code.co_filename)
        if owner is _Owner.LOOP:  # beyond lies only the call to `fit`, which is never at fault
            break
        generated = code.co_filename == "<string>" and code.co_name == "__init__"
        if owner in (_Owner.LIBRARY, _Owner.USER) and not generated:
            place = _location(code.co_filename, frame.f_lineno, code.co_name)
            location = location or place
            if owner is _Owner.USER:
                return Where(location, place, via)
        elif owner is _Owner.FRAMEWORK and location is None:
            via = code.co_name
        frame = frame.f_back
    return Where(location, None, via)


def _framework_frame(function: str, file: str, *, nearby: bool) -> FrameType | None:
    frame: FrameType | None = sys._getframe(1)
    while frame is not None:
        code = frame.f_code
        if code.co_name == function and code.co_filename.endswith(file):
            return frame
        if nearby and _owner(code.co_filename) not in (_Owner.GLUE, _Owner.FRAMEWORK):
            break
        frame = frame.f_back
    return None


def enclosing_function_call() -> Where | None:
    """Where the custom autograd Function that is now running its forward was applied, if one is."""
    frame = _framework_frame("apply", os.path.join("autograd", "function.py"), nearby=False)
    return here(frame)._replace(via=getattr(frame.f_locals.get("cls"), "__name__", "")) if frame else None


def grad_mode_switch() -> Where:
    """The `with torch.no_grad()` line that is being entered, or the decorator that does the same."""
    where = here()
    frame = _framework_frame("decorate_context", "_contextlib.py", nearby=True)
    code = getattr(frame.f_locals.get("func"), "__code__", None) if frame else None
    if code is None or _owner(code.co_filename) not in (_Owner.LIBRARY, _Owner.USER):
        return where
    decorator = _location(code.co_filename, code.co_firstlineno, code.co_name)
    return Where(decorator, decorator if is_users(code) else where.user_location)
