"""For `capture=True` in a plain loop, where no batch is announced: keeps what goes into the model and comes back."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import nn

from ..compat.modules import CallWrapper
from ..errors import Boundary
from ..record.step import BatchFacts
from ..trace.calls import tensors_in
from .guards import as_tensors, random_state_reader

_PART = "keeping the inputs"
_MAX_PASSES = 32
_AUTOCAST = {torch.float16: "16-mixed", torch.bfloat16: "bf16-mixed"}


class ForwardPasses:
    """Holds references to the inputs of each call with a graph, and to the gradients of its results."""

    def __init__(self, model: nn.Module, folder: Callable[[], str], boundary: Boundary) -> None:
        self.passes: deque[dict[str, Any]] = deque(maxlen=_MAX_PASSES)
        self.folder = folder
        self._precision = "32-true"
        self._device = next((param.device for param in model.parameters()), torch.device("cpu"))
        self._random_state = random_state_reader(self._device)
        hooks = (torch.compiler.disable(partial(boundary.run, _PART, hook)) for hook in (self._starts, self._ends))
        self._wrapper = CallWrapper(model, *hooks)

    def remove(self) -> None:
        self._wrapper.remove()
        self.passes.clear()

    def facts(self, step: int | None = None) -> BatchFacts | None:
        return None

    def for_capture(self) -> dict[str, Any]:
        if not self.passes:
            raise LookupError("the model itself was not called in this step")
        batches = [{**kept, "random_state": as_tensors(kept["random_state"], self._device)} for kept in self.passes]
        return {"loop": "plain", "batches": batches, "precision": self._precision}

    def _starts(self, args: Any, kwargs: Any) -> None:
        if torch.is_grad_enabled():
            random_state = self._random_state()
            self.passes.append({"args": args, "kwargs": dict(kwargs), "random_state": random_state, "gradients": {}})
            casts = torch.is_autocast_enabled(self._device.type)
            self._precision = _AUTOCAST[torch.get_autocast_dtype(self._device.type)] if casts else "32-true"

    def _ends(self, result: Any) -> None:
        for position, tensor in enumerate(tensors_in(result) if torch.is_grad_enabled() and self.passes else ()):
            if tensor.grad_fn is not None:
                tensor.register_hook(partial(self.passes[-1]["gradients"].__setitem__, position))
