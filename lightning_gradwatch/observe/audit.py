"""The closer look that some steps get: weight fingerprints, each gradient's life, idle units and stray tensors."""

from __future__ import annotations

import math
from collections.abc import Callable, Collection
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..measure.blocks import Floats, Mask
from ..measure.inventory import Inventory
from ..measure.lifetime import Lifetime
from ..measure.moves import WeightAudit
from ..measure.reader import Reader, norms_or_none
from ..measure.sentinel import Sentinel
from ..measure.strays import StraySearch
from ..measure.track import loss_value
from ..measure.units import FEWEST_UNITS, UnitWatch
from ..record import StepRecord
from ..run import Run
from ..schedule import Plan
from .roster import Roster

Guard = Callable[[Callable[[], Any]], Any]


class Audit:
    def __init__(self, run: Run, checks: Collection[str], inventory: Inventory, roster: Roster, guard: Guard) -> None:
        self.life: Lifetime | None = None
        self.units = UnitWatch()
        self.strays = StraySearch(inventory)
        self.active = self.searching = False
        self._run, self._checks, self._inventory, self._roster, self._guard = run, checks, inventory, roster, guard
        self._table = inventory.table
        self._weights: WeightAudit | None = None
        self._sentinel: Sentinel | None = None
        self._in_backward = self._stepped = self._routine = False
        self._loss: Tensor | None = None

    @property
    def weights(self) -> WeightAudit:
        if self._weights is None or self._weights.size != len(self._table):
            self._weights = WeightAudit(self._table, self._inventory.readable)
        for reader in self._roster.readers:
            if reader.unaudited:
                self._weights.missed_step(reader.track.slots)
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
            for reader in self._roster.readers:
                just_stepped[reader.track.slots] |= reader.track.last_step == step - 1 >= 0
            self.life = Lifetime(self._inventory, just_stepped)
        self.life.batch_starts()
        if not self._run.automatic:
            params = [tensor for tensor in self._inventory.readable() if tensor is not None and tensor.is_leaf]
            starts, ends = self.before_backward, self.after_backward
            self._sentinel = Sentinel(params, lambda: bool(self._guard(starts)), lambda: self._guard(ends))

    def model_changed(self, *, grew: bool) -> None:
        if grew:
            self.life = None
        elif self._weights and self._weights.size == len(self._table):  # a new tensor is no write to the old one
            self._weights.missed_step(np.array(self._inventory.newcomers, np.int64))

    def saw_losses(self, losses: list[Tensor]) -> None:
        if self.searching:
            self.strays.add_graph(losses)
        if self._loss is None and losses and self.active:
            self._loss = losses[0].detach()

    def before_backward(self) -> bool:
        if self._in_backward or self.life is None or any(reader.stepping for reader in self._roster.readers):
            return False
        self._in_backward = True
        self.life.before_backward()
        return True

    def after_backward(self) -> None:
        if self._in_backward and self.life:
            self.life.after_backward(self._table.optimized, self._roster.owner)
        self._in_backward = False

    def before_update(self, step: int, reader: Reader, norms: Floats) -> None:
        if self.life:  # a step that follows the end of an audited batch is seen too
            self.life.before_step(reader.track.slots, norms * np.where(norms > 0, reader.scale, 1))
        self.weights.before_step(reader.track.slots)
        self._stepped = True
        self.count_units(step, reader, start=True)

    def after_update(self, reader: Reader) -> Floats:
        # Unscaling, clipping and some optimizers alter a gradient. A routine logging step can spare this read.
        if self.life and self.active and (not self._routine or self.life.fates.piled.any()):
            self.life.after_step()
        return self.weights.after_step(reader.track.slots)

    def count_units(self, step: int, reader: Reader, *, start: bool) -> None:
        if "dead_units" not in self._checks:
            return
        table, inventory = self._table, self._inventory
        own = table.mask(reader.track.slots)
        slots = [slot for slot in self.units.open if own[slot]]
        if start:
            fit = np.flatnonzero(own & (table.ndim > 1) & ~table.settled("dead_units") & (table.absent == 0)).tolist()
            slots += [slot for slot in fit if inventory.has_units(slot) and self.units.may_start(slot, step)]
        grads = {slot: getattr(inventory.tensors[slot], "grad", None) for slot in slots}
        self.units.update(step, {slot: grad for slot, grad in grads.items() if grad is not None and _countable(grad)})

    def end(self, record: StepRecord, plan: Plan) -> None:
        """Put what this step's audit found into its record."""
        table = self._table
        if plan.trace or not self._stepped:
            self.weights.look()
        record.audited, record.moves = True, self.weights.next_batch()
        record.twins = self.weights.twins
        if self.life:
            record.fates = fates = self.life.next_batch()
            table.dropped |= fates.dropped
            table.owed_since[fates.received & (table.owed_since < 0)] = record.step
            table.owed_since[table.last_step >= 0] = -1
        record.loose_gradient = self._loose_gradients()
        self._note_outside_training(record)
        if self.searching:
            record.strays = self.strays.conclude()
        scale = self._run.scaler.get_scale() if self._run.scaler else 1.0
        record.loss.add(loss_value(self._loss) / scale if scale else math.nan)
        self.stop()

    def stop(self) -> None:
        if self._sentinel:
            self._sentinel.remove()
        self.active = self.searching = False
        self._sentinel = self._loss = None

    def _loose_gradients(self) -> Mask:
        table = self._table
        slots = np.flatnonzero(table.exists & table.trainable & ~table.optimized)
        if not len(slots):
            return table.nothing()
        norms = norms_or_none([getattr(self._inventory.tensors[slot], "grad", None) for slot in slots.tolist()])
        return table.mask(slots[~(norms <= 0)])

    def _note_outside_training(self, record: StepRecord) -> None:
        """Mark the parameters that keep changing although no observed optimizer moves them."""
        table, moves = self._table, record.moves
        assert moves is not None
        changed = (moves.written | moves.dragged) & table.trainable
        if not (changed | table.driven).any():
            return
        changed[list(moves.shares_with)] = False
        idle = ~table.optimized | table.is_none | (table.last_step < 0)
        table.driven[moves.compared & table.optimized & (table.last_step >= 0)] = False
        if record.fates:  # one write, such as an initialisation, is no training
            table.driven[moves.compared & record.fates.received & ~table.optimized] = False
        table.driven |= changed & idle


def _countable(grad: Tensor) -> bool:
    return grad.layout is torch.strided and len(grad) >= FEWEST_UNITS and grad.numel() > 0 and not grad.is_complex()
