"""Samples what goes into the model during a step, and the predictions and targets that its loss compares."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor, nn

from ..analysis.operations import Kind, is_kind
from ..compat import private
from ..measure.blocks import at_least_float32, sampling_stride
from ..measure.readable import holds_values
from ..measure.transfer import Array, Reading
from ..record.trace import Op, Pair, Rows, Source, Trace, Where

_MAX_ROWS, _MAX_COLUMNS = 64, 64
_MAX_NARROW_ROWS = 256
"""The rows of a tensor that has one value or one label in each, and those of a batch."""
_MAX_FOR_A_LINE, _MAX_PAIRS = 4, 256
"""Most candidates are masks and gates in a loop or a stack of layers. Which are part of the loss shows only later."""
_MAX_BATCH_TENSORS = 8
_FEWEST_SCORES, _MOST_SCORES = 1 << 16, 1 << 21
"""The float32 copy of the logits is a small part of them, within these bounds."""
_OTHER_LABELS = 8


class Samples:
    """The samples stay on the device until the result of `reading` is taken."""

    def __init__(self, trace: Trace) -> None:
        self._trace = trace
        self._by_line: Counter[tuple[str, Where]] = Counter()
        self._samples: list[tuple[object, str, Tensor]] = []
        self._awaited: defaultdict[int, list[tuple[Pair, torch.Size]]] = defaultdict(list)

    @property
    def wants_input(self) -> bool:
        """In a loop that does not show its batches, what runs without gradients may be validation."""
        return self._trace.first_layer is None and bool(self._trace.batch or torch.is_grad_enabled())

    def of_batch(self, tensors: Sequence[Tensor]) -> None:
        if not self._trace.batch_rows:
            self._trace.batch_rows = [self._rows(t) for t in tensors[:_MAX_BATCH_TENSORS] if _is_readable(t)]

    def of_layer(self, op: Op, tensors: Sequence[Tensor]) -> None:
        """Sample the input if the call applies weights to one."""
        inputs = [tensor for tensor in tensors if not isinstance(tensor, nn.Parameter)]
        if 0 < len(inputs) < len(tensors) and inputs[0].ndim and _is_readable(inputs[0]):
            self._trace.model_input = self._rows(inputs[0])
            self._trace.first_layer = op

    def of_comparison(self, index: int, tensors: Sequence[Tensor], result: Tensor) -> None:
        """Sample the operands if the call is a loss, a subtraction or a multiplication."""
        ops = self._trace.ops
        op = ops[index]
        if not self._has_room_for(op) or len(tensors) < 2 or len(operands := op.operands) < 2:
            return
        target_comes_first = tensors[1].requires_grad and not tensors[0].requires_grad
        first, second = (1, 0) if target_comes_first else (0, 1)
        predicted, target = tensors[first], tensors[second]
        pair = Pair(operands[first].op, operands[second].op)
        has_classes = is_kind(op.name, Kind.OVER_CLASSES)
        if not _shapes_fit(predicted, target, has_classes):
            return
        if pair.prediction == pair.target or not all(map(_is_readable, (predicted, target))):
            return
        if is_kind(op.name, Kind.MULTIPLICATION) and ops[pair.target].sources != Source.OUTSIDE:
            return
        self._by_line[op.name, op.where] += 1
        self._trace.pairs[index] = pair
        predicted, target = predicted.detach(), target.detach()
        if is_kind(op.name, Kind.STANDARD_LOSS):
            self._sample_extremes(pair, result, target)
        if has_classes:
            self._sample_classes(pair, predicted, target, _argument(op, tensors, "weight"))
        else:
            self._sample_weights(pair, op, tensors, target)
            self._keep(pair, predicted=_even_sample(predicted), wanted=_even_sample(target))
            self._awaited[pair.prediction].append((pair, predicted.shape))

    def of_a_loss_with_a_head(self, index: int, tensors: Sequence[Tensor], result: Tensor) -> None:
        """The call never holds its logits, so those of a few rows are computed here."""
        op = self._trace.ops[index]
        if not self._has_room_for(op) or len(op.args) < 3 or not all(map(_is_readable, tensors)):
            return
        features, head, target = (tensor.detach() for tensor in tensors[:3])
        if (features.ndim, head.ndim) != (2, 2) or len(target) < 2:
            return
        self._by_line[op.name, op.where] += 1
        pair = self._trace.pairs[index] = Pair(op.operands[0].op, op.operands[2].op)
        self._sample_extremes(pair, result, target)
        rows = slice(None, None, sampling_stride(len(target), max(16, min(_FEWEST_SCORES // len(head), _MAX_ROWS))))
        scores = features[rows].to(head.dtype) @ head.T
        if (bias := _argument(op, tensors, "linear_bias")) is not None:
            scores += bias
        self._sample_classes(pair, scores, target[rows], _argument(op, tensors, "weight"))

    def gradient_arrives(self, op: int, gradients: Sequence[Tensor | None]) -> None:
        for pair, shape in self._awaited.pop(op, ()):
            found = gradients[0] if len(gradients) == 1 else None
            if found is not None and found.shape == shape and _is_readable(found):
                self._keep(pair, gradient=_even_sample(found.detach()))

    def reading(self) -> Reading[None]:
        """Start the transfer to the host, whose result fills in the samples."""
        samples = self._samples
        self._samples = []

        def fill(values: Array) -> None:
            values, start = values.astype(np.float64), 0
            for holder, name, sample in samples:
                end = start + sample.numel()
                setattr(holder, name, values[start:end].reshape(sample.shape[0], -1))
                start = end

        return Reading(fill, [sample.flatten() for *_, sample in samples])

    def _has_room_for(self, op: Op) -> bool:
        return self._by_line[op.name, op.where] < _MAX_FOR_A_LINE and len(self._trace.pairs) < _MAX_PAIRS

    def _sample_weights(self, pair: Pair, op: Op, tensors: Sequence[Tensor], target: Tensor) -> None:
        for field, argument in (("weights", "weight"), ("positive_weights", "pos_weight")):
            if (weights := _argument(op, tensors, argument)) is not None:
                self._keep(pair, **{field: _even_sample(weights.expand_as(target))})

    def _rows(self, tensor: Tensor) -> Rows:
        rows = Rows(len(tensor))
        self._keep(rows, values=tensor.detach()[_slices(tensor.shape, _MAX_NARROW_ROWS, 4 * _MAX_COLUMNS)])
        return rows

    def _sample_extremes(self, pair: Pair, loss: Tensor, target: Tensor) -> None:
        extremes = loss.detach().amax(), target.amin(), target.amax()
        self._keep(pair, extremes=torch.stack([at_least_float32(value) for value in extremes]))

    def _sample_classes(self, pair: Pair, scores: Tensor, target: Tensor, weights: Tensor | None) -> None:
        """The classes lie along the second axis."""
        classes = pair.classes = scores.shape[1]
        most_scores = max(_FEWEST_SCORES, min(scores.numel() // 32, _MOST_SCORES))
        most = max(16, min(most_scores // classes, _MAX_NARROW_ROWS * (1 if scores.ndim == 2 else 4)))
        most_rows = min(len(scores), most if scores.ndim == 2 else min(_MAX_ROWS, most // 4))
        rows, *positions = _slices(scores.shape[:1] + scores.shape[2:], most_rows, most // most_rows)
        index = (rows, slice(None), *positions)
        labels = target[index].argmax(1) if target.ndim == scores.ndim else target[(rows, *positions)].long()
        picked = at_least_float32(scores[index]).log_softmax(1)
        columns = picked[:, :: sampling_stride(classes, _MAX_COLUMNS)]
        picked = picked.movedim(1, -1).reshape(-1, classes)
        flat = labels.flatten()
        shifted = torch.cat([flat, flat[:-1]]).unfold(0, len(flat), max(1, len(flat) // _OTHER_LABELS)).T
        self._keep(pair, predicted=columns - columns.mean(1, keepdim=True), wanted=labels, guessed=picked.argmax(1))
        self._keep(pair, labels=shifted, log_probabilities=picked.gather(1, shifted.clamp(0, classes - 1)))
        if weights is not None:
            self._keep(pair, weights=weights[shifted.clamp(0, classes - 1)])

    def _keep(self, holder: object, **samples: Tensor) -> None:
        self._samples += [(holder, name, at_least_float32(values).clone()) for name, values in samples.items()]


def _shapes_fit(predicted: Tensor, target: Tensor, has_classes: bool) -> bool:
    """Say whether a target holds several values, one for each prediction or one label for each set of scores."""
    if has_classes and predicted.ndim < 2:  # these are the scores of one sample, such as a list that is ranked
        return False
    labels_fit = has_classes and target.shape == predicted.shape[:1] + predicted.shape[2:]
    return (labels_fit or target.shape == predicted.shape) and predicted.ndim > 0 and target.numel() >= 2


def _argument(op: Op, tensors: Sequence[Tensor], name: str) -> Tensor | None:
    """Return the tensor that a call was given under a keyword. torch's loss functions pass their weights on so."""
    given = (op.kwargs or {}).get(name)
    found = (tensor for tensor, operand in zip(tensors, op.operands, strict=False) if operand is given)
    return next((tensor.detach() for tensor in found if _is_readable(tensor)), None)


def _is_readable(tensor: Tensor) -> bool:
    # An extra operation would confuse a dispatch mode that matches up operations.
    return holds_values(tensor) and not tensor.is_complex() and not private.dispatch_mode_count()


def _slices(shape: Sequence[int], rows: int, columns: int) -> tuple[slice, ...]:
    """An even sample of a tensor of this shape."""
    longest = max(2, round(columns ** (1 / max(1, len(shape) - 1))))
    limits = [rows, *[longest] * (len(shape) - 1)]
    return tuple(slice(None, None, sampling_stride(size, limit)) for size, limit in zip(shape, limits, strict=True))


def _even_sample(tensor: Tensor) -> Tensor:
    return tensor[_slices(tensor.shape, _MAX_ROWS if tensor.ndim > 1 else _MAX_NARROW_ROWS, _MAX_COLUMNS)]
