from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from typing import ClassVar

import numpy as np

from ..analysis import causes, settings
from ..analysis.known_good import biases_of, is_harmless_bias, too_small
from ..analysis.noise import leaves_only_noise, rounding_noise
from ..analysis.operands import Reason, explain_small_gradient, with_reason
from ..analysis.operations import Kind, is_elementwise, is_kind, label_of
from ..analysis.paths import biggest_change, small_factors
from ..ledger.check import EXCUSED, Check, Memory, Verdict, grouped, proven, with_hint
from ..ledger.streaks import Judge, Streaks, Verdicts, located
from ..naming import format_number
from ..record.arrays import Ints, Mask
from ..record.facts import Fact
from ..record.params import Params
from ..record.stats import reference_level
from ..record.step import StepRecord
from ..record.suspicion import Cause, Confidence, Confirm, Need, Observation, Request, Suspicion
from ..record.trace import Trace

_HOPELESS = -12
"""Below this level, a gradient that rises is still far from any use."""
_LONG_ABSENT = 5
"""A gradient that has been zero for this many steps is for `zero_grad` to judge."""
_SYMPTOM, _NOISE = "{subject} {has|have} a vanishing gradient", "{subject} {gets|get} only rounding noise"
_SHORTER_PATH = "shorten the path from {subject} to the loss with skip connections"
_FIND_WHAT_CANCELS = "the loss does not depend on {subject}: look for the normalisation or difference that undoes it"
_SHARE_OF_THE_RATE, _SHARE_OF_OTHERS = 0.01, 0.03
"""A weight moves well if a step is this share of the learning rate, or of the other weights' steps. Adam's steps are
0.1 to 1 times the rate for any gradient above its epsilon."""
_LEARNING, _CONVERGED = 2, 10
"""The factors by which the loss has fallen in a run that learns, and in one whose gradients may rightly fade."""
_ORDERS_BELOW = 4
"""In a run that learns, only gradients this far below the larger ones count."""


class VanishingGrad(Check):
    """A gradient is too small to learn from, or is mere rounding noise.

    Its RMS is five orders of magnitude below the model's larger gradients and under 1e-4, four orders below and under
    1e-6, or its norm is under 1e-6. That is a fault only if the weight then hardly moves: Adam moves it as fast as any
    other while the gradient stays above about a hundredth of its `eps`. Rounding noise is a fault even so, as it
    moves the weight at random. The finding names the operation that shrinks the gradient most, and what it got.

    ```python
    class Faulty(Net):
        def forward(self, x):
            return self.head(torch.sigmoid(self.encoder(x) - 30))
    ```

    ```python
    class Fixed(Net):
        def forward(self, x):
            return self.head(torch.sigmoid(self.encoder(x)))
    ```

    It is a note until `patience` runs out or the fit ends. Not reported: a gradient that is rising, a branch behind a
    small gate that is learning, a bias that a later operation cancels, and gradients that fade as the fit converges.
    Noise is told from a small signal only by a trace.
    """

    name = "vanishing_grad"
    uses = frozenset({Fact.TRACE, Fact.WEIGHT_CHANGES})
    support: ClassVar = {"GradScaler": "as `zero_grad`"}

    def __init__(self, memory: Memory) -> None:
        super().__init__(memory)
        self._verdicts = Verdicts(_SYMPTOM)

    def inspect(self, record: StepRecord) -> Iterator[Observation]:
        yield from self._noise(record)
        params, tiny_since = record.params, self.memory.column("tiny_since", -1)
        tiny = too_small(params) & ~self.memory.column("cancelled", False)
        if not tiny.any():
            tiny_since[:] = -1
            return
        faded = tiny & ~too_small(params, at_best=True)
        chosen = tiny & (params.absent < _LONG_ABSENT) & ~(faded & record.loss.fell_by(_CONVERGED))
        if record.loss.fell_by(_LEARNING):  # a model whose gradients are all small does learn
            chosen &= params.log10_rms < reference_level(params.log10_rms[params.learning]) - _ORDERS_BELOW
        converging = faded & (record.loss.latest < record.loss.first)
        if settings.explain_weight_decay(params, np.flatnonzero(params.learning)) and record.loss.near_start:
            converging[:] = False
        # A gradient that has risen tenfold starts its streak again.
        start, began = self.memory.column("vanishing_from", np.nan), self.memory.column("began", 0)
        starts = chosen & ((tiny_since < 0) | (params.log10_rms > np.maximum(start + 1, _HOPELESS)))
        tiny_since[starts] = params.steps[starts] - 1
        start[starts] = params.log10_rms[starts]
        began[starts] = record.step
        tiny_since[~chosen] = -1
        slow = chosen & ~_moves_well(params, tiny) & (params.kept_by_clipping >= settings.CLIPPED_TO_NOTHING)
        slow_since = self.memory.column("slow_since", -1)
        was_fast = self.memory.column("was_fast", False)
        slow_since[slow & was_fast] = params.steps[slow & was_fast] - 1
        was_fast[:] = chosen & ~slow
        by_neighbours = biases_of(params, chosen, params.learning & params.had_nonzero & ~slow)
        chosen &= ~(self.memory.settled | params.must_not_change | params.updated_externally)
        text = "it shrinks on its way back from the loss, and no one operation stands out"
        blind = Verdict(Confidence.UNPROVEN, Cause("gradual", text, with_hint(_SHORTER_PATH, record)))
        streaks = Streaks(chosen, began, lasted=params.steps - tiny_since, due=chosen)
        if record.trace and chosen.any():
            self._verdicts.update(record, streaks, chosen, self._judge(record, record.trace, tiny, converging))
        excused = converging | by_neighbours
        for seen in self._verdicts.observations(record, streaks, lambda slot: EXCUSED if excused[slot] else blind):
            if isinstance(seen, Request):
                yield seen
                continue
            if seen.cause.kind != "noise":  # a small gradient on a weight that moves well is no fault
                lasted = params.steps - np.maximum(tiny_since, slow_since)
                seen = replace(seen, lasted=lasted[seen.slots]).narrowed(slow[seen.slots])
            if len(seen.slots):
                yield _with_figures(record, seen)

    def locate(self, record: StepRecord, slots: Ints) -> Iterator[Suspicion]:
        assert record.trace
        judge = self._judge(record, record.trace, too_small(record.params), converging=record.params.nothing())
        return (_with_figures(record, suspicion) for suspicion in located(record, slots, _SYMPTOM, judge))

    def rules_out(self, record: StepRecord, kind: str) -> Mask:
        params = record.params
        if kind == "rounding":  # rounding leaves exact zeros on some steps, which therefore prove nothing
            return params.mask(list(record.trace.pass_of if record.trace else ())) & (params.absent == 0)
        large_enough = self.memory.column("tiny_since", -1) < 0
        if kind != "noise":
            large_enough |= _moves_well(params, too_small(params))
        return large_enough & (params.absent == 0) & (params.zero_run == 0)  # zeros are no improvement

    def _noise(self, record: StepRecord) -> Iterator[Suspicion]:
        if (trace := record.trace) is None or not trace.passes:
            return
        params = record.params
        found = {one: rounding_noise(trace, one) for one in trace.passes}
        ops = {slot: op for slot in trace.pass_of if (own := trace.own_pass(slot)) and (op := found[own].get(slot))}
        noisy = params.mask(list(ops)) & params.learning
        for _, slots in grouped(noisy, lambda slot: (ops[slot].name, ops[slot].where)):
            op = ops[int(slots[0])]
            general = Reason(f"the result of {label_of(op)} does not depend on its input", f"remove {label_of(op)}")
            cause = Cause("rounding", *(causes.explain_single_value(op) or general), op.where)
            yield proven(_NOISE, cause, slots, confirm=Confirm(times=2, on=Need.TRACE))

    def _judge(self, record: StepRecord, trace: Trace, tiny: Mask, converging: Mask) -> Judge:
        params = record.params
        healthy = params.learning & params.had_nonzero & ~tiny

        def judge(slot: int) -> Verdict | None:
            backward = trace.own_pass(slot)
            if backward is None or slot not in backward.leaves:
                return None
            if is_harmless_bias(record, trace, slot):
                self.memory.column("cancelled", False)[slot] = True
                return EXCUSED
            if (change := biggest_change(trace, backward, slot, -1)) is None:
                return None
            if change.product and healthy[list(small_factors(trace, change.op) - {slot})].any():
                return EXCUSED
            can_saturate = is_elementwise(trace, change.op) or is_kind(change.op.name, Kind.SOFTMAX)
            saturates = can_saturate and not change.cancels
            if converging[slot] and not saturates:  # at a minimum the samples' gradients cancel
                return EXCUSED
            if leaves_only_noise(trace, change):
                text = f"what comes back through {label_of(change.op)} cancels, which leaves only rounding noise"
                return Verdict(Confidence.UNPROVEN, Cause("noise", text, _FIND_WHAT_CANCELS, change.op.where))
            reason = explain_small_gradient(trace, change, params.names)
            return Verdict(Confidence.UNPROVEN, Cause("shrinks", *reason, change.op.where, may_follow=saturates))

        return judge


