"""Intercepts the calls to torch during a traced step, and gets out of the way wherever that would change a result."""

from __future__ import annotations

import os
import sys
import threading
import weakref
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from typing import Any

import torch
from torch import nn
from torch.nn.modules.module import register_module_forward_hook, register_module_forward_pre_hook
from torch.overrides import TorchFunctionMode
from torch.utils._device import DeviceContext

from . import calls
from .facts import Trace
from .recorder import Recorder, Subject

_MOST_OPS = 400_000
_BACKWARD = (torch.Tensor.backward, torch.autograd.backward)
_FAST_PATHS = (nn.TransformerEncoder, nn.TransformerEncoderLayer, nn.MultiheadAttention)
_open: weakref.WeakSet[Tracer] = weakref.WeakSet()


class Tracer(TorchFunctionMode):
    """Records from construction until `close`. A fault of its own ends the recording, never the user's call."""

    def __init__(self, subject: Subject, slots_of_module: Mapping[int, Sequence[int]]) -> None:
        super().__init__()
        self.recorder = Recorder(subject)
        self.paused = False
        self.error: Exception | None = None
        self._slots_of_module = slots_of_module
        self._thread = threading.get_ident()
        self._closed = self._must_return = False
        self._aside_for: nn.Module | None = None
        self._hooks = [
            register_module_forward_pre_hook(self._module_starts),
            register_module_forward_hook(self._module_ends, always_call=True),
        ]
        _open.add(self)
        self._enter_stack()

    def close(self) -> Trace:
        self.detach()
        with torch.no_grad():
            self.recorder.flow.extents.fetch()
        return self.recorder.trace

    def detach(self) -> None:
        self._closed = True
        for hook in self._hooks:
            hook.remove()
        self._leave_stack()
        _open.discard(self)

    def pause(self) -> bool:
        """Let calls pass as if there were no tracer. Returns whether it was running."""
        if self.paused:
            return False
        # Inside a backward pass torch has already taken the mode off the stack, and will put it back.
        self.paused, self._must_return = True, self._leave_stack()
        return True

    def resume(self) -> None:
        if self.paused and not self._closed:
            self.paused = False
            if self._must_return:
                self._enter_stack()

    def __torch_function__(self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if torch.compiler.is_compiling():
            return func(*args, **kwargs)
        name = calls.name_of(func) if self._recording() else None
        if name is None:
            return func(*args, **kwargs)
        if func in _BACKWARD:
            with ExitStack() as stack:
                self._guarded(lambda: stack.enter_context(self.recorder.backward(args[0], self._fail)))
                result = func(*args, **kwargs)
                self._guarded(stack.close)
            return result
        call = self._guarded(self.recorder.before, name, func, args, kwargs)
        result = func(*args, **kwargs)
        if call is not None:
            self._guarded(self.recorder.after, call, result)
        return result

    def _recording(self) -> bool:
        if self.paused or self._closed or self.error or threading.get_ident() != self._thread:
            return False
        # Tensors inside `vmap` and its kin must not escape it, so they cannot be measured.
        if len(self.recorder.trace.ops) > _MOST_OPS or torch._C._functorch.peek_interpreter_stack() is not None:
            self.recorder.trace.complete = False
            return False
        return True

    def _guarded(self, action: Callable[..., Any], *args: Any) -> Any:
        try:
            with torch._C.DisableTorchFunction():
                return action(*args)
        except Exception as error:
            self._fail(error)
            return None

    def _fail(self, error: Exception) -> None:
        self.error = self.error or error

    def _module_starts(self, module: nn.Module, args: Any) -> None:
        if torch.compiler.is_compiling() or threading.get_ident() != self._thread:
            return
        if not self.paused:
            self.recorder.trace.called.update(self._slots_of_module.get(id(module), ()))
        if self._aside_for is None and isinstance(module, _FAST_PATHS) and not module.training:
            # Any mode switches these modules' inference kernels off, which changes their output.
            with torch._C.DisableTorchFunction():
                learning = torch.is_grad_enabled() and any(param.requires_grad for param in module.parameters())
            if not learning and self._leave_stack():
                self._aside_for = module

    def _module_ends(self, module: nn.Module, args: Any, output: Any) -> None:
        if torch.compiler.is_compiling() or module is not self._aside_for:
            return
        self._aside_for = None
        if self._recording() and sys.exc_info()[0] is None:
            inputs = (args, list(module.parameters()))
            if call := self._guarded(self.recorder.before, type(module).__name__, module, inputs, {}):
                self._guarded(self.recorder.after, call, output)
        if not self._closed and not self.paused:
            self._enter_stack()

    def _enter_stack(self) -> None:
        """Go below other people's modes, each of which pops whatever is on top when it ends."""
        modes = [torch._C._pop_torch_function_stack() for _ in range(torch._C._len_torch_function_stack())][::-1]
        modes.insert(int(bool(modes) and isinstance(modes[0], DeviceContext)), self)  # that one insists on the bottom
        for mode in modes:
            torch._C._push_on_torch_function_stack(mode)

    def _leave_stack(self) -> bool:
        """Take this mode off the stack, wherever it lies among other people's."""
        modes = [torch._C._pop_torch_function_stack() for _ in range(torch._C._len_torch_function_stack())]
        for mode in reversed(modes):
            if mode is not self:
                torch._C._push_on_torch_function_stack(mode)
        return any(mode is self for mode in modes)


def _detach_all() -> None:
    for tracer in list(_open):
        tracer.detach()


if hasattr(os, "register_at_fork"):  # data loader workers would inherit the mode
    os.register_at_fork(after_in_child=_detach_all)
