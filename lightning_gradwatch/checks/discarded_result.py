from __future__ import annotations

from collections.abc import Iterator

from ..analysis.discards import discarded_results
from ..analysis.operations import Kind, is_kind, label_of
from ..core.arrays import NO_SLOTS
from ..core.facts import Fact, Job
from ..core.memory import Memory
from ..core.record import StepRecord
from ..core.suspicion import (
    Cause,
    Confidence,
    Confirm,
    Need,
    Suspicion,
)
from ..core.trace import Op
from ..core.where import Where
from ..findings import Severity
from .base import Check, has_backward_trace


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

    def __init__(self, memory: Memory) -> None:
        super().__init__(memory)
        self._runs_within_epochs: dict[Where, bool] = {}

    def inspect(self, record: StepRecord) -> Iterator[Suspicion]:
        # If a layer goes without a gradient for it, `no_grad` names the same line.
        starved = record.params.is_none & record.params.learning
        discards = discarded_results(record.trace) if record.trace else ()
        found = {where: op for where, op, slots in discards if not starved[slots].any()}
        for where, op in found.items():
            self._runs_within_epochs[where] = self._runs_within_epochs.get(where, False) or not record.starts_epoch
            symptom = "a statement computes a tensor and throws it away"
            yield Suspicion(NO_SLOTS, Confidence.PROVEN, symptom, _cause(where, op), confirm=Confirm(2, on=Need.TRACE))

    def rules_out(self, record: StepRecord, kind: str) -> bool:
        """Only a trace across an epoch boundary shows a statement that runs between epochs."""
        return has_backward_trace(record) and (record.starts_epoch or all(self._runs_within_epochs.values()))


def _cause(where: Where, op: Op) -> Cause:
    advice = "assign the result"
    if is_kind(op.name, Kind.ADDITION | Kind.SUBTRACTION | Kind.MULTIPLICATION | Kind.DIVISION):
        advice += ", as with `+=`"
    text = f"{label_of(op)} returns a new tensor and leaves its input as it was, and that result is never used"
    return Cause("discarded", text, f"{advice}, or remove the statement", where)
