"""Samples the two tensors of each operation that may compare a prediction with its target."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from ..analysis.operations import Kind, is_kind
from ..compat.tensors import dispatch_mode_count, has_storage
from ..core.trace import Pair, Source, Trace
from ..core.where import Where
from ..measure.blocks import at_least_float32, sampling_stride
from ..measure.readable import has_memory, is_ordinary
from ..measure.transfer import to_host

_MOST_ROWS, _MOST_COLUMNS = 64, 64
_MOST_FOR_A_LINE, _MOST_PAIRS = 4, 256
"""Most candidates are masks and gates in a loop or a stack of layers. Which are part of the loss shows only later."""


class Pairs:
    """The samples stay on the device until `fetch`."""

    def __init__(self, trace: Trace) -> None:
        self._trace = trace
        self._by_line: Counter[tuple[str, Where]] = Counter()
        self._samples: list[tuple[Pair, str, Tensor]] = []
        self._awaited: defaultdict[int, list[tuple[Pair, torch.Size]]] = defaultdict(list)

    def consider(self, index: int, tensors: Sequence[Tensor]) -> None:
        """For a loss, a subtraction or a multiplication."""
        ops, op = self._trace.ops, self._trace.ops[index]
        if self._by_line[op.name, op.where] >= _MOST_FOR_A_LINE or len(self._trace.pairs) >= _MOST_PAIRS:
            return
        if len(tensors) < 2 or len(operands := op.operands) < 2:
            return
        first, second = (0, 1) if tensors[0].requires_grad else (1, 0)
        predicted, target, pair = tensors[first], tensors[second], Pair(operands[first].op, operands[second].op)
        has_classes = is_kind(op.name, Kind.OVER_CLASSES)
        labels_fit = has_classes and predicted.ndim > 1 and target.shape == predicted.shape[:1] + predicted.shape[2:]
        if not (labels_fit or target.shape == predicted.shape) or predicted.ndim == 0 or len(predicted) < 2:
            return
        if pair.prediction == pair.target or not all(map(_is_readable, (predicted, target))):
            return
        if is_kind(op.name, Kind.MULTIPLICATION) and ops[pair.target].sources != Source.OUTSIDE:
            return
        self._by_line[op.name, op.where] += 1
        self._trace.pairs[index] = pair
        with torch.no_grad():
            if has_classes and predicted.ndim > 1:
                self._sample_classes(pair, predicted.detach(), target.detach())
            else:
                self._keep(pair, predicted=_sample(predicted.detach()), wanted=_sample(target.detach()))
                self._awaited[pair.prediction].append((pair, predicted.shape))

    def gradient_arrives(self, op: int, gradients: Sequence[Tensor | None]) -> None:
        for pair, shape in self._awaited.pop(op, ()):
            if (
                len(gradients) == 1
                and (found := gradients[0]) is not None
                and found.shape == shape
                and _is_readable(found)
            ):
                self._keep(pair, gradient=_sample(found.detach()))

    def fetch(self) -> None:
        values, start = to_host([sample.flatten() for _, _, sample in self._samples])[0].astype(np.float64), 0
        for pair, name, sample in self._samples:
            setattr(pair, name, values[start : start + sample.numel()].reshape(len(sample), -1))
            start += sample.numel()
        self._samples = []

    def _sample_classes(self, pair: Pair, scores: Tensor, target: Tensor) -> None:
        """The classes lie along the second axis. The margin is that of the label over the classes that are sampled."""
        rows, *positions = _slices(scores.shape[:1] + scores.shape[2:])
        picked = scores[(rows, slice(None), *positions)]
        labels = (
            target[(rows, slice(None), *positions)].argmax(1)
            if target.ndim == scores.ndim
            else target[(rows, *positions)]
        )
        # Only the samples are converted: a float32 copy of all classes would take twice the memory of the logits.
        labelled = picked.gather(1, labels.long().clamp(0, scores.shape[1] - 1).unsqueeze(1))
        columns = at_least_float32(picked[:, :: sampling_stride(scores.shape[1], _MOST_COLUMNS)])
        mean = columns.mean(1, keepdim=True)
        self._keep(pair, predicted=columns - mean, wanted=labels, margin=labelled - mean)

    def _keep(self, pair: Pair, **samples: Tensor) -> None:
        self._samples += [(pair, name, at_least_float32(values).clone()) for name, values in samples.items()]


def _is_readable(tensor: Tensor) -> bool:
    # An extra operation would confuse a dispatch mode that matches up operations.
    plain = is_ordinary(tensor) and has_storage(tensor) and not tensor.is_complex()
    return plain and tensor.numel() > 0 and has_memory(tensor) and not dispatch_mode_count()


def _slices(shape: Sequence[int]) -> tuple[slice, ...]:
    """An even sample of a tensor of this shape."""
    longest = max(2, round(_MOST_COLUMNS ** (1 / max(1, len(shape) - 1))))
    limits = [_MOST_ROWS if len(shape) > 1 else _MOST_ROWS * 4, *[longest] * (len(shape) - 1)]
    return tuple(slice(None, None, sampling_stride(size, limit)) for size, limit in zip(shape, limits, strict=True))


def _sample(tensor: Tensor) -> Tensor:
    return tensor[_slices(tensor.shape)]
