"""Observes a model that is spread over ranks, by adding up each rank's numbers. No weights are gathered.

All ranks get the same sums, and so reach the same findings without comparing them.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

import numpy as np
from torch import Tensor
from torch.optim import Optimizer

from ..compat.shards import Shards
from ..core.arrays import Floats, Ints
from ..core.fingerprints import Fingerprints
from ..core.plan import Plan
from ..core.record import NonFinite, Outcome, StepRecord
from ..core.statistics import LARGEST
from ..distributed.ranks import Addend
from ..engine.options import Options
from ..measure.fingerprints import fingerprint
from ..measure.norms import fused_norms
from ..measure.statistics import sums
from .base import Observer
from .collectors.weight_changes import WeightChanges
from .optimizer_history import NO_GRAD, OptimizerHistory, loss_value
from .run import Run

Part = tuple[Tensor | None, int]


class ShardedObserver(Observer):
    def __init__(self, run: Run, options: Options, shards: Shards) -> None:
        super().__init__(run, options, shards.size)
        assert run.ranks
        self._shards, self._ranks = shards, run.ranks
        self._params = list(self.registry.tensors)
        self._histories: dict[int, OptimizerHistory] = {}
        self._loss: Tensor | None = None
        self._before: Fingerprints | None = None
        self._latest: Fingerprints | None = None
        self._stepped = self.table.nothing()
        self._nonfinite: NonFinite | None = None
        self._weight_total: Floats | None = None
        for optimizer in run.optimizers():
            self._history(optimizer)

    @property
    def histories(self) -> Sequence[OptimizerHistory]:
        return list(self._histories.values())

    def begin(self, step: int, plan: Plan) -> None:
        self.step, self.plan = step, plan

    def before_backward(self, loss: Tensor) -> None:
        self._loss = loss

    def gradient_figures(self, optimizer: Optimizer) -> Addend | None:
        if not self.plan.shared or not self._shards.at_step():
            return None
        slots = self._history(optimizer).slots
        if not self.plan.compare:
            return 2 * len(slots) + 1, lambda: self._norm_figures(slots)
        length = (7 + self._ranks.size) * len(slots) + 1
        return length, lambda: np.concatenate([self._norm_figures(slots), self._audit_figures(slots)])

    def take_gradients(self, optimizer: Optimizer, total: Floats) -> StepRecord | None:
        history, table = self._history(optimizer), self.table
        slots, count = history.slots, len(history.slots)
        fused = getattr(optimizer, "_step_supports_amp_scaling", False) and self.run.scaler is not None
        scale = self.run.scaler.get_scale() if fused else self._shards.loss_scale() or 1.0
        norms = np.where(total[count : 2 * count] > 0, np.sqrt(total[:count]) / scale, NO_GRAD)
        if self.plan.compare:
            self.loss.add(total[2 * count] / self._ranks.size)
            self._take_statistics(slots, scale, total[2 * count + 1 :].reshape(5 + self._ranks.size, count).T)
        if np.isfinite(norms).all():
            history.weights_nonfinite = False
            history.add(self.step, norms, None)
            self._stepped[slots] = True
            return None
        history.lose(self.step, math.nan)
        params = table.mask(slots[~np.isfinite(norms)])
        if loss_scale := self._shards.loss_scale() or (self.run.scaler and self.run.scaler.get_scale()):
            self._nonfinite = NonFinite(Outcome.SKIPPED, params, history, scale=loss_scale)
            return None
        weights_nonfinite, history.weights_nonfinite = history.weights_nonfinite, True
        record = self.new_record()
        record.nonfinite = NonFinite(Outcome.APPLIED, params, history, untraced_because=record.untraceable)
        return None if weights_nonfinite else record

    def end(self) -> StepRecord | None:
        self._loss = None
        alarmed = any(history.steps >= history.alarm_at or history.spike for history in self.histories)
        if not (self.plan.review or alarmed or self._nonfinite):
            self._stepped[:] = False
            return None
        record = self.new_record()
        record.nonfinite, self._nonfinite = self._nonfinite, None
        for history in self.histories:
            record.spikes += [(history, history.spike)] if history.spike else []
            history.spike = None
        if (total := self._weight_total) is not None:
            self._weight_total = None
            self._compare(record, total)
        self._stepped[:] = False
        return record

    def new_record(self) -> StepRecord:
        record = super().new_record()
        record.untraceable = f"run once in a single process, without {self._shards.name}, to get the line"
        if not self._ranks.together:
            record.hidden = f"{self._shards.name} needs GradWatch at work on every rank, so gradients are not checked"
            record.blind = True
            return record
        record.hidden = (
            f"{self._shards.name} keeps whole gradients and the graph out of sight, so grad_erased, stale_grad, "
            "unregistered, detached_loss, dead_units, rank_mismatch and histograms are off, unexpected_change sees "
            "only frozen parameters, and findings have no line"
        )
        return record

    def _history(self, optimizer: Optimizer) -> OptimizerHistory:
        """The track of an optimizer, with its parameters and learning rates brought up to date."""
        table, shards, known = self.table, self._shards, self.registry.slots
        key = 0 if shards.one_optimizer else id(optimizer)
        new = key not in self._histories
        history = self._histories.setdefault(key, OptimizerHistory(table, type(optimizer).__name__))
        table.trainable[:] = [param is not None and param.requires_grad for param in self._params]
        if not (new or self.plan.compare):
            return history
        groups = [[known[id(p)] for p in group["params"] if id(p) in known] for group in optimizer.param_groups]
        rates = [group.get("lr") for group in optimizer.param_groups]
        if shards.one_optimizer:
            held = [slot for slot, param in enumerate(self._params) if param is not None and not table.is_buffer[slot]]
            groups = [[slot for slot in held if shards.is_optimized(self._params[slot])]]  # type: ignore[arg-type]
            rates = [max(rate or 0.0 for rate in rates)]
        history.slots = np.array(list(dict.fromkeys(slot for group in groups for slot in group)), np.int64)
        table.optimized[history.slots] = True
        for group, rate in zip(groups, rates, strict=True):
            table.note_rate(np.array(group, np.int64), rate, scheduled=True)
        return history

    def _parts(self, read: Callable[[Tensor], Part], slots: Ints) -> tuple[list[Tensor | None], Floats]:
        parts = [(None, 1) if (param := self._params[slot]) is None else read(param) for slot in slots.tolist()]
        return [part for part, _ in parts], np.array([copies for _, copies in parts], float)

    def _norm_figures(self, slots: Ints) -> Floats:
        grads, copies = self._parts(self._shards.gradient, slots)
        present = np.array([grad is not None for grad in grads], bool)
        squares = np.zeros(len(slots))
        squares[present] = fused_norms([grad for grad in grads if grad is not None]) ** 2
        loss = loss_value(self._loss) if self.plan.compare else 0.0
        return np.concatenate([squares / copies, present, [loss]])

    def _audit_figures(self, slots: Ints) -> Floats:
        grads, copies = self._parts(self._shards.gradient, slots)
        weights, weight_copies = self._parts(self._shards.weight, slots)
        figures = sums(grads)
        largest = np.zeros((self._ranks.size, len(slots)))  # a row for each rank turns a sum into a gather
        largest[self._ranks.rank] = figures[:, LARGEST]
        self._before = self._before or self._fingerprint()
        additive = [*(figures[:, :LARGEST].T / copies), sums(weights, squares_only=True)[:, 0] / weight_copies]
        return np.concatenate([*additive, [grad is not None for grad in grads], *largest])

    def _take_statistics(self, slots: Ints, scale: float, total: Floats) -> None:
        table = self.table
        if self.statistics_collector.wanted:
            live, figures = table.trainable[slots], self.statistics_collector.figures
            gradients = np.column_stack([total[:, :LARGEST], total[:, 5:].max(1)])
            self.statistics_collector.follow_names()
            figures.measured[slots] = False
            figures.set_gradients(slots[live], gradients[live], table.size[slots[live]], total[live, 4] == 0, scale)
            figures.set_weights(slots, total[:, 3])
            self.statistics_collector.taken_at = self.step

    def weight_figures(self) -> Addend | None:
        table, before, self._before = self.table, self._before, None
        if before is None:
            return None

        def measure() -> Floats:
            now = self._fingerprint()
            copies = self._parts(self._weight, np.arange(len(table)))[1]
            loose = np.flatnonzero(table.trainable & ~table.optimized)
            fed = table.mask(loose[self._norm_figures(loose)[: len(loose)] > 0])
            since = now.differs(self._latest or before)
            self._latest = now
            squares = [now.norms(values) ** 2 / copies for values in (now.values - before.values, now.values)]
            return np.concatenate([now.differs(before), since, fed, *squares])

        return 5 * len(table), measure

    def take_weights(self, total: Floats | None) -> None:
        self._weight_total = total

    def _compare(self, record: StepRecord, total: Floats) -> None:
        table, size = self.table, len(self.table)
        changed, changed_since, fed, update, weight = total.reshape(5, size)
        record.changes = changes = WeightChanges.none(size)
        own = self._stepped
        changes.stepped, changes.moved = own.copy(), own & (changed > 0)
        changes.moved_while_frozen = own & (changed > 0) & ~table.trainable
        changes.compared = ~table.optimized & table.exists
        changes.written = changes.compared & (changed_since > 0)
        changes.made_nonfinite = changes.moved & ~np.isfinite(update)
        changes.weight = np.sqrt(weight)
        table.has_moved |= changes.moved
        table.updated_externally |= changes.written & table.trainable
        table.write_known |= ~table.must_not_change  # a shard cannot be matched with the one that it may be a copy of
        record.audited, record.loose_gradient = True, fed > 0
        self.statistics_collector.note_updates(np.flatnonzero(own), np.sqrt(update))

    def _weight(self, tensor: Tensor) -> Part:
        is_buffer = self.table.is_buffer[self.registry.slots[id(tensor)]]
        return (tensor, self._ranks.size) if is_buffer else self._shards.weight(tensor)

    def _fingerprint(self) -> Fingerprints:
        return fingerprint(self._parts(self._weight, np.arange(len(self.table)))[0])
