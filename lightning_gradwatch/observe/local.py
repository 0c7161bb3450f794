"""Observes a model whose parameters and gradients are whole in this process."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from ..core.arrays import Floats, Ints, Mask
from ..core.boundary import Boundary
from ..core.plan import Plan
from ..core.record import NonFinite, Outcome, StepRecord
from ..core.suspicion import Need
from ..engine.options import Options
from ..engine.planner import Planner
from ..measure.statistics import exact_norms
from ..trace.graph import outline
from .audit import Audit, Guard
from .base import Observer
from .collectors.tracing import Tracing
from .grad_reader import GradReader
from .optimizer_history import OptimizerHistory
from .optimizer_registry import OptimizerRegistry
from .run import Run
from .structure import Structure

_MOST_OUTLINES, _OUTLINE_INTERVAL = 8, 3
_OVERFLOWS = 1e19
"""Above this, a float32 norm is infinite although the values are not."""


class LocalObserver(Observer):
    def __init__(self, run: Run, options: Options, planner: Planner, guard: Guard, boundary: Boundary) -> None:
        super().__init__(run, options, Tensor.numel)
        self.optimizers = OptimizerRegistry(run.optimizers, self.registry)
        self.audit = Audit(run, options.checks, self.registry, self.optimizers, guard)
        self.tracing = Tracing(run, options.explain, self.registry, self.audit, boundary)
        for optimizer in self.audit.unregistered.held_optimizers():
            self.optimizers.find(optimizer)
        self.structure = Structure(self.registry, self.optimizers, planner, options.check_every_n_steps)
        self._planner = planner
        self._outlines: set[tuple[type, ...]] = set()
        self._loss: Tensor | None = None
        self._eventful = self._audited = self._second_step_seen = False
        self._touched: list[Ints] = []
        self._nonfinite: NonFinite | None = None
        self._in_backward: set[int] = set()
        """The parameters whose optimizer steps during the backward pass."""
        self._boundary = boundary

    @property
    def histories(self) -> Sequence[OptimizerHistory]:
        return [reader.history for reader in self.optimizers.readers]

    def begin(self, step: int, plan: Plan) -> None:
        self.step, self.plan = step, plan
        if not plan.audit:
            self.audit.life = None
            return
        self._follow_structure(closely=True)
        self.audit.begin(step, plan)
        self.tracing.batch_starts(traced=plan.trace)

    def registered(self, module: nn.Module, name: str, value: object) -> None:
        self.registry.registered(module, name, value)

    def before_backward(self, loss: Tensor) -> StepRecord | None:
        if self.plan.check:
            self._loss = loss if self._loss is None else self._loss
            if self.step % _OUTLINE_INTERVAL == 0 or self.plan.trace or self.options.check_every_n_steps > 1:
                self._follow_the_loss(loss)
        if self.audit.active:
            self.audit.saw_losses([loss])
            self.audit.before_backward()
        if loss.requires_grad:
            return None
        if self.tracing.tracer:
            self.tracing.tracer.recorder.loss_without_graph(loss)
        record = self.new_record()
        record.graphless_loss, record.trace = True, self.tracing.close()
        return record

    def after_backward(self) -> None:
        self.audit.after_backward()

    def before_clipping(self, optimizer: Optimizer) -> None:
        if not self.plan.check:
            return
        reader = self.optimizers.by_id.get(id(optimizer))
        if reader is None or self.plan.audit or self.registry.outdated:
            reader = self._reader(optimizer)
        # A fused optimizer unscales inside its step, and only then knows the scale.
        late = self.run.scaler is not None and getattr(optimizer, "_step_supports_amp_scaling", False)
        if reader and not reader.stepping and not late:
            self._measure(reader, 1.0)

    def before_update(self, optimizer: Optimizer) -> StepRecord | None:
        if torch._C._current_graph_task_id() >= 0:
            self._note_step_in_backward(optimizer)
            return None
        reader = self.optimizers.by_id.get(id(optimizer))
        if reader is None or reader.norms is None:  # the step was not announced
            reader = self._reader(optimizer)
        if reader is None or reader.stepping:
            return None
        reader.stepping = reader.hooked = True
        if not self.plan.check:
            return None
        if reader.norms is None:
            scale = getattr(optimizer, "grad_scale", None)
            self._measure(reader, 1.0 if scale is None else float(scale))
        if (written := reader.written_since_step()) is not None and not self.table.write_known[written].all():
            self._touched.append(written)
        if reader.history.last_step == self.step:
            self._note_second_step(reader)
        audited = self.plan.audit or reader.due
        if reader.rates_cross_zero() or audited or not reader.still_usual():
            return self._look_closely(reader, audited, scaled=hasattr(optimizer, "found_inf"))
        assert reader.norms is not None
        reader.history.repeat(self.step, reader.norms, reader.total, None if self.run.scaler else self._loss)
        if self.audit.units.open:
            self.audit.count_units(self.step, reader, start=False)
        return None

    def after_update(self, optimizer: Optimizer) -> None:
        reader = self.optimizers.by_id.get(id(optimizer)) or self.optimizers.alias(optimizer)
        if reader is None or not reader.stepping:
            return
        reader.stepping, reader.norms = False, None
        if self._audited:
            self._audited = reader.due = False
            self.statistics_collector.note_updates(reader.history.slots, self.audit.after_update(reader))
        else:
            reader.unaudited = True
            if self.plan.anchor:
                self.audit.weights.anchor(reader.history.slots)
        # Before a step that is not checked, a stale list would take the update itself for a stray write.
        reader.versions = reader.read_versions() if self.plan.check else None

    def update_failed(self, optimizer: Optimizer) -> None:
        """The weights may be half updated, and the gradients may be used again, so neither says anything."""
        if reader := self.optimizers.by_id.get(id(optimizer)) or self.optimizers.alias(optimizer):
            reader.stepping, reader.norms, reader.versions, reader.unaudited = False, None, None, True
            reader.history.last_step -= reader.history.last_step == self.step > 0
        self._audited, self.audit.life = False, None

    def end(self) -> StepRecord | None:
        if not self.plan.check:
            return None
        eventful = self._eventful or self.plan.review
        for reader in self.optimizers.readers:
            if reader.norms is not None:
                eventful |= self._account_for_missed_step(reader)
            eventful |= reader.history.steps >= reader.history.alarm_at or reader.history.spike is not None
        self._loss = None
        if self.registry.outdated or self.registry.new_birthplace or self.step >= self.structure.next_sweep or eventful:
            if self.registry.outdated or not self.plan.log or self.plan.trace:  # a logging step has just looked
                self._follow_structure(closely=self.plan.audit)
            if (written := self.structure.sweep(self.step)) is not None:
                self._touched.append(written)
        return self._record() if eventful or self._touched or self.audit.units.finished else None

    def on_exception(self) -> StepRecord | None:
        trace = self.tracing.close()
        if not trace or not trace.passes or any(trace.ops[loss].requires_grad for loss in trace.passes[-1].losses):
            return None
        record = self.new_record()
        record.graphless_loss, record.trace = True, trace
        return record

    def checksums(self) -> dict[str, int]:
        return dict(zip(self.table.names, self.audit.weights.checksums.tolist(), strict=False))

    def close(self) -> None:
        self.tracing.abandon()
        self.audit.stop()
        self._loss = None

    def new_record(self) -> StepRecord:
        record = super().new_record()
        record.untraceable = self.tracing.obstacle
        record.compiled = bool(self.options.explain) and self.tracing.compiled
        record.idle_units = {**self.audit.units.open, **self.audit.units.finished}
        return record

    def _record(self) -> StepRecord:
        trace = self.tracing.close()
        record, table, units = self.new_record(), self.table, self.audit.units
        record.trace = trace
        if trace:  # an earlier callback may clear a gradient before any hook of ours sees it
            absent = np.flatnonzero(table.learning & (table.absent > 0)).tolist()
            table.dropped[[slot for slot in absent if slot in trace.pass_of and trace.eraser(slot)]] = True
        record.nonfinite, self._nonfinite, self._eventful = self._nonfinite, None, False
        record.active_layers, units.active_layers, units.finished = units.active_layers, set(), {}
        if self._touched:
            record.touched, self._touched = table.mask(np.concatenate(self._touched)), []
        if self.audit.active:
            self.audit.end(record, self.plan)
        for reader in self.optimizers.readers:
            record.listed_twice += reader.repeated
            reader.due |= self.plan.log and reader.history.last_step != self.step
            if reader.history.spike:
                record.spikes.append((reader.history, reader.history.spike))
                reader.history.spike = None
        if self._in_backward:
            table.updated_externally[list(self._in_backward)] = table.write_known[list(self._in_backward)] = True
            record.hidden = "an optimizer steps inside the backward pass, where its gradients cannot be checked"
        if self.run.replicas:
            reduced = np.array([id(tensor) in self.run.replicas.reduced for tensor in self.registry.tensors], bool)
            record.unreduced = ~reduced
            if self.run.replicas.waits_for_all and self.run.replicas.still_waits():
                record.fatal_unused = self.unused_by_ddp() & reduced
        return record

    def unused_by_ddp(self) -> Mask:
        """The parameters without a gradient on a step on which others had one."""
        table = self.table
        now = table.exists & (table.last_step == self.step)
        unused: Mask = now & table.is_none & table.trainable & ~table.dropped & (now & ~table.is_none).any()
        return unused

    def _reader(self, optimizer: Optimizer) -> GradReader | None:
        if self.registry.outdated or self.plan.audit:
            self._follow_structure(closely=self.plan.audit)
        reader = self.optimizers.by_id.get(id(optimizer)) or self.optimizers.alias(optimizer)
        if reader is None:
            if self.audit.searching:
                self.audit.unregistered.optimized.update(
                    id(p) for group in optimizer.param_groups for p in group["params"]
                )
            if reader := self.optimizers.find(optimizer):
                self.structure.reset()
        return reader

    def _follow_the_loss(self, loss: Tensor) -> None:
        if (shape := outline(loss)) not in self._outlines and len(self._outlines) < _MOST_OUTLINES:
            self._outlines.add(shape)
            if not self.plan.trace:  # a term has been added
                self._planner.request(Need.TRACE, self.step + 1)

    def _follow_structure(self, *, closely: bool) -> None:
        size = len(self.table)
        if any(reader.stepping for reader in self.optimizers.readers):
            return
        if self.structure.follow(self.step, closely=closely):
            self.tracing.model_changed()
            self.audit.model_changed(grew=len(self.table) != size)
            if len(self.table) != size:
                self._nonfinite = None

    def _measure(self, reader: GradReader, scale: float) -> None:
        reader.measure(scale)
        if self.statistics_collector.wanted and (self.plan.audit or reader.due):
            self.statistics_collector.take(
                self.step, reader.history.slots, reader.tensors, scale, logged=self.plan.log or reader.due
            )

    def _look_closely(self, reader: GradReader, audited: bool, *, scaled: bool) -> StepRecord | None:
        history, table = reader.history, self.table
        if history.weights_nonfinite and not reader.total < math.inf:
            history.lose(self.step, reader.total)
            return None
        history.fold()
        self.structure.next_sweep = self.step
        seen, used = reader.confirm(everything=audited and not self.plan.log)
        if not np.isfinite(used).all():
            return self._nonfinite_step(reader, seen if not np.isfinite(seen).all() else used, skipped=scaled)
        if (cleaned := ~np.isfinite(seen) & (used < _OVERFLOWS)).any():
            self._nonfinite = NonFinite(Outcome.CLEANED, table.mask(history.slots[cleaned]), history)
            self._eventful |= not table.column("cleaned", False)[self._nonfinite.params].all()
            table.column("cleaned", False)[self._nonfinite.params] = True
        table.trainable[history.slots] = np.array([tensor.requires_grad for tensor in reader.tensors], bool) | (
            used > 0
        )
        was_absent, was_resting = table.absent[history.slots] > 0, (table.resting_since >= 0).sum()
        reader.note_rates()
        history.add(self.step, used, None if self.run.scaler else self._loss)
        table.dropped[history.slots[(seen > 0) & (used <= 0)]] = True
        flagged = table.settled("no_grad") | table.settled("zero_grad") | table.settled("grad_erased")
        self._eventful |= history.weights_nonfinite or bool((was_absent & (used > 0) & flagged[history.slots]).any())
        self._eventful |= was_resting != (table.resting_since >= 0).sum() or history.idle == 1
        if self.run.replicas and self.run.replicas.waits_for_all:
            self._eventful |= bool(self.unused_by_ddp().any())
        history.weights_nonfinite = False
        if self.tracing.tracer:
            self.tracing.tracer.recorder.stepped(history.slots.tolist())
        if audited:
            self._audited = True
            self.audit.before_update(self.step, reader, used)
        elif self.audit.units.open:
            self.audit.count_units(self.step, reader, start=False)
        return None

    def _nonfinite_step(self, reader: GradReader, norms: Floats, *, skipped: bool) -> StepRecord | None:
        history, table = reader.history, self.table
        params = table.mask(history.slots[~np.isfinite(norms)])
        history.lose(self.step, reader.total)
        if skipped:
            scale = self.run.scaler.get_scale() if self.run.scaler else reader.scale
            self._nonfinite, self._eventful = NonFinite(Outcome.SKIPPED, params, history, scale=scale), True
            return None
        history.weights_nonfinite = self._eventful = True
        record = self.new_record()
        # The finding, and with it the strict stop, must not depend on the search for its cause.
        event = NonFinite(Outcome.APPLIED, params, history)
        record.nonfinite = self._boundary.run("explaining a non-finite gradient", self._explained, event) or event
        return record

    def _explained(self, event: NonFinite) -> NonFinite:
        table = self.table
        bad_weights = ~np.isfinite(exact_norms(self.registry.readable())) & ~table.is_buffer & table.optimized
        trace, reason = self.tracing.close(), ""
        wanted = "nonfinite_grad" in self.options.checks and (event.params & ~table.settled("nonfinite_grad")).any()
        if trace is None and wanted and not bad_weights.any():
            trace, reason = self.tracing.replay(np.flatnonzero(event.params).tolist())
        return replace(event, bad_weights=bad_weights, trace=trace, untraced_because=reason)

    def _account_for_missed_step(self, reader: GradReader) -> bool:
        """The loop announced a step that torch's hooks did not see. Returns whether that is worth judging."""
        norms, reader.norms = reader.measured(), None
        if not np.isfinite(norms).all():
            if self.run.scaler is not None:
                self._nonfinite_step(reader, norms, skipped=True)
        elif not reader.hooked:
            self.table.write_known[reader.history.slots] = reader.unaudited = True
            reader.history.add(self.step, norms, self._loss)
        return self._eventful

    def _note_second_step(self, reader: GradReader) -> None:
        same_gradient = self.run.automatic or (reader.total > 0 and reader.total in reader.history.totals)
        if same_gradient and not self._second_step_seen:
            self._second_step_seen = True
            for wait in (1, 2, 3):
                self._planner.request(Need.AUDIT, self.step + wait)

    def _note_step_in_backward(self, optimizer: Any) -> None:
        slots = self.registry.slots
        held = [slots[id(p)] for group in optimizer.param_groups for p in group["params"] if id(p) in slots]
        self._in_backward.update(held)
