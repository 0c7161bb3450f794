from __future__ import annotations

import math
from collections.abc import Iterator
from typing import Literal

from ..analysis.batch_axis import Samples, after_reshape, follow_samples
from ..analysis.operations import Kind, is_kind, label_of
from ..analysis.predictions import comparisons, has_weights, loss_operations, maker
from ..ledger.check import TraceCheck, proven
from ..record.step import StepRecord
from ..record.suspicion import ON_TWO_TRACES, Cause, Suspicion
from ..record.trace import Op, Trace

_MAY_MIX = Kind.RESHAPE | Kind.SOFTMAX | Kind.RECURRENT | Kind.ATTENTION | Kind.COMPARES
_Slip = Literal["normalised", "sequence", "reshaped", "out_of_order"]


class BatchMixing(TraceCheck):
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
    class Fixed(Net):
        def forward(self, x):
            features = self.encoder(x)
            return self.head(features.tanh() * features.softmax(dim=1))
    ```

    Not reported: batch statistics, mixup, contrastive and ranking losses, and anything else that mixes samples through
    a mean, an index or a product. The axis comes from the `DataLoader`, or else from a target with one row for each
    sample. Where neither tells it, as for graphs and some time-first batches, the check is silent.
    """

    name = "batch_mixing"

    def inspect(self, record: StepRecord) -> Iterator[Suspicion]:
        if record.trace and (cause := _first_mixing(record.trace)):
            yield proven("a sample's output depends on the other samples in its batch", cause, confirm=ON_TWO_TRACES)


def _first_mixing(trace: Trace) -> Cause | None:
    """Means, statistics and products over the batch are left alone: they are how code mixes samples on purpose."""
    if not any(is_kind(name, _MAY_MIX) for name in {op.name for op in trace.ops}):
        return None
    is_certain = bool(trace.batch) and all(trace.batch.values())
    of_the_loss = {index for backward in trace.passes for index in loss_operations(trace, backward)}
    predictions = [maker(trace, c.prediction.op) for backward in trace.passes for c in comparisons(trace, backward)]
    samples_in = follow_samples(trace)
    to_the_loss = {loss for backward in trace.passes for loss in backward.losses}
    to_a_layer: set[int] = set()
    for index in range(len(trace.ops) - 1, -1, -1):
        if index in to_the_loss:
            op = trace.ops[index]
            to_the_loss.update(op.inputs)
            if index in to_a_layer or has_weights(trace, op):
                to_a_layer.update(op.inputs)
    for index in sorted(to_the_loss):
        op = trace.ops[index]
        if not is_kind(op.name, _MAY_MIX) or not (operands := op.operands):
            continue
        if not (samples := samples_in(operands[0])) or samples.size <= 1:
            continue
        shape = operands[0].shape
        slip = _slip(op, shape, samples, samples_in(operands[1]) if len(operands) > 1 else None)
        # Within the loss, a softmax over the batch ranks or weights the samples.
        if slip == "normalised" and index not in to_a_layer:
            is_a_prediction = any(op is last for last in predictions)
            if not op.requires_grad or index in of_the_loss or is_a_prediction:
                continue
        # Rows that only seem to be samples may be the positions of one sequence, or the nodes of one graph.
        if slip == "sequence" and not is_certain and (op.name.startswith("scaled") or 1 in shape[:2] or len(shape) < 3):
            continue
        if slip:
            return Cause(slip, *_reason(slip, op, shape, samples), op.where)
    return None


def _slip(op: Op, shape: tuple[int, ...], samples: Samples, target: Samples | None) -> _Slip | None:
    if is_kind(op.name, Kind.RESHAPE):
        return "reshaped" if _scrambles(shape, op.shape, samples) else None
    if is_kind(op.name, Kind.COMPARES):
        flattened = target is not None and samples.axis == target.axis == 0 and samples.size == target.size
        return "out_of_order" if flattened and target and samples.step != target.step else None
    if not samples.fills_axis_of(shape):
        return None
    if is_kind(op.name, Kind.SOFTMAX):
        dim = op.argument(1, "dim")
        if dim is None:  # torch's old default
            dim = 0 if len(shape) in (0, 1, 3) else 1
        return "normalised" if isinstance(dim, int) and dim % len(shape) == samples.axis else None
    if is_kind(op.name, Kind.RECURRENT):
        time_axis = (1 if op.args[-1] is True else 0) if len(shape) == 3 and isinstance(op.args[-1], bool) else None
    else:
        time_axis = len(shape) - 2 if op.name.startswith("scaled") else 0
    return "sequence" if samples.axis == time_axis else None


def _scrambles(before: tuple[int, ...], after: tuple[int, ...], samples: Samples) -> bool:
    """Whether the result has an axis as long as the batch, although each of its entries holds several samples."""
    if math.prod(before) != math.prod(after) or not math.prod(after) or after_reshape(samples, before, after):
        return False
    stride = samples.step * math.prod(before[samples.axis + 1 :])
    edges = {math.prod(after[axis:]) for axis in range(len(after) + 1)}
    is_split_into_groups = stride in edges and stride * samples.size in edges
    return not is_split_into_groups and samples.size in after[:2]


def _reason(slip: _Slip, op: Op, shape: tuple[int, ...], samples: Samples) -> tuple[str, str]:
    """Return the text of the cause, and its remedy."""
    label, meant = label_of(op), "if this is meant, accept it"
    holds = f"a tensor of shape {list(shape)} whose axis {samples.axis} holds the {samples.size} samples"
    if slip == "normalised":
        text = f"{label} gets {holds}, and runs along that axis"
        return text, f"pass the `dim` of the positions or classes; {meant}"
    if slip == "sequence":
        layer = "the attention" if is_kind(op.name, Kind.ATTENTION) else label
        text = f"{layer} gets {holds}, and takes that axis for time"
        if op.name.startswith("scaled"):
            return text, f"move time to the last axis but one; {meant}"
        return text, f"check the layer's `batch_first`, or transpose its input; {meant}"
    if slip == "reshaped":
        text = f"{label} turns {holds} into {list(op.shape)}, which puts parts of several samples into each row"
        return text, f"move the axes with `permute` or `transpose` before {label}, which keeps values in their order"
    text = f"{label} gets predictions and targets that were flattened in different orders, so the rows do not match"
    return text, "transpose one of them, so that both have the batch axis in the same place before they are flattened"
