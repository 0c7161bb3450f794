"""The history of one optimizer's steps. An ordinary step only appends a row; rows join `Params` in bulk."""

from __future__ import annotations

import math
import statistics
from collections import deque
from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from ..record.arrays import NO_GRAD, Floats, Ints, Mask
from ..record.history import GRADIENT, GradState, ParamHistory
from ..record.params import Params
from ..record.stats import rms
from ..record.step import GROWTH, SPIKE, NormSpike, OptimizerSummary
from ..record.suspicion import A_FEW_STEPS

_MAX_ROWS = 64
"""Ordinary steps that wait to be folded in. More would save no time, and take memory."""
_SMOOTHING = 0.9
"""The level of a gradient follows its last ten steps or so."""
_BASELINE_STEPS = 3
"""The largest norm of these first steps is what later growth is measured against."""
_RECENT_STEPS = 32
"""The window of the median that a spike is measured against."""


class OptimizerHistory:
    """The steps of one optimizer. `OptimizerSummary` describes the attributes that the checks get to see."""

    def __init__(self, params: Params, sizes: ParamHistory, key: str, name: str) -> None:
        self.params = params
        self._sizes = sizes
        self.key = key
        self.name = name
        self.slots: Ints = np.zeros(0, np.int64)
        self.holds_others = False
        """The optimizer also holds trainable tensors that are not the model's, or cannot be read."""
        self.steps = 0
        self.last_step = -1
        self.alarm_at = math.inf
        """The value of `steps` at which a gradient will have been absent for longer than is usual for it."""
        self.totals: deque[float] = deque(maxlen=_RECENT_STEPS)
        self.rates: deque[tuple[int, float]] = deque(maxlen=_RECENT_STEPS)
        self.opening_rates: list[float] = []
        self.rate = math.nan
        self.unlogged: list[tuple[int, float, float]] = []
        """The steps that the outputs have yet to hear of, each with its total norm and its rate."""
        self.peak = 0.0
        self.first = 0.0
        self.spike: NormSpike | None = None
        self.skipped = 0
        self.idle = 0
        self.weights_nonfinite = False
        self._pattern: Floats = np.zeros(0)
        self._rows: list[list[float]] = []
        self._row_steps: list[int] = []

    def summary(self, losses: Mapping[int, float]) -> OptimizerSummary:
        """`losses` are those of the latest steps."""
        self.fold()
        return OptimizerSummary(
            key=self.key,
            name=self.name,
            slots=self.slots.copy(),
            steps=self.steps,
            last_step=self.last_step,
            totals=tuple(self.totals),
            first=self.first,
            spike=self.spike and replace(self.spike, loss=losses.get(self.spike.step, math.nan)),
            skipped=self.skipped,
            idle=self.idle,
            weights_nonfinite=self.weights_nonfinite,
            rates=tuple(self.rates),
        )

    def note_rate(self, step: int, rate: float) -> None:
        if not self.rates or self.rates[-1][1] != rate:
            self.rates.append((step, rate))
            if self.steps < _BASELINE_STEPS:
                self.opening_rates.append(rate)

    def repeat(self, step: int, norms: list[float], total: float, rate: float) -> None:
        """Add a step on which the same gradients were None, and the same were zero, as on the one before."""
        self._row_steps.append(step)
        self._rows.append(norms)
        if total > self.peak or self.steps < _BASELINE_STEPS:
            self._climb(step, total)
        self.totals.append(total)
        self.unlogged.append((step, total, rate))
        self.steps += 1
        self.last_step = step
        if len(self._rows) >= _MAX_ROWS:
            self.fold()

    def add(self, step: int, norms: Floats, rate: float) -> None:
        self.fold()
        self._pattern = np.sign(norms)  # NO_GRAD (-1) for None, 0 for zero, 1 otherwise
        present = norms[norms != NO_GRAD].tolist()
        self.skipped = 0
        self.repeat(step, present, math.hypot(*present), rate)
        self.fold()

    def lose(self, step: int, total: float, rate: float) -> None:
        """Count a step whose gradient was not finite, and so says nothing about the parameters."""
        self.unlogged.append((step, total, rate))
        self.skipped += 1
        self.last_step = step

    def fold(self) -> None:
        if not self._rows:
            return
        params, count = self.params, len(self._rows)
        rows = np.zeros((count, len(self.slots)))
        rows[:, self._pattern != NO_GRAD] = self._rows
        steps = self._row_steps
        self._rows = []
        self._row_steps = []
        trainable = params.trainable[self.slots]
        self.idle = 0 if trainable.any() or self.holds_others else self.idle + count
        params.norm[self.slots] = rows[-1]
        params.last_step[self.slots] = self.last_step
        params.is_none[self.slots] = self._pattern == NO_GRAD
        params.had_any[self.slots] |= self._pattern != NO_GRAD
        params.steps[self.slots[trainable]] += count
        params.absent[self.slots[~trainable]] = 0

        fed = self._pattern > 0
        self._follow_spells(self.slots[(self._pattern == 0) & trainable], self.slots[fed], steps)
        slots = self.slots[fed]
        params.longest_gap[slots] = np.maximum(params.longest_gap[slots], params.absent[slots])
        params.absent[slots] = 0
        params.had_nonzero[slots] = True
        params.dropped[slots] = False
        by_step = np.log10(rms(rows[:, fed], params.size[slots]))
        self._sizes.add(GRADIENT, steps, slots, by_step)
        self._follow_levels(slots, by_step)

        if len(slots) < len(self.slots):
            absences = np.where(self._pattern == 0, GradState.ZERO, GradState.NONE)
            self._sizes.mark(steps, self.slots[~fed], np.where(trainable, absences, GradState.UNTRAINED)[~fed])

        slots = self.slots[~fed & trainable]
        self.alarm_at = math.inf
        if len(slots):
            params.absent_since[slots[params.absent[slots] == 0]] = steps[0]
            # Ordinary steps make no record, so note when the first of these absences will have become unusual.
            left = params.unusual_gap[slots] - params.absent[slots]
            params.absent[slots] += count
            if (left > 0).any():
                self.alarm_at = self.steps - count + int(left[left > 0].min())

    def _follow_levels(self, slots: Ints, by_step: Floats) -> None:
        """Take a moving average through all the rows, so that it does not matter when they are folded."""
        params = self.params
        is_new = np.isnan(params.log10_rms[slots])
        start = np.where(is_new, by_step[0], params.log10_rms[slots])
        decay = _SMOOTHING ** np.arange(1, len(by_step) + 1)[:, None]
        levels = decay * (start + (1 - _SMOOTHING) * np.cumsum(by_step / decay, 0))
        params.log10_rms[slots] = levels[-1]
        params.best[slots] = np.fmax(params.best[slots], levels.max(0))
        params.first[slots[is_new]] = start[is_new]

    def _follow_spells(self, zero: Ints, fed: Ints, steps: list[int]) -> None:
        """A spell of zeros ends once the gradient is there for a few steps in a row, or for most of the spell."""
        params, count = self.params, len(steps)
        if not len(zero) and not params.zero_run.any():
            return
        starting, fed = zero[params.zero_run[zero] == 0], fed[params.zero_run[fed] > 0]
        params.zero_run_since[starting] = steps[0]
        params.nonzero_steps[starting] = 0
        params.nonzero_steps_in_a_row[zero] = 0
        params.nonzero_steps_in_a_row[fed] += count
        params.nonzero_steps[fed] += count
        length = params.zero_run + count
        goes_on = (params.nonzero_steps_in_a_row < A_FEW_STEPS) & (2 * params.nonzero_steps <= length)
        params.zero_run[self.slots] = 0
        lasting = np.concatenate([zero, fed[goes_on[fed]]])
        params.zero_run[lasting] = length[lasting]

    def _climb(self, step: int, total: float) -> None:
        spike = total > SPIKE * self.peak > 0
        if spike or total > GROWTH * self.first > 0:
            typical = statistics.median(self.totals) if self.totals else self.peak
            self.spike = NormSpike(step, total, self.peak, typical, self.first, self.steps)
        if (self.steps < _BASELINE_STEPS and not spike) or not self.first:
            self.first = max(self.first, total)
        # A spike must not hide the next one, but a level that lasts becomes the new normal.
        if not spike or self.steps < _BASELINE_STEPS or min(self.totals, default=0) > self.peak:
            self.peak = max(self.peak, total)


def mark_dropped(params: Params, chosen: Mask | Ints | list[int]) -> None:
    """Note gradients that were cleared before their step. The next gradient that is used takes the mark off."""
    params.dropped[chosen] = True
