"""The private APIs of torch's function modes, dispatch modes and compiler."""

from __future__ import annotations

import dis
import inspect
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import lru_cache
from itertools import takewhile
from types import CodeType, FrameType
from typing import Any, ClassVar

import torch
from torch.overrides import TorchFunctionMode, handle_torch_function

from ..naming import is_a
from . import private
from .patches import Function, SharedPatch

_listeners: dict[Callable[[], None], int] = {}


def _on_entry(original: Function, *args: Any) -> Any:
    compiler = original(*args)
    if compiler is not None:  # `torch.compiler.disable` asks too
        for listener, thread in _listeners.copy().items():
            if thread == threading.get_ident():
                listener()
    return compiler


# Dynamo has no hook for this, but from torch 2.6 on every compiled callable asks this function before its guards run.
_ENTRY = SharedPatch("torch._dynamo.eval_frame._callback_from_stance", _on_entry)


def listen(holder: object, listener: Callable[[], None]) -> None:
    """Call `listener` whenever this thread is about to run compiled code."""
    _listeners[listener] = threading.get_ident()
    _ENTRY.hold(holder)


def stop_listening(holder: object, listener: Callable[[], None]) -> None:
    _listeners.pop(listener, None)
    _ENTRY.release(holder)


def _without_the_compiler(original: Function, callback: object) -> Any:
    return original(None)


# The first is torch 2.4's, and the second 2.5's. Their `config.disable` would leave code uncompiled for good.
_SWITCHES = [
    SharedPatch(f"torch._dynamo.eval_frame.{name}", _without_the_compiler)
    for name in ("set_eval_frame", "_maybe_set_eval_frame")
]


@contextmanager
def eagerly() -> Iterator[None]:
    """While it lasts, compiled code runs uncompiled."""
    with ExitStack() as undo:
        if hasattr(torch.compiler, "set_stance"):
            undo.enter_context(torch.compiler.set_stance("force_eager"))
        else:
            for switch in _SWITCHES:
                switch.hold(undo)
                undo.callback(switch.release, undo)
        yield


_DISPATCHER = handle_torch_function.__code__


class InvisibleMode(TorchFunctionMode):
    """A mode of this package. It must leave every result as it would be with no mode at all."""

    entered = False
    """True until `leave_stack` succeeds. torch pops the mode during a call, so the stack cannot tell."""
    stays_at_the_bottom = False
    """Our other modes go above it, so that they are still called from the user's frames."""

    def enter_stack(self) -> None:
        """Go below other people's modes, each of which pops whatever is on top when it ends."""
        modes = _pop_all()
        below = list(takewhile(_keeps_the_bottom, modes))
        modes.insert(len(below), self)
        _push_all(modes)
        self.entered = True

    def leave_stack(self) -> bool:
        """Take this mode off the stack, wherever it lies. Returns whether it was there."""
        modes = _pop_all()
        _push_all([mode for mode in modes if mode is not self])
        found = any(mode is self for mode in modes)
        self.entered &= not found
        return found


def _keeps_the_bottom(mode: Any) -> bool:
    """The mode of `set_default_device` insists on the bottom. That of `with torch.device` pops the top."""
    if isinstance(mode, InvisibleMode):
        return mode.stays_at_the_bottom
    if not (is_a(mode, "DeviceContext") and hasattr(mode, "old_device")):
        return False
    return "_len_torch_function_stack" in type(mode).__enter__.__code__.co_names  # from torch 2.5 on


def _pop_all() -> list[Any]:
    """Empty this thread's stack, and return its modes from the bottom up."""
    return [private.pop_function_mode() for _ in range(private.function_mode_count())][::-1]


def _push_all(modes: list[Any]) -> None:
    for mode in modes:
        private.push_function_mode(mode)


def complete_arguments(func: Callable[..., Any], args: Any, kwargs: Any, caller: FrameType) -> dict[str, Any]:
    """`kwargs`, with the arguments that a function forgot to hand on to the mode, read from its own frame.

    `F.l1_loss` forgets `weight`, for one. `caller` is the frame that called the mode.
    """
    frame, kwargs = caller.f_back, kwargs or {}
    if caller.f_code is not _DISPATCHER or frame is None:
        return kwargs
    code = frame.f_code
    first_unfilled = max(code.co_posonlyargcount, min(len(args), code.co_argcount))
    names = code.co_varnames[first_unfilled : code.co_argcount + code.co_kwonlyargcount]
    missing = [name for name in names if name not in kwargs]
    if not missing or getattr(inspect.unwrap(func), "__code__", None) is not code or _rewrites(code, frame.f_lasti):
        return kwargs
    return {**kwargs, **{name: frame.f_locals[name] for name in missing}}


@lru_cache(maxsize=256)
def _rewrites(code: CodeType, offset: int) -> bool:
    """Whether code assigns to a parameter before `offset`. It may then have folded the missing one into another."""
    parameters = code.co_varnames[: code.co_argcount + code.co_kwonlyargcount]
    stores = (step for step in dis.get_instructions(code) if step.offset < offset and step.opname.startswith("STORE_"))
    names = (step.argval if isinstance(step.argval, tuple) else (step.argval,) for step in stores)
    return any(name in parameters for group in names for name in group)


def is_being_captured() -> bool:
    """Whether torch is transforming or recording the calls, so that a measurement would escape or be recorded too."""
    if private.current_transform() is not None or private.is_jit_tracing():
        return True
    return private.is_key_included(torch._C.DispatchKey.PreDispatch)


def asks_for_modes(code: CodeType) -> bool:
    """Whether code takes a slower path under a mode, as torch's transformer layers do. Their results then differ."""
    return "has_torch_function" in code.co_names and "overrides" in code.co_names


def _has_torch_function(original: Function, arguments: Any) -> bool:
    modes = _pop_all()
    _push_all([mode for mode in modes if not isinstance(mode, InvisibleMode)])
    try:
        return bool(original(arguments))
    finally:
        _pop_all()
        _push_all(modes)


class _KnownToTorchScript(SharedPatch):
    """TorchScript knows `has_torch_function` by its address, so each wrapper is registered and never freed."""

    _registered: ClassVar[list[Function]] = []

    def _wrap(self, original: Function) -> Function:
        wrapper = super()._wrap(original)
        self._registered.append(wrapper)
        private.register_builtin(wrapper, "aten::has_torch_function")
        return wrapper


HIDE_MODES = _KnownToTorchScript("torch.overrides.has_torch_function", _has_torch_function)
"""While it is held, code that `asks_for_modes` is not told of ours."""
