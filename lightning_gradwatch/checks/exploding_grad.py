from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import takewhile

import numpy as np

from ..analysis import settings
from ..analysis.known_good import too_small
from ..analysis.operands import Reason, explain_large_gradient
from ..analysis.operations import Kind, is_kind, is_loss
from ..analysis.paths import Change, biggest_change
from ..ledger.check import Check, Memory, how_to_find, proven, with_hint
from ..naming import format_number, owner
from ..record.arrays import Ints, Mask
from ..record.facts import Fact
from ..record.stats import rms
from ..record.step import GROWTH, IDLE_WINDOW, SPIKE, NormSpike, OptimizerSummary, StepRecord
from ..record.suspicion import Cause, Confirm, Need, Observation, Request, Suspicion

_WAIT_FOR_THE_LINE = Confirm(times=4, on=Need.TRACE, or_at_end=True)
"""An explosion is reported without its line if this many traces have not shown it."""
_TRACED_AFTER_THE_START = 20
"""The steps after that are traced too, in case the explosion returns."""
_OPENING_STEPS = 5
"""Gradients jump in the first steps, when layers that start at zero begin to pass them on."""
_HUGE = 1e4
"""No healthy model that was measured starts with such a norm."""
_ABOVE_MEDIAN, _ABOVE_MEDIAN_IF_CLIPPED = 100, 1000
"""Separates a spike from a hard batch. Clipping makes all but the largest harmless."""
_CLEARLY_ABOVE = 10
"""The factor that separates a loss or a norm that has run away from one that fluctuates."""
_LOSS_IS_BACK = 0.5
"""The harm has ended once the loss is within this share of what it was, or of how far it had fallen."""
_SHARE, _SHARE_IF_GROWN, _ORDERS_GROWN = 0.1, 1e-4, 2
"""A parameter is named if its norm is this share of the largest; less will do if it has grown by orders."""


@dataclass
class Explosion:
    """What one optimizer's gradient norm did when it ran away."""

    first_step: int
    """The step on which the explosion was noticed."""
    names: list[str]
    symptom: str
    start: str
    """The layer nearest to the loss in which the gradient is large."""
    typical: float
    """The usual norm before the explosion."""
    course: str
    """The course is "sudden", "builds up" or "from the start"."""
    since: int
    """The step on which the norm began to rise."""
    loss: float
    """The loss before the explosion."""


