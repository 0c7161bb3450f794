"""`skip_nonfinite`: drops an update. `observe/buffers.py` puts back the buffers that its forward pass has spoiled."""

from __future__ import annotations

from torch.optim import Optimizer

from ..compat.modules import held_by


class Skipper:
    """Counts the steps that it has skipped, in this fit and those that it resumes."""

    def __init__(self) -> None:
        self.steps = 0
        self._last_step = -1

    def drop(self, optimizer: Optimizer, step: int) -> None:
        """An optimizer passes over a parameter without a gradient: no moment, step count or decay changes."""
        for param in held_by(optimizer):
            param.grad = None
        self.steps += step != self._last_step
        self._last_step = step
