"""Opens and closes the tracer around a step, and replays the one batch that cannot wait for the next."""

from __future__ import annotations

from collections.abc import Sequence
from functools import cached_property

import torch
from torch import Tensor

from ..measure.inventory import Inventory
from ..options import Explain
from ..record import ALWAYS_HINT
from ..run import Run
from ..trace.compiled import runs_compiled_code
from ..trace.facts import Trace
from ..trace.replay import leaving_no_mark
from ..trace.tracer import Tracer
from .audit import Audit

_MOST_REPLAYS = 3


class Tracing:
    def __init__(self, run: Run, explain: Explain, inventory: Inventory, audit: Audit) -> None:
        self.tracer: Tracer | None = None
        self.error: Exception | None = None
        self.failed = False
        self._run, self._explain, self._inventory, self._audit = run, explain, inventory, audit
        self._replays = 0

    @property
    def obstacle(self) -> str:
        """Why no step can be traced, and how to get the line all the same; empty if one can."""
        if not self._explain:
            return "`GradWatch(explain=True)` will give the line"
        if self.failed:
            return "the tracer has been turned off by an internal error"
        return "run once without `torch.compile` to get the line" if self.compiled else ""

    @cached_property
    def compiled(self) -> bool:
        return runs_compiled_code(self._run.model, self._run.callers)

    def model_changed(self) -> None:
        vars(self).pop("compiled", None)

    def open(self) -> None:
        if self.tracer is None and not self.obstacle:
            self.tracer = Tracer(self, self._inventory.slots_of_module)

    def close(self) -> Trace | None:
        tracer, self.tracer = self.tracer, None
        if tracer is None:
            return None
        trace = tracer.close()
        if tracer.error:
            self.error, self.failed = tracer.error, True
        return None if tracer.error else trace

    def abandon(self) -> None:
        if self.tracer:
            self.tracer.detach()
        self.tracer = None

    def replay(self, writes_weights: bool) -> tuple[Trace | None, str]:
        """Trace the current step again. Returns the trace, or why there is none."""
        replayer = self._run.replayer
        if self.obstacle:
            return None, self.obstacle
        if replayer is None:
            return None, f"this loop cannot be replayed safely; {ALWAYS_HINT}"
        reason = "the step writes to weights" if writes_weights else replayer.obstacle()
        if reason or self._replays >= _MOST_REPLAYS:
            return None, f"the batch was not replayed, as {reason or 'others have been'}; {ALWAYS_HINT}"
        self._replays += 1
        self.abandon()
        with leaving_no_mark(self._run.model, replayer.device), replayer.sandbox(), torch.enable_grad():
            self.open()
            try:
                for loss in replayer.losses():
                    loss.backward()
            except Exception as error:  # the user's code need not be able to run twice
                self.abandon()
                return None, f"replaying the batch raised {type(error).__name__}; {ALWAYS_HINT}"
            finally:
                trace = self.close()
        return trace, ""

    # What the recorder asks about the run.

    def watched(self) -> Sequence[Tensor | None]:
        return self._inventory.tensors

    def learns(self, slot: int) -> bool:
        table = self._inventory.table
        return bool(table.optimized[slot] and not table.must_not_change[slot])

    def holds_unused_gradient(self, slot: int) -> bool:
        return self._audit.life is not None and self._audit.life.is_unused(slot)

    def saw_backward(self, losses: list[Tensor]) -> None:
        self._audit.saw_losses(losses)

    def saw_gradient_taken(self, tensors: list[Tensor]) -> None:
        self._audit.strays.mark_handled(tensors)