class ExplodingGrad(Check):
    """The gradient norm grows or spikes by orders of magnitude.

    A spike is a total norm 50 times above every earlier one and 100 times the recent median (1,000 times if the
    run clips). Growth is a norm 1,000 times that of the first steps, with a loss ten times as large. A norm above
    1e4 from the start counts if one operation, other than a normalisation, multiplies it by 1e4.
    The finding tells a single bad batch from
    growth that builds up, and for growth it tells apart the learning rate, the initial weights, the scale of the
    inputs, weight decay and a steep operation. It is resolved once the norm and the loss are back, and no
    layer is dead.

    ```python
    class Faulty(Net):
        def training_step(self, batch):
            x, y = batch
            spread = 0.0 if self.global_step >= 20 else y.std()
            return F.mse_loss(self(x), y) / (spread + 1e-8)
    ```

    ```python
    class Fixed(Net):
        def training_step(self, batch):
            x, y = batch
            spread = 0.0 if self.global_step >= 20 else y.std()
            return F.mse_loss(self(x), y) / max(spread, 0.1)
    ```

    A single spike is over before a trace can start, so it has a line only if it comes back within twenty steps or
    `explain="always"` is set.
    """

    name = "exploding_grad"
    uses = frozenset({Fact.TRACE})
    runs_on_nonfinite_weights = True

    history_type = Explosion

    def __init__(self, memory: Memory) -> None:
        super().__init__(memory)
        self._reported: dict[str, Explosion] = {}
        """The reported explosions, by optimizer. Checkpoints keep only the unreported ones, in `memory.history`."""
        self._wants_line: set[str] = set()
        self._calmed: list[OptimizerSummary] = []

    def inspect(self, record: StepRecord) -> Iterator[Observation]:
        unreported = self.memory.history
        self._calmed = []
        for optimizer in record.optimizers:
            key = optimizer.key
            if key in unreported and self.memory.settled[_slots(record, unreported[key])].all():
                self._reported[key] = unreported.pop(key)
            if explosion := self._reported.get(key):
                yield from self._follow(record, optimizer, explosion)
            elif explosion := unreported.get(key) or _new_explosion(record, optimizer):
                unreported[key] = explosion
                suspicion = _suspicion(record, optimizer, explosion)
                waits = self._needs_a_trace(record, optimizer, explosion, suspicion.cause)
                yield replace(suspicion, confirm=_WAIT_FOR_THE_LINE) if waits else suspicion

    def interrupt(self, record: StepRecord) -> Iterator[Observation]:
        """An explosion that ends in a NaN cannot wait for its trace, as the finding on the NaN points to it."""
        if record.nonfinite:
            yield from self.inspect(record)

    def rules_out(self, record: StepRecord, kind: str) -> Mask:
        return record.params.mask([slot for optimizer in self._calmed for slot in optimizer.slots])

    def locate(self, record: StepRecord, slots: Ints) -> Iterator[Suspicion]:
        for optimizer in record.optimizers:
            explosion = self._reported.get(optimizer.key) or self.memory.history.get(optimizer.key)
            if explosion and optimizer.key in self._wants_line | self.memory.history.keys():
                suspicion = _suspicion(record, optimizer, explosion)
                if (own := np.isin(suspicion.slots, slots)).any():
                    yield suspicion.narrowed(own)

    def _follow(self, record: StepRecord, optimizer: OptimizerSummary, explosion: Explosion) -> Iterator[Request]:
        """Look for the line of a reported explosion for a while, and notice when its harm has ended."""
        if optimizer.key in self._wants_line:
            suspicion = _suspicion(record, optimizer, explosion)
            needs_trace = self._needs_a_trace(record, optimizer, explosion, suspicion.cause)
            if needs_trace and not self.memory.ignored[suspicion.slots].all():
                yield Request(Need.TRACE)
        elif not self._still_harms(record, optimizer, explosion):
            del self._reported[optimizer.key]
            self._calmed.append(optimizer)

    def _needs_a_trace(
        self, record: StepRecord, optimizer: OptimizerSummary, explosion: Explosion, cause: Cause
    ) -> bool:
        # The first trace of a norm that builds up tells a steep operation from the settings. A spike has to come back.
        is_explained = record.trace and explosion.course != "sudden" and cause.behind and not _falls_for_ever(record)
        is_too_late = record.final or record.step - explosion.first_step > _TRACED_AFTER_THE_START
        if cause.where.location or is_explained or is_too_late or optimizer.weights_nonfinite or record.untraceable:
            self._wants_line.discard(optimizer.key)
        else:
            self._wants_line.add(optimizer.key)
        return optimizer.key in self._wants_line

    def _still_harms(self, record: StepRecord, optimizer: OptimizerSummary, explosion: Explosion) -> bool:
        """A low norm is not enough, because a network that an explosion has killed has one too."""
        params, loss = record.params, record.loss
        lost_units = self.memory.column("lost_units", False)
        lost_units[[slot for slot, units in record.idle_units.items() if units.steps >= IDLE_WINDOW]] = True
        lost_units[list(record.active_layers)] = False
        if optimizer.weights_nonfinite or max(optimizer.totals, default=0) >= _CLEARLY_ABOVE * explosion.typical:
            return True
        if loss.latest > explosion.loss + _LOSS_IS_BACK * max(abs(explosion.loss), abs(loss.first - explosion.loss)):
            return True
        dead = lost_units | ((params.zero_run > 0) & (params.zero_run_since >= explosion.since))
        dead |= too_small(params) & ~too_small(params, at_best=True)
        dead[[slot for slot, units in record.idle_units.items() if not units.from_the_start]] = True
        return bool((dead & (params.ndim > 1))[optimizer.slots].any())


def _new_explosion(record: StepRecord, optimizer: OptimizerSummary) -> Explosion | None:
    if optimizer.spike and (symptom := _symptom(record, optimizer.spike)):
        return _explosion(record, optimizer, symptom, optimizer.spike.typical)
    if optimizer.steps == 2 and min(optimizer.totals, default=0) > _HUGE:
        explosion = _explosion(record, optimizer, f"is {format_number(optimizer.totals[0])} from the start", 1.0)
        explosion = replace(explosion, course="from the start", since=record.step - 1)
        change = _steepest(record, optimizer, explosion, orders=4)
        # A learned embedding that starts at zero has such a gradient before a normalisation, until it has moved.
        if optimizer.totals[-1] > _HUGE**2 or (change and not is_kind(change.op.name, Kind.NORMALISATION)):
            return explosion
    return None


def _suspicion(record: StepRecord, optimizer: OptimizerSummary, explosion: Explosion) -> Suspicion:
    symptom = f"the gradient norm {explosion.symptom} in {{subject}}"
    return proven(symptom, _cause(record, optimizer, explosion), _slots(record, explosion), since=explosion.since)


def _falls_for_ever(record: StepRecord) -> bool:
    return record.loss.latest < -_CLEARLY_ABOVE * abs(record.loss.first)


