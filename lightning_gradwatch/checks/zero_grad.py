from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from functools import cache
from typing import ClassVar

from ..analysis.paths import added_to_layer
from ..analysis.terms import Terms
from ..analysis.zeros import Block, Zeros
from ..core.arrays import Mask
from ..core.facts import Fact, Job
from ..core.record import StepRecord
from ..core.suspicion import A_FEW_STEPS, EXCUSED, Cause, Confidence, Suspicion, Verdict
from ..core.trace import Trace
from ..findings import Severity
from . import causes
from .base import Check, with_hint
from .excuses import biases_of
from .no_grad import NoGrad
from .streaks import Judge, Streaks, proof_after

_SYMPTOM = "{subject} {gets|get} a gradient that is exactly zero"
_CONVERGED = 1e4
"""Once the loss has fallen by this factor, gradients that end have done their work."""


class ZeroGrad(Check):
    """A trainable parameter's gradient stays exactly zero.

    `backward` reaches the parameter, but an operation on the way passes back only zeros: one with no slope, such as
    `sign` or `round`, a mask or clamp that covers everything, two paths that cancel, or two factors that are both
    zero. The finding names that operation and the step since which the gradient has been zero.

    ```python
    class Faulty(Net):
        def forward(self, x):
            return self.head(self.encoder(x).round())
    ```

    ```python
    class Mended(Net):
        def forward(self, x):
            features = self.encoder(x)
            return self.head(features + (features.round() - features).detach())
    ```

    A gradient that is only partly zero is normal and is never reported. Nor is a bias that the next operation
    cancels, a branch behind a zero-initialised gate that is learning, or a loss that has reached zero. A factor of
    zero and a mask may open later, so they are a note until `patience` runs out or the fit ends.
    """

    name = "zero_grad"
    severity = Severity.ERROR
    job = Job.HEALTH
    uses = frozenset({Fact.TRACE, Fact.GRAD_EVENTS, Fact.WEIGHT_CHANGES})
    support: ClassVar = dict.fromkeys(("Compiled", "FSDP", "DTensor", "ZeRO 1-3"), "yes, late")

    def inspect(self, record: StepRecord) -> Iterator[Suspicion]:
        params = record.params
        if not params.absent.any():
            return
        excused = params.dropped | params.updated_externally | params.must_not_change | self.memory.settled
        chosen = params.learning & (params.absent > 0) & ~params.is_none & ~excused
        for other in self.enabled:  # `zero_grad(set_to_none=False)` makes a missing gradient look like a zero one
            if isinstance(other, NoGrad):
                chosen &= ~other.memory.settled
        if record.loss.fell_by(_CONVERGED):
            chosen &= ~params.had_nonzero
        if not chosen.any():
            return
        due = params.absent >= params.unusual_gap
        cancelled = biases_of(params, chosen, params.learning & params.had_nonzero & (params.absent < params.steps / 2))
        advice = with_hint("look for an operation without a slope, a mask or a factor of zero", record)
        unknown = Cause("unexplained", "only zeros arrive from the loss", advice)

        def blind(slot: int) -> Verdict:
            # Without a trace, a gradient that has stopped may be that of a module which is merely not called.
            confidence = Confidence.HARMLESS if params.had_nonzero[slot] else Confidence.UNPROVEN
            return EXCUSED if cancelled[slot] else Verdict(confidence, unknown)

        streaks = Streaks(_SYMPTOM, chosen, params.absent_since, params.absent, due)
        for suspicion in streaks.suspicions(record, self.memory, lambda t: self._judge(record, t, cancelled), blind):
            yield replace(
                suspicion, symptom=f"{suspicion.symptom} since step {params.absent_since[suspicion.slots].min()}"
            )

    def recovered(self, record: StepRecord, kind: str) -> Mask:
        recovered: Mask = record.params.absent == 0
        return recovered

    def _judge(self, record: StepRecord, trace: Trace, cancelled: Mask) -> Judge:
        params = record.params
        zeros, terms = cache(lambda backward: Zeros(trace, backward)), cache(lambda backward: Terms(trace, backward))
        satisfied = cache(lambda backward, stop: terms(backward).satisfied(stop))
        never_any_gradient = not params.had_nonzero.any()

        def judge(slot: int) -> Verdict | None:
            backward = trace.own_pass(slot)
            if backward is None or slot not in backward.leaves:
                return EXCUSED if params.had_nonzero[slot] and trace.complete else None  # `no_grad` explains those
            if (stop := zeros(backward).explain(slot)) is None:
                return None
            cause, had = causes.of_stop(stop), bool(params.had_nonzero[slot])
            if stop.block is Block.ZERO_FACTOR and params.names[slot].endswith("_orig"):
                return EXCUSED  # `torch.nn.utils.prune` has removed all of it
            if stop.block is Block.GATE:
                return Verdict(Confidence.HARMLESS, cause)
            if stop.block in (Block.CANCELS, Block.FLAT_HERE):
                partners = added_to_layer(trace, backward, slot) if params.ndim[slot] <= 1 else ()
                if cancelled[slot] or any(params.had_nonzero[p] and not params.absent[p] for p in partners):
                    return EXCUSED
            if stop.block is not Block.ALWAYS_FLAT and satisfied(backward, stop):
                return EXCUSED
            if stop.block is Block.STUCK and had:  # it has learned its way to a bound
                return Verdict(Confidence.HARMLESS, cause)
            if stop.block >= Block.CANCELS:
                return Verdict(Confidence.PROVEN, cause, proof_after(params, slot))
            if never_any_gradient and stop.block is Block.FLAT_HERE:  # nothing can move, so nothing will open it
                return Verdict(Confidence.PROVEN, cause, A_FEW_STEPS)
            return Verdict(Confidence.UNPROVEN, cause)

        return judge