def _moves_well(params: Params, tiny: Mask) -> Mask:
    """Whether its own gradient moves each weight at a useful pace, by the latest audit."""
    others = params.update_rms[params.learning & ~tiny]
    others = others[others > 0]
    like_the_others = params.update_rms >= _SHARE_OF_OTHERS * np.median(others) if len(others) else False
    moves: Mask = (params.update_per_lr >= _SHARE_OF_THE_RATE) | like_the_others
    return moves & ~settings.decay_outweighs_gradient(params)


def _with_figures(record: StepRecord, suspicion: Suspicion) -> Suspicion:
    params, slots, cause = record.params, suspicion.slots, suspicion.cause
    size, reference = 10 ** params.log10_rms[slots].max(), 10 ** reference_level(params.log10_rms[params.learning])
    elsewhere = f", against {reference:.0e} elsewhere" if reference > 10 * size else ""
    cause = replace(cause, text=f"the gradient's RMS is {size:.0e}{elsewhere}: {cause.text}")
    if cause.kind == "noise":
        return replace(suspicion, symptom=_NOISE, cause=cause)
    reason = settings.explain_weight_decay(params, np.flatnonzero(params.learning))
    if not reason and reference < np.nan_to_num(params.eps[slots]).min():  # it is so in the whole model
        reason = settings.explain_epsilon(reference, params.eps[slots].min(), "the weights hardly move")
    if not reason and (cause.may_follow or settings.updates_are_large(params, np.flatnonzero(params.learning))):
        from_the_start = bool(too_small(params, at_best=True)[slots].all())
        reason = settings.explain_saturation(record, slots, from_the_start=from_the_start)
    if not reason and settings.decay_outweighs_gradient(params)[slots].all():
        decay = f"a weight decay of {format_number(params.weight_decay[slots].max())} outweighs it"
        reason = Reason(decay, f"{cause.help}, or exempt {{subject}} from weight decay")
    return replace(suspicion, cause=with_reason(cause, reason))