def _slots(record: StepRecord, explosion: Explosion) -> Ints:
    names = set(explosion.names)
    return np.flatnonzero([name in names for name in record.params.names])


def _symptom(record: StepRecord, jump: NormSpike) -> str:
    loss_ran_away = abs(jump.loss) > _CLEARLY_ABOVE * abs(record.loss.first)
    above_median = _ABOVE_MEDIAN_IF_CLIPPED if record.clips else _ABOVE_MEDIAN
    spike = jump.norm > SPIKE * jump.peak and jump.norm > above_median * jump.typical
    if spike and (jump.earlier_steps >= _OPENING_STEPS or loss_ran_away):
        return f"jumps from {format_number(jump.typical)} to {format_number(jump.norm)}"
    # Where the loss is out of sight, the norm must speak louder.
    beyond_doubt = math.isnan(jump.loss) and jump.norm > _CLEARLY_ABOVE * GROWTH * jump.first
    if jump.norm > GROWTH * jump.first > 0 and (loss_ran_away or beyond_doubt):
        return f"grows from {format_number(jump.first)} to {format_number(jump.norm)}"
    return ""


def _explosion(record: StepRecord, optimizer: OptimizerSummary, symptom: str, typical: float) -> Explosion:
    params, slots = record.params, optimizer.slots
    norms = np.nan_to_num(params.norm[slots])
    with np.errstate(all="ignore"):
        grown = np.log10(rms(norms, params.size[slots])) - params.first[slots] > _ORDERS_GROWN
    slots = slots[(norms >= _SHARE * norms.max()) | (grown & (norms >= _SHARE_IF_GROWN * norms.max()))]
    last = params.names[slots.max()]
    typical = min(typical, optimizer.first or typical)
    elevated = list(takewhile(lambda total: total > _CLEARLY_ABOVE * typical, reversed(optimizer.totals)))
    return Explosion(
        first_step=record.step,
        names=[params.names[slot] for slot in slots],
        symptom=symptom,
        start=owner(last) or last,
        typical=typical,
        course="builds up" if settings.builds_up(record, optimizer, optimizer.totals[:-1]) else "sudden",
        since=optimizer.last_step + 1 - max(1, len(elevated)) - optimizer.skipped,
        loss=min(record.loss.first, record.loss.before(record.step - len(elevated))),
    )


def _steepest(record: StepRecord, optimizer: OptimizerSummary, explosion: Explosion, orders: float) -> Change | None:
    """The operation that multiplies the gradient most, if this step is traced and shows the explosion."""
    trace, is_fresh = record.trace, optimizer.last_step == record.step and not optimizer.weights_nonfinite
    if trace is None or not is_fresh or optimizer.totals[-1] < SPIKE * explosion.typical:
        return None
    slots = _slots(record, explosion)
    slot = int(slots[np.argmax(np.nan_to_num(record.params.norm[slots]))])
    backward = trace.own_pass(slot)
    change = biggest_change(trace, backward, slot, +1) if backward and slot in backward.leaves else None
    return change if change and change.orders >= orders else None


def _cause(record: StepRecord, optimizer: OptimizerSummary, explosion: Explosion) -> Cause:
    course, start = explosion.course, explosion.start
    change = _steepest(record, optimizer, explosion, orders=2)
    op, steep = explain_large_gradient(record.trace, change) if record.trace and change else (None, None)
    by_layers = op is None or is_kind(op.name, Kind.LAYER) or is_loss(op)
    reason = None
    if course == "from the start":
        reason = settings.explain_initial_scale(record, optimizer) if by_layers else None
    elif _falls_for_ever(record) and by_layers:
        text = f"the loss has fallen from {format_number(record.loss.first)} to {format_number(record.loss.latest)}"
        reason = Reason(f"{text}, and seems to have no lower bound", "check the sign of each term of the loss")
    elif course == "builds up" and (by_layers or settings.updates_are_large(record.params, optimizer.slots)):
        reason = settings.explain_growth(record, optimizer)
    may_follow = course == "builds up"
    if reason:
        return Cause("surge", "", reason.help, may_follow=may_follow, behind=reason.text)
    if op and steep:
        text = f"{steep.text}; the first layer that it reaches is {start}"
        return Cause("surge", text, steep.help, op.where, may_follow)
    if course == "from the start":
        return Cause("surge", f"it is that large already at {start}", how_to_find(record))
    text = f"it comes at once, with the batch of step {explosion.since}, and is large already at {start}"
    limit = format_number(_CLEARLY_ABOVE * explosion.typical)
    advice = "look for outliers in that batch"
    if not record.clips:
        advice += f", or bound their effect with `gradient_clip_val={limit}`"
    return Cause("surge", text, with_hint(advice, record))
