from __future__ import annotations

from collections.abc import Iterator, Sequence

from ..analysis import causes
from ..analysis.cuts import blame
from ..analysis.operations import Kind, is_kind, label_of
from ..analysis.terms import IdleTerm, Terms
from ..analysis.zeros import ZeroReason
from ..ledger.check import TraceCheck
from ..record.arrays import NO_SLOTS
from ..record.step import StepRecord
from ..record.suspicion import ON_A_TRACE, ON_TWO_TRACES, SHORT_FIT, Cause, Confidence, Confirm, Need, Suspicion

_SYMPTOM = "a term of the loss contributes no gradient"
_CONFIRM = {
    Confidence.PROVEN: ON_TWO_TRACES,
    # Zeros that depend on the values may end once the model has learned a little.
    Confidence.UNPROVEN: ON_A_TRACE,
    Confidence.HARMLESS: Confirm(steps=SHORT_FIT - 1, on=Need.TRACE),
}


class DetachedLoss(TraceCheck):
    """A term of the loss derives from trainable parameters, but contributes no gradient.

    The term shows up in the logged loss, yet training is the same whatever weight it has. Either its graph is cut,
    or it has a graph and passes back only zeros.

    ```python
    class Faulty(Net):
        def training_step(self, batch):
            x, y = batch
            penalty = self.head.weight.abs().sum().item()
            return F.mse_loss(self(x), y) + 0.01 * penalty
    ```

    ```python
    class Fixed(Net):
        def training_step(self, batch):
            x, y = batch
            penalty = self.head.weight.abs().sum()
            return F.mse_loss(self(x), y) + 0.01 * penalty
    ```

    Not reported: constants, terms of the data alone, terms with a weight of zero or a value of zero, baselines and
    straight-through estimators. Zeros that depend on the values are a note until `patience` runs out or the fit ends.
    This fault has no outward sign, so it is seen only on traced steps: the first two,
    the first steps of the second and third epochs, a few later ones, and whenever the loss gains a term.
    """

    name = "detached_loss"

    def inspect(self, record: StepRecord) -> Iterator[Suspicion]:
        if (trace := record.trace) is None:
            return
        idle = (term for backward in trace.passes for term in Terms(trace, backward).idle())
        found = (_judge(term, record.params.names) for term in idle)
        for cause, confidence in dict.fromkeys(filter(None, found)):
            yield Suspicion(NO_SLOTS, confidence, _SYMPTOM, cause, confirm=_CONFIRM[confidence])


def _judge(term: IdleTerm, names: Sequence[str]) -> tuple[Cause, Confidence] | None:
    if term.cut:
        how, remedy = causes.cut(term.cut)
        if term.export:
            how = f"{how}, and {label_of(term.export)} turns it into a plain value"
            remedy = f"add the tensor itself to the loss, and call {label_of(term.export)} only on what you log"
        where = blame(term.cut) if blame(term.cut).location else term.joined.where
        advice = f"{remedy}, or leave the term out of the loss if it is only there to be logged"
        return Cause("cut", f"the term derives from trainable parameters, but {how}", advice, where), Confidence.PROVEN
    stop = term.stop
    if stop is None or stop.block <= ZeroReason.NOTHING_TO_ACT_ON:
        return None
    cause = causes.explain_zeros(stop, names)
    text, advice = (part.replace("{subject}", "the term's layers") for part in (cause.text, cause.help))
    cause = Cause("zeros", text, advice, cause.where if cause.where.location else term.joined.where)
    if stop.block >= ZeroReason.DEADLOCK:
        return cause, Confidence.PROVEN
    floor = stop.op is not None and is_kind(stop.op.name, Kind.BOUND)  # such as free bits, or a margin that is met
    return cause, Confidence.HARMLESS if floor else Confidence.UNPROVEN
