"""Opens and closes the tracer around a step."""

from __future__ import annotations

from collections.abc import Mapping
from functools import cached_property
from typing import Any

import numpy as np
from torch import Tensor

from ...analysis.collapse import ALIKE, spreads
from ...analysis.inputs import input_scale
from ...compat.tensors import without_function_modes
from ...core.arrays import Floats
from ...core.facts import HIDDEN_BY_COMPILING, Fact, Hidden
from ...core.record import InputScale
from ...core.trace import Trace
from ...trace.compiled import runs_compiled_code
from ...trace.probe import probe
from ...trace.recorder import Subject
from ...trace.tracer import Tracer
from ..grad_reader import GradReader
from ..run import attempt
from ..scene import Scene
from .base import Collector, Fields

_MOST_FAILURES = _MOST_REPLAYS = 3
_TRACED_MICRO_BATCHES = 3
"""Of an accumulation window, beside its last batch."""
_COMPILED = Hidden(
    "compiled",
    "compiled code cannot be traced",
    "run once without `torch.compile`, or use `assert_trains`, for every check and line",
    HIDDEN_BY_COMPILING,
)


class Tracing(Collector):
    """A trace is opened when the step before it ends, so that it sees the writes between the batches."""

    fact = Fact.TRACE

    def __init__(self, scene: Scene, others: Mapping[Fact, Any]) -> None:
        super().__init__(scene, others)
        self.tracer: Tracer | None = None
        self.lingering: list[Tracer] = []
        """Closed during a backward pass, where a mode cannot leave the stack."""
        self._failures = self._batches = self._replays = 0
        self._met_compiled_code = self._outputs_are_alike = False
        self._inputs: InputScale | None = None

    @property
    def obstacle(self) -> str:
        """Why no step can be traced, and how to get the line all the same; empty if one can."""
        if not self.scene.options.explain:
            return "`GradWatch(explain=True)` will give the line"
        if self._failures >= _MOST_FAILURES:
            return "the tracer has been turned off by an internal error"
        if not self._compiled:
            return ""
        can_ask = self.scene.run.automatic and self.scene.options.explain != "replay"
        return _COMPILED.help + ('; `explain="replay"` may give this line' if can_ask else "")

    @property
    def can_replay(self) -> bool:
        """Only compiling keeps the step from being traced, and an uncompiled replay would get round that."""
        return self.scene.run.replayer is not None and self._failures < _MOST_FAILURES and self._compiled

    def replay(self) -> Trace | None:
        """Of the latest batch, as if it had been traced and its update had followed."""
        scene = self.scene
        if scene.run.replayer is None or self._replays >= _MOST_REPLAYS:
            return None
        self._replays += 1
        subject = Subject(scene.registry.tensors, learns=self._learns)
        if trace := attempt(scene.run.replayer.trace_step, subject, scene.registry.slots_of_module)[0]:
            trace.pass_of = dict.fromkeys(np.flatnonzero(scene.params.optimized).tolist(), len(trace.passes) - 1)
            probe(trace)
        return trace

    def open(self) -> None:
        if self.tracer is None and not self.obstacle:
            scene, events, search = self.scene, self.others.get(Fact.GRAD_EVENTS), self.others.get(Fact.UNREGISTERED)
            subject = Subject(
                scene.registry.tensors,
                learns=self._learns,
                holds_unused_gradient=lambda slot: events is not None and events.is_unused(slot),
                saw_backward=self._saw_backward,
                saw_leaves=lambda leaves: search and search.consider(leaves),
                saw_gradient_taken=lambda tensors: search and search.mark_handled(tensors),
                detach_if_abandoned=scene.run.detach_if_abandoned,
                spreads=self._outputs_are_alike,
            )
            self.tracer = Tracer(subject, scene.registry.slots_of_module, thorough=scene.options.explain == "always")
            self._batches = 0
            self.tracer.start()

    def batch_starts(self, batch: Any, *, ends_step: bool) -> None:
        if self.tracer and self.tracer.met_compiled_code and not self.tracer.recorder.in_batch:
            self.close()  # it ran between two batches, which says nothing about the step
        if self.scene.plan.trace:
            self.open()
        if self.tracer:
            self._batches += 1
            self.tracer.batch_starts()
            if self.scene.run.tensors_of:
                with without_function_modes():
                    self.tracer.recorder.mark_batch(*self.scene.run.tensors_of(batch))
            if ends_step or self._batches <= _TRACED_MICRO_BATCHES:
                self.tracer.resume()
            else:
                self.tracer.pause()

    def before_update(self, reader: GradReader, norms: Floats) -> None:
        if self.tracer:
            self.tracer.recorder.stepped(reader.history.slots.tolist())

    def finish(self) -> Trace | None:
        """Close the tracer, and return its trace if that is whole."""
        if (tracer := self.tracer) is None:
            return None
        trace = self.scene.boundary.run("the tracer", tracer.close)
        self._failures += 1 if trace is None else 0
        self._met_compiled_code |= tracer.met_compiled_code
        self.close()
        if trace is None or tracer.error or tracer.met_compiled_code:
            return None
        self.scene.boundary.run("the probe", probe, trace)
        self.scene.boundary.run("the probe", self._remember, trace)
        return trace

    def step_ends(self, fields: Fields) -> None:
        params, fields["trace"] = self.scene.params, self.finish()
        if trace := fields["trace"]:  # an earlier callback may clear a gradient before any hook of ours sees it
            absent = np.flatnonzero(params.learning & (params.absent > 0)).tolist()
            params.dropped[[slot for slot in absent if slot in trace.pass_of and trace.eraser(slot)]] = True

    def describe(self, fields: Fields) -> None:
        fields["untraceable"], fields["inputs"] = self.obstacle, self._inputs
        if self.scene.options.explain and self._compiled:
            fields["hidden"] += (_COMPILED,)

    def model_changed(self, *, grew: bool) -> None:
        vars(self).pop("_holds_compiled_code", None)

    def close(self) -> None:
        if tracer := self.tracer:
            self.tracer, self.lingering = None, [*self.lingering, tracer]
            if tracer.error:
                self._failures += 1
                self.scene.boundary.fail("the tracer", tracer.error)
        for tracer in self.lingering:
            tracer.detach()
        self.lingering = [tracer for tracer in self.lingering if tracer.entered]

    @property
    def _compiled(self) -> bool:
        return self._met_compiled_code or self._holds_compiled_code

    @cached_property
    def _holds_compiled_code(self) -> bool:
        run = self.scene.run
        return not self.scene.options.runs_eagerly and (run.calls_compiled_code or runs_compiled_code(run.model))

    def _learns(self, slot: int) -> bool:
        return bool(self.scene.params.optimized[slot] and not self.scene.params.must_not_change[slot])

    def _remember(self, trace: Trace) -> None:
        self._inputs = input_scale(trace) or self._inputs
        with np.errstate(all="ignore"):
            self._outputs_are_alike = any(spread.value < ALIKE for spread in spreads(trace))

    def _saw_backward(self, losses: list[Tensor]) -> None:
        for collector in self.others.values() if self.scene.state.audit_is_open else ():
            collector.saw_losses(losses)
