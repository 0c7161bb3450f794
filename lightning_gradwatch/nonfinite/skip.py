"""`skip_nonfinite`: drops an update, and puts back the buffers that its forward pass has spoiled."""

from __future__ import annotations

import weakref
from itertools import compress
from typing import Any

import numpy as np
from torch import Tensor, nn
from torch.optim import Optimizer

from ..compat.modules import buffers_of, unwrapped
from ..compat.tensors import foreach_copy, has_storage
from ..measure.readable import has_memory, is_ordinary
from ..measure.statistics import exact_norms

_LARGEST_KEPT = 1 << 16
"""Elements. Running statistics are far smaller; a copy of a larger buffer on every step would cost too much."""


class Skipper:
    """Keeps a copy of the small buffers as each step finds them."""

    def __init__(self, model: nn.Module) -> None:
        self.steps = 0
        """How many have been skipped, in this fit and those that it resumes."""
        self._model = model
        self._dropped = False
        self._kept: list[tuple[str, weakref.ref[nn.Module], str, Tensor | None]] = []

    def drop(self, optimizer: Optimizer) -> None:
        """An optimizer passes over a parameter without a gradient: no moment, step count or decay changes."""
        for group in optimizer.param_groups:
            for param in group["params"]:
                param.grad = None
        self.steps = self.steps + (not self._dropped)
        self._dropped = True

    def find_buffers(self) -> None:
        """Copy the buffers. Those that are not finite to begin with, such as masks, are left alone."""
        places = [
            (unwrapped(f"{path}.{key}" if path else key), module, key, buffer)
            for path, module in self._model.named_modules()
            for key, buffer in buffers_of(module).items()
            if _is_readable(buffer)
        ]
        finite = np.isfinite(exact_norms([buffer for *_, buffer in places]))
        self._kept = [
            (name, weakref.ref(module), key, buffer.detach().clone() if buffer.numel() <= _LARGEST_KEPT else None)
            for name, module, key, buffer in compress(places, finite)
        ]

    def step_ends(self) -> tuple[str, ...]:
        """Returns the names of the buffers that stay spoiled."""
        dropped = self._dropped
        self._dropped = False
        now = ((name, getattr(module(), key, None), copy) for name, module, key, copy in self._kept)
        present: list[tuple[str, Any, Any]] = [entry for entry in now if _is_readable(entry[1])]
        bad = ~np.isfinite(exact_norms([buffer for _, buffer, _ in present])) if dropped else [False] * len(present)
        spoiled = []
        copies = []
        sources = []
        for (name, buffer, copy), is_bad in zip(present, bad, strict=True):
            if copy is not None and (copy.shape, copy.device) == (buffer.shape, buffer.device):
                copies.append(buffer.detach() if is_bad else copy)
                sources.append(copy if is_bad else buffer.detach())
            elif is_bad:
                spoiled.append(name)
        if copies:
            foreach_copy(copies, sources)
        return tuple(spoiled)


def _is_readable(buffer: Any) -> bool:
    dense = isinstance(buffer, Tensor) and is_ordinary(buffer) and has_storage(buffer)
    return dense and buffer.is_floating_point() and not buffer.is_inference() and has_memory(buffer)
