from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from typing import ClassVar

import numpy as np

from ..analysis.noise import rounding_noise
from ..analysis.operations import label_of
from ..analysis.paths import added_to_layer, biggest_change, small_factors
from ..core.arrays import Mask
from ..core.facts import Fact, Job
from ..core.record import StepRecord
from ..core.statistics import reference_level
from ..core.suspicion import EXCUSED, Cause, Confidence, Need, Suspicion, Verdict
from ..core.trace import Trace
from ..findings import Severity
from .base import Check, grouped, look_again, with_hint
from .excuses import biases_of, too_small
from .streaks import Judge, Streaks

_HOPELESS = -12
"""Below this level, a gradient that rises is still far from any use."""
_LONG_ABSENT = 5
"""A gradient that has been zero for this many steps is for `zero_grad` to judge."""
_ADVICE = "keep activations out of their flat ranges, shorten the path to the loss, or add normalisation or skips"
_LEARNING, _CONVERGED = 2, 10
"""The factors by which the loss has fallen in a run that learns, and in one whose gradients may rightly fade."""
_ORDERS_BELOW = 4
"""In a run that learns, only gradients this far below the larger ones count."""


class VanishingGrad(Check):
    """A gradient is too small to learn from, or is mere rounding noise.

    Its RMS is five orders of magnitude below the model's larger gradients and under 1e-4, four orders below and under
    1e-6, or its norm is under 1e-6. Adam turns such noise into updates of ordinary size, so moving weights prove
    nothing. The finding names the operation that shrinks the gradient most.

    ```python
    class Faulty(Net):
        def forward(self, x):
            return self.head(torch.sigmoid(self.encoder(x) - 30))
    ```

    ```python
    class Mended(Net):
        def forward(self, x):
            return self.head(torch.sigmoid(self.encoder(x)))
    ```

    It is a note until `patience` runs out or the fit ends. Not reported: a gradient that is rising, a branch behind a
    small gate that is learning, a bias that the next operation cancels, and gradients that fade as the fit converges.
    """

    name = "vanishing_grad"
    severity = Severity.WARNING
    job = Job.HEALTH
    uses = frozenset({Fact.TRACE, Fact.WEIGHT_CHANGES})
    support: ClassVar = {"GradScaler": "as `zero_grad`"}

    def inspect(self, record: StepRecord) -> Iterator[Suspicion]:
        yield from self._noise(record)
        params, tiny_since = record.params, self.memory.column("tiny_since", -1)
        tiny = too_small(params)
        if not tiny.any():
            tiny_since[:] = -1
            return
        faded = tiny & ~too_small(params, at_best=True)
        chosen = tiny & (params.absent < _LONG_ABSENT) & ~(faded & record.loss.fell_by(_CONVERGED))
        if record.loss.fell_by(_LEARNING):  # a model whose gradients are all small does learn
            chosen &= params.log10_rms < reference_level(params.log10_rms[params.learning]) - _ORDERS_BELOW
        converging = faded & (record.loss.latest < record.loss.first)
        chosen &= ~biases_of(params, chosen, params.learning & params.had_nonzero & ~chosen)
        # A gradient that has risen tenfold starts its streak again.
        start = self.memory.column("vanishing_from", np.nan)
        starts = chosen & ((tiny_since < 0) | (params.log10_rms > np.maximum(start + 1, _HOPELESS)))
        tiny_since[starts], start[starts] = params.steps[starts] - 1, params.log10_rms[starts]
        tiny_since[~chosen] = -1
        chosen &= ~(self.memory.settled | params.must_not_change | params.updated_externally)
        lasted = params.steps - tiny_since

        text = "the gradient shrinks on its way back from the loss, with no one operation to blame"
        blind = Verdict(Confidence.UNPROVEN, Cause("gradual", text, with_hint(_ADVICE, record)))
        streaks = Streaks("{subject} {has|have} a vanishing gradient", chosen, tiny_since, lasted, due=chosen)
        for suspicion in streaks.suspicions(
            record,
            self.memory,
            judge_with=lambda trace: self._judge(record, trace, tiny, converging),
            blind=lambda slot: EXCUSED if converging[slot] else blind,
        ):
            rms, step = 10 ** params.log10_rms[suspicion.slots].max(), record.step + 1 - lasted[suspicion.slots].max()
            yield replace(suspicion, symptom=f"{suspicion.symptom}, of RMS {rms:.0e} or less since step {max(0, step)}")

    def recovered(self, record: StepRecord, kind: str) -> Mask:
        return record.params.nothing() if kind == "rounding" else self.memory.column("tiny_since", -1) < 0

    def _noise(self, record: StepRecord) -> Iterator[Suspicion]:
        if (trace := record.trace) is None or not trace.passes:
            return
        found = {one: rounding_noise(trace, one) for one in trace.passes}
        ops = {slot: op for slot in trace.pass_of if (own := trace.own_pass(slot)) and (op := found[own].get(slot))}
        noisy = record.params.mask(list(ops)) & record.params.learning
        counts = self.memory.tally("noise", noisy, record.params.mask(list(trace.pass_of)))
        yield from look_again(counts == 1, Need.TRACE)
        for (label, where), slots in grouped(
            noisy & (counts >= 2), lambda slot: (label_of(ops[slot]), ops[slot].where)
        ):
            text = f"the result of {label} does not depend on its input, as when a single value is normalised"
            cause = Cause("rounding", text, f"remove {label}, or check the dimension that it works on", where)
            yield Suspicion(slots, Confidence.PROVEN, "the gradient of {subject} is mere rounding noise", cause)

    def _judge(self, record: StepRecord, trace: Trace, tiny: Mask, converging: Mask) -> Judge:
        params = record.params
        healthy = params.learning & params.had_nonzero & ~tiny

        def judge(slot: int) -> Verdict | None:
            backward = trace.own_pass(slot)
            if backward is None or slot not in backward.leaves:
                return None
            if params.ndim[slot] <= 1 and healthy[list(added_to_layer(trace, backward, slot))].any():
                return EXCUSED
            if (change := biggest_change(trace, backward, slot, -1)) is None:
                return None
            if change.product and healthy[list(small_factors(trace, change.op) - {slot})].any():
                return EXCUSED
            saturates = not change.product and [trace.ops[index].shape for index in change.op.inputs] == [
                change.op.shape
            ]
            if converging[slot] and (change.cancels or not saturates):  # at a minimum the samples' gradients cancel
                return EXCUSED
            label, calls = label_of(change.op), f" over {change.calls} calls" if change.calls > 1 else ""
            if change.cancels:
                text = f"the paths through {label} cancel, which leaves only rounding noise"
                advice = "the loss does not depend on {subject}: look for a normalisation or difference that undoes it"
                return Verdict(Confidence.UNPROVEN, Cause("noise", text, advice, change.op.where))
            text = f"{label} shrinks the gradient by orders of magnitude{calls}"
            return Verdict(Confidence.UNPROVEN, Cause("shrinks", text, _ADVICE, change.op.where))

        return judge
