"""Opens and closes the tracer around a step, and has the one batch replayed that cannot wait for the next."""

from __future__ import annotations

from collections.abc import Sequence
from functools import cached_property

from torch import Tensor

from ...core.boundary import Boundary
from ...core.record import ALWAYS_HINT
from ...core.trace import Trace
from ...engine.options import Explain
from ...trace.compiled import runs_compiled_code
from ...trace.tracer import Tracer
from ..audit import Audit
from ..param_registry import ParamRegistry
from ..run import NotReplayable, Run

_MOST_REPLAYS = 3
_MOST_FAILURES = 3


class Tracing:
    def __init__(self, run: Run, explain: Explain, registry: ParamRegistry, audit: Audit, boundary: Boundary) -> None:
        self.tracer: Tracer | None = None
        self.lingering: list[Tracer] = []
        """Closed during a backward pass, where a mode cannot leave the stack."""
        self._run, self._explain, self._registry, self._audit = run, explain, registry, audit
        self._boundary = boundary
        self._replays = self._failures = 0
        self._met_compiled_code = False

    @property
    def obstacle(self) -> str:
        """Why no step can be traced, and how to get the line all the same; empty if one can."""
        if not self._explain:
            return "`GradWatch(explain=True)` will give the line"
        if self._failures >= _MOST_FAILURES:
            return "the tracer has been turned off by an internal error"
        return "run once without `torch.compile` to get the line" if self.compiled else ""

    @property
    def compiled(self) -> bool:
        return self._met_compiled_code or self._holds_compiled_code

    @cached_property
    def _holds_compiled_code(self) -> bool:
        return runs_compiled_code(self._run.model, self._run.callers)

    def model_changed(self) -> None:
        vars(self).pop("_holds_compiled_code", None)

    def open(self) -> None:
        if self.tracer is None and not self.obstacle:
            self.tracer = Tracer(self, self._registry.slots_of_module, thorough=self._explain == "always")
            self.tracer.start()

    def batch_starts(self, *, traced: bool) -> None:
        if self.tracer and self.tracer.met_compiled_code and not self.tracer.recorder.in_batch:
            self.abandon()  # it ran between two batches, which says nothing about the step
        if traced:
            self.open()
        if self.tracer:
            self.tracer.batch_starts()

    def close(self) -> Trace | None:
        if (tracer := self.tracer) is None:
            return None
        trace = self._boundary.run("the tracer", tracer.close)
        self._failures += trace is None
        self._met_compiled_code |= tracer.met_compiled_code
        self.abandon()
        return None if tracer.error or tracer.met_compiled_code else trace

    def abandon(self) -> None:
        if tracer := self.tracer:
            self.tracer, self.lingering = None, [*self.lingering, tracer]
            if tracer.error:
                self._failures += 1
                self._boundary.fail("the tracer", tracer.error)
        for tracer in self.lingering:
            tracer.detach()
        self.lingering = [tracer for tracer in self.lingering if tracer.entered]

    def replay(self, slots: Sequence[int]) -> tuple[Trace | None, str]:
        """Trace the current step again, to see why these gradients are not finite. Returns that, or why it cannot."""
        if self.obstacle:
            return None, self.obstacle
        if self._run.replayer is None:
            return None, f"this loop cannot be replayed safely; {ALWAYS_HINT}"
        self._replays += 1
        try:
            if self._replays > _MOST_REPLAYS:
                raise NotReplayable(f"{_MOST_REPLAYS} earlier ones have been replayed")
            return self._run.replayer.trace_nonfinite(self._registry.tensors, slots, self._tracer_for_replay), ""
        except NotReplayable as error:
            reason = str(error)
        except (Exception, SystemExit) as error:  # memory may be short, and the user's code need not run on a copy
            reason = f"it raised {type(error).__name__}"
        return None, f"a replay of the batch could not find the line, as {reason}; {ALWAYS_HINT}"

    def _tracer_for_replay(self, tensors: Sequence[Tensor | None]) -> Tracer:
        return Tracer(_StandInSubject(self, tensors), {}, thorough=True)

    # What the recorder asks about the run.

    def watched(self) -> Sequence[Tensor | None]:
        return self._registry.tensors

    def learns(self, slot: int) -> bool:
        table = self._registry.table
        return bool(table.optimized[slot] and not table.must_not_change[slot])

    def holds_unused_gradient(self, slot: int) -> bool:
        return self._audit.life is not None and self._audit.life.is_unused(slot)

    def saw_backward(self, losses: list[Tensor]) -> None:
        self._audit.saw_losses(losses)

    def saw_gradient_taken(self, tensors: list[Tensor]) -> None:
        self._audit.unregistered.mark_handled(tensors)

    def detach_if_abandoned(self) -> None:
        self._run.detach_if_abandoned()


class _StandInSubject:
    """What the recorder asks during a replay, none of which concerns the real step's audit."""

    def __init__(self, real: Tracing, tensors: Sequence[Tensor | None]) -> None:
        self.learns = real.learns
        self._tensors = tensors

    def watched(self) -> Sequence[Tensor | None]:
        return self._tensors

    def holds_unused_gradient(self, slot: int) -> bool:
        return False

    def saw_backward(self, losses: list[Tensor]) -> None: ...

    def saw_gradient_taken(self, tensors: list[Tensor]) -> None: ...

    def detach_if_abandoned(self) -> None: ...
