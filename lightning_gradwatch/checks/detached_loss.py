from __future__ import annotations

from collections.abc import Iterator

from ..analysis.cuts import blame
from ..analysis.terms import IdleTerm, Terms
from ..analysis.zeros import Block
from ..core.record import StepRecord
from ..core.suspicion import SHORT_FIT, Cause, Confidence, Need, Suspicion
from ..core.trace import is_bound
from . import causes
from .base import NO_SLOTS, Check

_SYMPTOM = "a term of the loss contributes no gradient"


class DetachedLoss(Check):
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
    class Mended(Net):
        def training_step(self, batch):
            x, y = batch
            penalty = self.head.weight.abs().sum()
            return F.mse_loss(self(x), y) + 0.01 * penalty
    ```

    Not reported: constants, terms of the data alone, terms with a weight of zero or a value of zero, baselines and
    straight-through estimators. This fault has no outward sign, so it is seen only on traced steps: the first two,
    the first steps of the second and third epochs, a few later ones, and whenever the loss gains a term.
    """

    name = "detached_loss"
    rests_on_traces = True

    def __init__(self, patience: int) -> None:
        super().__init__(patience)
        self._since: dict[tuple[Cause, Confidence], int] = {}

    def inspect(self, record: StepRecord) -> Iterator[Suspicion]:
        if (trace := record.trace) and trace.passes:
            found = filter(None, (_judge(term) for one in trace.passes for term in Terms(trace, one).idle()))
            self._since = {key: self._since.get(key, record.step) for key in found}
        elif not record.final:
            return
        for (cause, confidence), since in self._since.items():
            # Zeros that depend on the values may end once the model has learned a little.
            wait = since + (1 if confidence is Confidence.PROVEN else SHORT_FIT - 2) - record.step
            if wait <= 0 or (record.final and confidence is Confidence.PROVEN):
                ripe = Confidence.PROVEN if confidence is Confidence.UNPROVEN else confidence
                yield Suspicion(NO_SLOTS, ripe, _SYMPTOM, cause)
            else:
                yield Suspicion(NO_SLOTS, Confidence.PENDING, cause=cause, need=Need.TRACE, wait=wait)


def _judge(term: IdleTerm) -> tuple[Cause, Confidence] | None:
    if term.cut:
        how, remedy = causes.cut(term.cut)
        where = blame(term.cut) if blame(term.cut).location else term.joined.where
        advice = f"{remedy}, or leave the term out of the loss if it is only there to be logged"
        return Cause("cut", f"the term derives from trainable parameters, but {how}", advice, where), Confidence.PROVEN
    stop = term.stop
    if stop is None or stop.block is Block.GATE:
        return None
    cause = causes.of_stop(stop)
    cause = Cause("zeros", cause.text, cause.help, cause.where if cause.where.location else term.joined.where)
    if stop.block >= Block.DEADLOCK:
        return cause, Confidence.PROVEN
    floor = stop.op is not None and is_bound(stop.op.name)  # such as free bits, or a margin that is met
    return cause, Confidence.HARMLESS if floor else Confidence.UNPROVEN
