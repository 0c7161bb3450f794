"""Follows the events of a training loop, takes the measurements that each plan asks for, and makes the records."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from typing import Any

import numpy as np
from torch import Tensor
from torch.optim import Optimizer

from ..compat.autograd import inside_backward
from ..compat.modules import unscales_in_its_step
from ..core.facts import HIDDEN_BY_SHARDING, Fact
from ..core.plan import Plan
from ..core.record import NonFinite, StepRecord
from ..core.suspicion import Need
from ..distributed.ranks import NotMeasured
from ..measure.transfer import fetch
from ..trace.graph import outline
from .attributes import hidden_in
from .collectors import COLLECTORS
from .collectors.base import Collector, Fields
from .collectors.grad_events import GradEventsCollector
from .collectors.gradients import Gradients
from .collectors.idle_units import IdleUnitsCollector
from .collectors.modes import Modes
from .collectors.outside_writes import OutsideWrites
from .collectors.tracing import Tracing
from .grad_reader import GradReader, Phase
from .scene import Scene, StepState
from .structure import Structure

_EXPLAINING = "explaining a non-finite gradient"
_MOST_OUTLINES, _OUTLINE_INTERVAL = 8, 3
"""How many shapes of the loss earn a trace, and the steps between two looks at its shape."""


class Observer:
    """An ordinary step runs through this class and one `GradReader`. Anything more goes to the collectors.

    A method that returns a record before the step has ended wants it judged at once, before the training goes on.
    """

    def __init__(self, scene: Scene) -> None:
        self.scene, self._is_local = scene, scene.source.is_local
        wanted = scene.options.facts - (frozenset() if self._is_local else HIDDEN_BY_SHARDING)
        self.collectors: dict[Fact, Any] = {}
        self.collectors.update({kind.fact: kind(scene, self.collectors) for kind in COLLECTORS if kind.fact in wanted})
        self.tracing: Tracing | None = self.collectors.get(Fact.TRACE)
        self.gradients: Gradients = self.collectors[Fact.GRADIENTS]
        self._events: GradEventsCollector | None = self.collectors.get(Fact.GRAD_EVENTS)
        self._writes: OutsideWrites | None = self.collectors.get(Fact.OUTSIDE_WRITES)
        self._modes: Modes | None = self.collectors.get(Fact.MODES)
        self._units: IdleUnitsCollector | None = self.collectors.get(Fact.IDLE_UNITS)
        for _, value, _ in hidden_in(scene.run.model) if self._is_local else ():
            if isinstance(value, Optimizer):
                scene.optimizers.find(value)
        self._structure = Structure(scene)
        self._caring: dict[str, list[Callable[..., Any]]] = {}
        self._outlines: set[tuple[type, ...]] = set()

    def batch_starts(self, step: int, plan: Plan, ends_step: bool, batch: Any) -> None:
        scene = self.scene
        scene.step, scene.plan = step, plan
        if not plan.audit:
            self._forget_gradients()
            return
        self._follow_structure()
        if not scene.state.audit_is_open:
            scene.state.audit_is_open = True
            if scene.skipper:
                scene.skipper.find_buffers()
            self._tell("audit_starts")
        if self.tracing:
            self.tracing.batch_starts(batch, ends_step=ends_step)

    def before_backward(self, loss: Tensor) -> StepRecord | None:
        scene, state = self.scene, self.scene.state
        if state.loss is None:
            state.loss = loss.detach()  # its graph must not live on through the other batches of the step
        if self.tracing and (
            scene.step % _OUTLINE_INTERVAL == 0 or scene.plan.trace or scene.options.check_every_n_steps > 1
        ):
            self._follow_the_loss(loss)
        if state.audit_is_open:
            self._tell("saw_losses", [loss])
            if self._events:
                self._events.before_backward()
        if loss.requires_grad:
            return None
        if self.tracing and self.tracing.tracer:
            self.tracing.tracer.recorder.loss_without_graph(loss)
        return self.record(graphless_loss=True, trace=self.tracing and self.tracing.finish())

    def after_backward(self) -> None:
        if self._events:
            self._events.after_backward()

    def before_clipping(self, optimizer: Optimizer) -> None:
        """The gradients are complete. The module's own hook and the Trainer's clipping may still change them."""
        scene = self.scene
        reader = scene.optimizers.by_id.get(id(optimizer))
        if reader is None or scene.plan.audit or scene.registry.outdated:
            reader = self._reader(optimizer)
        # A fused optimizer unscales inside its step, and only then knows the scale.
        late = scene.run.scaler is not None and unscales_in_its_step(optimizer)
        if reader and reader.phase is not Phase.UPDATING and not late:
            self._measure(reader, 1.0)

    def before_update(self, optimizer: Optimizer) -> StepRecord | None:
        scene = self.scene
        if inside_backward():
            self.gradients.note_step_in_backward(optimizer)
            return None
        reader = scene.optimizers.by_id.get(id(optimizer))
        if reader is None or reader.phase is Phase.WAITING:  # the step was not announced
            reader = self._reader(optimizer)
        if reader is None:
            return None
        if self._events and scene.plan.audit:
            self._events.closure_ended = reader
        if reader.phase is Phase.UPDATING:  # LBFGS has evaluated its closure once more
            return None
        if scene.plan.check and reader.phase is Phase.WAITING:
            scale = getattr(optimizer, "grad_scale", None)
            self._measure(reader, 1.0 if scale is None else scale)
        reader.phase, reader.hooked = Phase.UPDATING, True
        if not scene.plan.check:
            return None
        if self._writes and (written := reader.written_since_step()) is not None:
            self._writes.note(written)
        if reader.history.last_step == scene.step:
            self.gradients.note_second_step(reader)
        if reader.rates_cross_zero(scene.step) or scene.plan.audit or reader.due or not reader.still_usual():
            return self._look_closely(reader, scaled=hasattr(optimizer, "found_inf"))
        reader.history.repeat(scene.step, reader.norms, reader.total, None if scene.run.scaler else scene.state.loss)
        if self._units and self._units.open:
            self._units.count(reader)
        return None

    def before_sharded_update(self, optimizer: Optimizer) -> StepRecord | None:
        """Stands for `before_clipping` and `before_update`, as torch's hooks may never fire."""
        scene, scaler = self.scene, self.scene.run.scaler
        if not (scene.plan.shared and scene.source.gradients_are_complete()):
            return None
        self._end_sharded_updates()
        if (reader := self._reader(optimizer)) is None:
            return None
        scale = scaler.get_scale() if scaler and unscales_in_its_step(optimizer) else scene.source.loss_scale()
        self._measure(reader, scale or 1.0)
        reader.phase = Phase.UPDATING
        return self._look_closely(reader, scaled=bool(scale or scaler))

    def after_update(self, optimizer: Optimizer) -> None:
        reader = self.scene.optimizers.by_id.get(id(optimizer)) or self.scene.optimizers.known(optimizer)
        if reader is None or reader.phase is not Phase.UPDATING:
            return
        reader.phase, plan = Phase.WAITING, self.scene.plan
        if reader.audited:
            reader.audited = reader.due = False
            self._tell("after_update", reader)
        else:
            reader.unaudited = True
            if plan.anchor and Fact.WEIGHT_CHANGES in self.collectors:
                self.collectors[Fact.WEIGHT_CHANGES].audit.anchor(reader.history.slots)
        # Before a step that is not checked, a stale list would take the update itself for a stray write.
        reader.versions = reader.read_versions() if self._writes and plan.check else None

    def update_failed(self, optimizer: Optimizer) -> None:
        """The weights may be half updated, and the gradients may be used again, so neither says anything."""
        if reader := self.scene.optimizers.known(optimizer):
            reader.phase, reader.versions, reader.audited, reader.unaudited = Phase.WAITING, None, False, True
            if reader.history.last_step == self.scene.step > 0:
                reader.history.last_step -= 1
        self._forget_gradients()

    def step_ends(self) -> StepRecord | None:
        """The last batch of a step is over. Returns None if nothing about it is worth judging."""
        scene, state, registry = self.scene, self.scene.state, self.scene.registry
        if not self._is_local:
            self._end_sharded_updates()
        for reader in scene.optimizers.readers:
            if reader.phase is Phase.MEASURED:
                self.gradients.account_for_missed_step(reader)
            if reader.history.steps >= reader.history.alarm_at or reader.history.spike:
                state.worth_judging = True
        if self._modes:
            self._modes.look_for_a_switch()
        if scene.skipper:
            state.spoiled_buffers = scene.skipper.step_ends()
        state.loss, judged = None, state.worth_judging or scene.plan.review
        if judged or registry.outdated or registry.new_birthplace or scene.step >= self._structure.next_sweep:
            if registry.outdated or not scene.plan.log or scene.plan.trace:  # a logging step has just looked
                self._follow_structure()
            if (written := self._structure.sweep(scene.step)) is not None and self._writes:
                self._writes.note(written)
        return self._conclude() if judged or state.worth_judging else None

    def on_exception(self) -> StepRecord | None:
        """The step has raised. Returns a record if that was for a loss without a graph."""
        trace = self.tracing.finish() if self.tracing else None
        if not trace or not trace.passes or any(trace.ops[loss].requires_grad for loss in trace.passes[-1].losses):
            return None
        return self.record(graphless_loss=True, trace=trace)

    def last_record(self) -> StepRecord:
        self.scene.note_losses(self.scene.losses.read())
        return self.record(final=True)

    def close(self) -> None:
        self._tell("close")
        self.scene.state = StepState()
        self.scene.losses.unread.clear()

    def record(self, **fields: Any) -> StepRecord:
        scene = self.scene
        hidden = scene.source.hidden()
        fields.update(hidden=(hidden,) if hidden else (), untraceable=hidden.help if hidden else "")
        self._tell("describe", fields)
        optimizers = tuple(reader.history.summary() for reader in scene.optimizers.readers)
        fields.update(automatic=scene.run.automatic, clip_value=scene.run.clip_value)
        return StepRecord(scene.step, scene.params.copy(), optimizers, scene.loss, scene.watched_steps, **fields)

    def _conclude(self) -> StepRecord:
        scene = self.scene
        for reader in scene.optimizers.readers:
            reader.history.fold()
        fields: Fields = {"audited": scene.state.audit_is_open}
        for collector in self.collectors.values():
            with suppress(NotMeasured):
                collector.step_ends(fields)
        record, scene.state = self.record(**fields), StepState()
        for reader in scene.optimizers.readers:
            reader.history.spike = None
        return record

    def _measure(self, reader: GradReader, scale: float | Tensor) -> None:
        reader.measure(scale)
        if self.scene.plan.audit or reader.due:
            self._tell("measured", reader)

    def _look_closely(self, reader: GradReader, *, scaled: bool) -> StepRecord | None:
        scene = self.scene
        reader.audited, self._structure.next_sweep = scene.plan.audit or reader.due, scene.step
        outcome = self.gradients.account(reader, scaled=scaled)
        if not isinstance(outcome, np.ndarray):
            reader.audited = False
            return self._explained(outcome) if outcome else None
        if reader.audited:
            fetch([reading for start in self._listeners("readings") for reading in start(reader)])
            self._tell("before_update", reader, outcome)
        elif self._units and self._units.open:
            self._units.count(reader)
        if (ddp := self.collectors.get(Fact.DDP_REDUCTION)) and ddp.lacking() is not None:
            scene.state.worth_judging = True
        return None

    def _explained(self, event: NonFinite) -> StepRecord:
        """The finding, and with it the strict stop, must not depend on the search for its cause."""
        if cause := self.collectors.get(Fact.NONFINITE_CAUSE):
            event = self.scene.boundary.run(_EXPLAINING, cause.explained, event) or event
        elif hidden := self.scene.source.hidden():
            event = replace(event, untraced_because=hidden.help)
        if batches := self.scene.run.batches:
            event = replace(event, batch=self.scene.boundary.run(_EXPLAINING, batches.facts))
        return self.record(nonfinite=event)

    def _reader(self, optimizer: Optimizer) -> GradReader | None:
        scene = self.scene
        if scene.registry.outdated or scene.plan.audit:
            self._follow_structure()
        if (reader := scene.optimizers.known(optimizer)) is None:
            if scene.plan.trace and (search := self.collectors.get(Fact.UNREGISTERED)):
                search.optimized.update(id(param) for group in optimizer.param_groups for param in group["params"])
            if reader := scene.optimizers.find(optimizer):
                self._structure.reset()
        return reader

    def _follow_the_loss(self, loss: Tensor) -> None:
        if (shape := outline(loss)) not in self._outlines and len(self._outlines) < _MOST_OUTLINES:
            self._outlines.add(shape)
            if not self.scene.plan.trace:  # a term has been added
                self.scene.request(Need.TRACE, self.scene.step + 1)

    def _follow_structure(self) -> None:
        scene, size = self.scene, len(self.scene.params)
        if not scene.optimizers.any_updating() and self._structure.follow(scene.step, closely=scene.plan.audit):
            for collector in self.collectors.values():
                collector.model_changed(grew=len(scene.params) != size)

    def _end_sharded_updates(self) -> None:
        for reader in self.scene.optimizers.readers:
            self.after_update(reader.optimizer)

    def _forget_gradients(self) -> None:
        if self._events:
            self._events.lifetimes = None

    def _tell(self, event: str, *args: Any) -> None:
        for listener in self._listeners(event):
            listener(*args)

    def _listeners(self, event: str) -> list[Callable[..., Any]]:
        """The methods of those collectors that care for an event."""
        if event not in self._caring:
            ignored = getattr(Collector, event)
            caring = (
                collector for collector in self.collectors.values() if getattr(type(collector), event) is not ignored
            )
            self._caring[event] = [getattr(collector, event) for collector in caring]
        return self._caring[event]
