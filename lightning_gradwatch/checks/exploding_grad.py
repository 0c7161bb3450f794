from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from ..analysis.paths import biggest_change, source_of_large_value
from ..core.arrays import Ints, Mask
from ..core.naming import owner
from ..core.record import StepRecord
from ..core.suspicion import Cause, Confidence, Need, Suspicion
from ..observe.optimizer_history import GROWTH, SPIKE, NormSpike, OptimizerHistory
from .base import Check, look_again, with_hint

_REPORT_AFTER, _GIVE_UP_AFTER = 4, 20
_OPENING_STEPS = 5
_HUGE = 1e4


@dataclass
class _Blast:
    step: int
    slots: Ints
    symptom: str
    start: str
    typical: float
    reported: bool = False


class ExplodingGrad(Check):
    """The gradient norm grows or spikes by orders of magnitude.

    A spike is a total norm 50 times above every earlier one and 100 times the recent median (1,000 times if the
    Trainer clips). Growth is a norm 1,000 times that of the first steps, with a loss ten times as large. A norm above
    1e4 from the start counts if one operation multiplies it by 1e4. The finding names the layer where the growth
    starts, and the operation if one stands out.

    ```python
    class Faulty(Net):
        def training_step(self, batch):
            x, y = batch
            spread = 0.0 if self.global_step >= 20 else y.std()
            return F.mse_loss(self(x), y) / (spread + 1e-8)
    ```

    ```python
    class Mended(Net):
        def training_step(self, batch):
            x, y = batch
            spread = 0.0 if self.global_step >= 20 else y.std()
            return F.mse_loss(self(x), y) / max(spread, 0.1)
    ```

    A single spike is over before a trace can start, so it has a line only if it comes back within twenty steps or
    `explain="always"` is set.
    """

    name = "exploding_grad"
    runs_on_nonfinite_weights = True

    def __init__(self, patience: int) -> None:
        super().__init__(patience)
        self._blasts: dict[OptimizerHistory, _Blast] = {}

    def inspect(self, record: StepRecord) -> Iterator[Suspicion]:
        for history, jump in record.spikes:
            if history not in self._blasts and (symptom := _symptom(record, jump)):
                self._blasts[history] = _blast(record, history, symptom, jump.typical)
        for history in record.histories:
            if history not in self._blasts and history.steps == 2 and min(history.totals, default=0) > _HUGE:
                blast = _blast(record, history, f"is {history.totals[-1]:.1e} from the start", 1.0)
                if history.totals[-1] > _HUGE**2 or _culprit(record, history, blast, orders=4):
                    self._blasts[history] = blast
        for history, blast in list(self._blasts.items()):
            yield from self._follow(record, history, blast)

    def recovered(self, record: StepRecord, kind: str) -> Mask:
        calm = record.params.nothing()
        for history, blast in list(self._blasts.items()):
            if blast.reported and not history.weights_nonfinite and max(history.totals, default=0) < 10 * blast.typical:
                calm[history.slots] = True
                del self._blasts[history]
        return calm

    def _follow(self, record: StepRecord, history: OptimizerHistory, blast: _Blast) -> Iterator[Suspicion]:
        age = record.step - blast.step
        if blast.reported and age > _GIVE_UP_AFTER:
            return
        cause = _culprit(record, history, blast, orders=2)
        symptom = f"the gradient norm {blast.symptom}, in {{subject}}"
        hopeless = record.final or history.weights_nonfinite or bool(record.untraceable)
        if blast.reported:
            need = Need.NOTHING if cause or hopeless else Need.TRACE
            yield Suspicion(
                blast.slots, Confidence.PENDING, symptom, cause or _vague(record, blast), need=need, amends=True
            )
        elif cause or hopeless or age >= _REPORT_AFTER:
            blast.reported = True
            yield Suspicion(blast.slots, Confidence.PROVEN, symptom, cause or _vague(record, blast))
            if not cause and not hopeless:
                yield Suspicion(blast.slots, Confidence.PENDING, need=Need.TRACE, amends=True)
        else:
            yield from look_again(blast.slots, Need.TRACE)
        if cause:
            blast.step = record.step - _GIVE_UP_AFTER


def _symptom(record: StepRecord, jump: NormSpike) -> str:
    loss_ran_away = abs(jump.loss) > 10 * abs(record.loss.first)
    spike = jump.norm > SPIKE * jump.peak and jump.norm > (1000 if record.clipped else 100) * jump.typical
    if spike and (jump.earlier_steps >= _OPENING_STEPS or loss_ran_away):
        return f"jumps from about {jump.typical:.1e} to {jump.norm:.1e} at step {jump.step}"
    # Where the loss is out of sight, the norm must speak louder.
    beyond_doubt = math.isnan(jump.loss) and jump.norm > 10 * GROWTH * jump.first
    if jump.norm > GROWTH * jump.first > 0 and (loss_ran_away or beyond_doubt):
        return f"has grown from {jump.first:.1e} to {jump.norm:.1e} by step {jump.step}"
    return ""


def _blast(record: StepRecord, history: OptimizerHistory, symptom: str, typical: float) -> _Blast:
    table, slots = record.params, history.slots
    norms = np.nan_to_num(table.norm[slots])
    with np.errstate(all="ignore"):
        grown = np.log10(norms / np.sqrt(table.size[slots])) - table.first[slots] > 2
    slots = slots[(norms >= 0.1 * norms.max()) | (grown & (norms >= 1e-4 * norms.max()))]
    last = table.names[slots.max()]
    return _Blast(record.step, slots, symptom, owner(last) or last, min(typical, history.first or typical))


def _vague(record: StepRecord, blast: _Blast) -> Cause:
    text = f"the growth starts at {blast.start}; a learning rate that is too high or an outlier in the data does this"
    return Cause("surge", text, with_hint("lower the learning rate, scale the data, or clip the gradients", record))


def _culprit(record: StepRecord, history: OptimizerHistory, blast: _Blast, orders: float) -> Cause | None:
    trace = record.trace
    if (
        trace is None
        or history.last_step != record.step
        or history.weights_nonfinite
        or history.totals[-1] < SPIKE * blast.typical
    ):
        return None
    slot = int(blast.slots[np.argmax(np.nan_to_num(record.params.norm[blast.slots]))])
    backward = trace.own_pass(slot)
    change = biggest_change(trace, backward, slot, +1) if backward and slot in backward.leaves else None
    if change is None or change.orders < orders:
        return None
    op, from_data = source_of_large_value(trace, change.op)
    if from_data:
        text, advice = f"the data that goes into {op.label} is very large", "scale the data, or lower the learning rate"
    elif op is not change.op:
        text = f"{op.label} makes values as large as {op.value_range.size:.0e}, which then multiply the gradient"
        advice = "bound the result, or keep a divisor away from zero"
    elif op.is_loss:
        return None
    else:
        calls = f" over {change.calls} calls" * (change.calls > 1)
        text = f"{op.label} multiplies the gradient by about 1e{change.orders:.0f}{calls}"
        advice = "keep its inputs away from where it is steep, lower the learning rate, or clip the gradients"
    return Cause("surge", f"{text}; the first layer that it reaches is {blast.start}", advice, op.where)
