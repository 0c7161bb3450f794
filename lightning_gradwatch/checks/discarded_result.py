from __future__ import annotations

from collections.abc import Iterator

from ..analysis.discards import discarded_results
from ..analysis.operations import Kind, is_kind, label_of
from ..core.arrays import NO_SLOTS
from ..core.facts import Fact, Job
from ..core.naming import fingerprint
from ..core.record import StepRecord
from ..core.suspicion import Cause, Confidence, Need, Suspicion
from ..core.trace import Op
from ..core.where import Where
from ..findings import Severity
from .base import Check


class DiscardedResult(Check):
    """A statement computes a tensor out of place and throws it away.

    `x.masked_fill(mask, 0)`, `self.activation(x)` or `loss + penalty` stands on a line of its own, as if it worked in
    place. The model then trains without the mask, the activation or the penalty, and nothing else shows it.

    ```python
    class Faulty(Net):
        def forward(self, x):
            features = self.encoder(x)
            features.tanh()
            return self.head(features)
    ```

    ```python
    class Mended(Net):
        def forward(self, x):
            features = self.encoder(x)
            features = features.tanh()
            return self.head(features)
    ```

    Not reported: a result that is assigned and then unused, and a call that does something else as well, such as a
    module that updates its statistics or whose hooks collect features. It is seen on traced steps, and must be seen
    twice.
    """

    name = "discarded_result"
    severity = Severity.WARNING
    job = Job.HEALTH
    needs = frozenset({Fact.TRACE})
    yields_to_other_checks = True
    never_meant = ()

    def inspect(self, record: StepRecord) -> Iterator[Suspicion]:
        # If a layer goes without a gradient for it, `no_grad` names the same line.
        starved = record.params.is_none & record.params.learning
        discards = discarded_results(record.trace) if record.trace else ()
        found = {where: op for where, op, slots in discards if not starved[slots].any()}
        for where, op in found.items():
            # One that runs between epochs does not come back on the next step.
            seen = self.memory.see("statement", fingerprint(str(where.location)), record.step)
            if seen.count == 1:
                yield Suspicion(NO_SLOTS, Confidence.PENDING, need=Need.TRACE)
            else:
                symptom = "a statement computes a tensor and throws it away"
                yield Suspicion(NO_SLOTS, Confidence.PROVEN, symptom, _cause(where, op), since=seen.first)


def _cause(where: Where, op: Op) -> Cause:
    advice = "assign the result"
    if is_kind(op.name, Kind.ADDITION | Kind.SUBTRACTION | Kind.MULTIPLICATION | Kind.DIVISION):
        advice += ", as with `+=`"
    text = f"{label_of(op)} returns a new tensor and leaves its input as it was, and that result is never used"
    return Cause("discarded", text, f"{advice}, or remove the statement", where)
