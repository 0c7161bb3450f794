"""The closer look that some steps get: weight fingerprints, each gradient's life, idle units and stray tensors."""

from __future__ import annotations

import math
from collections.abc import Callable, Collection
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..core.arrays import Floats, Mask
from ..core.plan import Plan
from ..core.record import StepRecord
from ..measure.units import FEWEST_UNITS
from .backward_hooks import BackwardHooks
from .collectors.grad_events import GradLifetimes
from .collectors.idle_units import UnitWatch
from .collectors.unregistered import UnregisteredSearch
from .collectors.weight_changes import WeightAudit
from .grad_reader import GradReader, norms_or_none
from .optimizer_history import loss_value
from .optimizer_registry import OptimizerRegistry
from .param_registry import ParamRegistry
from .run import Run

Guard = Callable[[Callable[[], Any]], Any]


class Audit:
    def __init__(
        self, run: Run, checks: Collection[str], registry: ParamRegistry, optimizers: OptimizerRegistry, guard: Guard
    ) -> None:
        self.life: GradLifetimes | None = None
        self.units = UnitWatch()
        self.unregistered = UnregisteredSearch(registry)
        self.active = self.searching = False
        self._run, self._checks, self._registry, self._optimizers, self._guard = (
            run,
            checks,
            registry,
            optimizers,
            guard,
        )
        self._table = registry.table
        self._weights: WeightAudit | None = None
        self._backward_hooks: BackwardHooks | None = None
        self._in_backward = self._stepped = self._routine = False
        self._loss: Tensor | None = None

    @property
    def weights(self) -> WeightAudit:
        if self._weights is None or self._weights.size != len(self._table):
            self._weights = WeightAudit(self._table, self._registry.readable)
        for reader in self._optimizers.readers:
            if reader.unaudited:
                self._weights.missed_step(reader.history.slots)
                reader.unaudited = False
        return self._weights

    def begin(self, step: int, plan: Plan) -> None:
        self.searching |= plan.trace and "unregistered" in self._checks
        if self.active:
            return
        self.active, self._in_backward, self._stepped = True, False, False
        self._routine = self._run.automatic and plan.log and not plan.trace and self.life is None
        if plan.trace or not plan.log:  # tells in which phase a write happens
            self.weights.look(early=True)
        if not self._checks:
            return
        if self.life is None:
            just_stepped = self._table.nothing()
            for reader in self._optimizers.readers:
                just_stepped[reader.history.slots] |= reader.history.last_step == step - 1 >= 0
            self.life = GradLifetimes(self._registry, just_stepped)
        self.life.batch_starts()
        if not self._run.automatic:
            params = [tensor for tensor in self._registry.readable() if tensor is not None and tensor.is_leaf]
            starts, ends = self.before_backward, self.after_backward
            self._backward_hooks = BackwardHooks(params, lambda: bool(self._guard(starts)), lambda: self._guard(ends))

    def model_changed(self, *, grew: bool) -> None:
        if grew:
            self.life = None
        elif self._weights and self._weights.size == len(self._table):  # a new tensor is no write to the old one
            self._weights.missed_step(np.array(self._registry.newcomers, np.int64))

    def saw_losses(self, losses: list[Tensor]) -> None:
        if self.searching:
            self.unregistered.add_graph(losses)
        if self._loss is None and losses and self.active:
            self._loss = losses[0].detach()

    def before_backward(self) -> bool:
        if self._in_backward or self.life is None or any(reader.stepping for reader in self._optimizers.readers):
            return False
        self._in_backward = True
        self.life.before_backward()
        return True

    def after_backward(self) -> None:
        if self._in_backward and self.life:
            self.life.after_backward(self._table.optimized, self._optimizers.owner)
        self._in_backward = False

    def before_update(self, step: int, reader: GradReader, norms: Floats) -> None:
        if self.life:  # a step that follows the end of an audited batch is seen too
            self.life.before_step(reader.history.slots, norms * np.where(norms > 0, reader.scale, 1))
        self.weights.before_step(reader.history.slots)
        self._stepped = True
        self.count_units(step, reader, start=True)

    def after_update(self, reader: GradReader) -> Floats:
        # Unscaling, clipping and some optimizers alter a gradient. A routine logging step can spare this read.
        if self.life and self.active and (not self._routine or self.life.events.piled.any()):
            self.life.after_step()
        return self.weights.after_step(reader.history.slots)

    def count_units(self, step: int, reader: GradReader, *, start: bool) -> None:
        if "dead_units" not in self._checks:
            return
        table, registry = self._table, self._registry
        own = table.mask(reader.history.slots)
        slots = [slot for slot in self.units.open if own[slot]]
        if start:
            fit = np.flatnonzero(own & (table.ndim > 1) & ~table.settled("dead_units") & (table.absent == 0)).tolist()
            slots += [slot for slot in fit if registry.has_units(slot) and self.units.may_start(slot, step)]
        grads = {slot: getattr(registry.tensors[slot], "grad", None) for slot in slots}
        self.units.update(step, {slot: grad for slot, grad in grads.items() if grad is not None and _countable(grad)})

    def end(self, record: StepRecord, plan: Plan) -> None:
        """Put what this step's audit found into its record."""
        table = self._table
        if plan.trace or not self._stepped:
            self.weights.look()
        record.audited, record.changes = True, self.weights.next_batch()
        record.twins = self.weights.twins
        if self.life:
            record.events = events = self.life.next_batch()
            table.dropped |= events.dropped
            table.owed_since[events.received & (table.owed_since < 0)] = record.step
            table.owed_since[table.last_step >= 0] = -1
        record.loose_gradient = self._loose_gradients()
        self._note_outside_training(record)
        if self.searching:
            record.unregistered = self.unregistered.conclude()
        scale = self._run.scaler.get_scale() if self._run.scaler else 1.0
        record.loss.add(loss_value(self._loss) / scale if scale else math.nan)
        self.stop()

    def stop(self) -> None:
        if self._backward_hooks:
            self._backward_hooks.remove()
        self.active = self.searching = False
        self._backward_hooks = self._loss = None

    def _loose_gradients(self) -> Mask:
        table = self._table
        slots = np.flatnonzero(table.exists & table.trainable & ~table.optimized)
        if not len(slots):
            return table.nothing()
        norms = norms_or_none([getattr(self._registry.tensors[slot], "grad", None) for slot in slots.tolist()])
        return table.mask(slots[~(norms <= 0)])

    def _note_outside_training(self, record: StepRecord) -> None:
        """Mark the parameters that keep changing although no observed optimizer moves them."""
        table, changes = self._table, record.changes
        assert changes is not None
        changed = (changes.written | changes.moved_while_frozen) & table.trainable
        if not (changed | table.updated_externally).any():
            return
        changed[list(changes.shares_with)] = False
        idle = ~table.optimized | table.is_none | (table.last_step < 0)
        table.updated_externally[changes.compared & table.optimized & (table.last_step >= 0)] = False
        if record.events:  # one write, such as an initialisation, is no training
            table.updated_externally[changes.compared & record.events.received & ~table.optimized] = False
        table.updated_externally |= changed & idle


def _countable(grad: Tensor) -> bool:
    return grad.layout is torch.strided and len(grad) >= FEWEST_UNITS and grad.numel() > 0 and not grad.is_complex()
