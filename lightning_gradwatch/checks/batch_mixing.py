from __future__ import annotations

from collections.abc import Iterator

from ..analysis.mixing import Mixing, Slip, first_mixing
from ..analysis.operations import Kind, is_kind, label_of
from ..core.arrays import NO_SLOTS
from ..core.facts import Fact, Job
from ..core.record import StepRecord
from ..core.suspicion import (
    ON_TWO_TRACES,
    Cause,
    Confidence,
    Suspicion,
)
from ..findings import Severity
from .base import Check, has_backward_trace
from .operands import Reason


class BatchMixing(Check):
    """A slip makes one sample's output depend on the others in its batch.

    The axis that counts the samples is followed from the batch through the step. It is a slip if a softmax inside the
    model runs along it, if an attention or recurrent layer takes it for time, if a `view` or `reshape` scatters it, or
    if the loss gets predictions and targets in different orders.

    ```python
    class Faulty(Net):
        def forward(self, x):
            features = self.encoder(x)
            return self.head(features.tanh() * features.softmax(dim=0))
    ```

    ```python
    class Mended(Net):
        def forward(self, x):
            features = self.encoder(x)
            return self.head(features.tanh() * features.softmax(dim=1))
    ```

    Not reported: batch statistics, mixup, contrastive and ranking losses, and anything else that mixes samples through
    a mean, an index or a product. The axis comes from the `DataLoader`, or else from a target with one row for each
    sample. Where neither tells it, as for graphs and some time-first batches, the check is silent.
    """

    name = "batch_mixing"
    severity = Severity.WARNING
    job = Job.HEALTH
    needs = frozenset({Fact.TRACE})

    def inspect(self, record: StepRecord) -> Iterator[Suspicion]:
        if record.trace and (mixing := first_mixing(record.trace)):
            text, advice = _reason(mixing)
            cause = Cause(mixing.slip.value, text, advice, mixing.op.where)
            symptom = "a sample's output depends on the other samples in its batch"
            yield Suspicion(NO_SLOTS, Confidence.PROVEN, symptom, cause, confirm=ON_TWO_TRACES)

    def rules_out(self, record: StepRecord, kind: str) -> bool:
        return has_backward_trace(record)


def _reason(mixing: Mixing) -> Reason:
    op, label, axis = mixing.op, label_of(mixing.op), mixing.samples.axis
    holds = f"a tensor of shape {list(mixing.shape)} whose axis {axis} holds the {mixing.samples.size} samples"
    meant = "if this is meant, accept it"
    if mixing.slip is Slip.NORMALISED:
        return Reason(
            f"{label} gets {holds}, and runs along that axis", f"pass the `dim` of the positions or classes; {meant}"
        )
    if mixing.slip is Slip.SEQUENCE:
        layer = "the attention" if is_kind(op.name, Kind.ATTENTION) else label
        remedy = (
            "move time to the last axis but one"
            if op.name.startswith("scaled")
            else "check the layer's `batch_first`, or transpose its input"
        )
        return Reason(f"{layer} gets {holds}, and takes that axis for time", f"{remedy}; {meant}")
    if mixing.slip is Slip.RESHAPED:
        text = f"{label} turns {holds} into {list(op.shape)}, which puts parts of several samples into each row"
        return Reason(
            text, f"move the axes with `permute` or `transpose` before {label}, which keeps values in their order"
        )
    text = f"{label} gets predictions and targets that were flattened in different orders, so the rows do not match"
    return Reason(
        text, "transpose one of them, so that both have the batch axis in the same place before they are flattened"
    )
