"""Measures the values of a traced step: the range of each result, and samples of predictions and targets."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from ..analysis.operations import Kind, is_kind
from ..compat.tensors import dispatch_mode_count, has_storage, raw_values
from ..measure.blocks import at_least_float32, sampling_stride
from ..measure.readable import has_memory, is_ordinary
from ..measure.transfer import Array, Reading, fetch, to_host
from ..record.trace import Pair, Source, Trace, ValueRange, Where

# What an operation has just computed is read whole, which costs less than computing it did. Of anything else that is
# large, such as a data set, a weight or a view, only a sample is read.

_MAX_TO_COUNT = 1 << 24  # counting may allocate a mask as large as the tensor
_READ_WHOLE, _READ_WHOLE_IF_THOROUGH = 1 << 18, 1 << 26
"""Elements. A larger tensor is sampled, so that a trace takes little time and memory."""
_WINDOWS, _WINDOW = 16, 1 << 12  # few stretches of neighbouring values touch few pages of a mapped file
_MAX_SCALARS = 256  # results are stacked at this count, because each takes a whole block of a device's allocator
_COMPARABLE = frozenset(
    [
        *(torch.float16, torch.bfloat16, torch.float32, torch.float64),
        *(torch.bool, torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64),
    ]
)


class _Extremes:
    """The minimum, maximum and count of nonzero values of tensors that have one dtype and device. Each has a row."""

    def __init__(self) -> None:
        self.ranges: list[ValueRange] = []
        self.rows: list[int] = []
        """The row from which each range is filled in. Pairs would give the garbage collector an object for each."""
        self._sizes: list[int] = []
        """The size of each row's tensor if its nonzero values were counted, and otherwise 0."""
        self._extremes: list[Tensor] = []
        self._counts: list[Tensor] = []
        self._stacked: tuple[list[Tensor], list[Tensor]] = [], []

    def add(self, value_range: ValueRange, values: Tensor, count: bool) -> int:
        would_copy = values.numel() > _READ_WHOLE and not values.is_contiguous()  # `aminmax` makes it contiguous
        self._extremes += (values.amin(), values.amax()) if would_copy else torch.aminmax(values)
        if count:
            self._counts.append(torch.count_nonzero(values))
        if len(self._extremes) >= _MAX_SCALARS:
            self._stack()
        self.ranges.append(value_range)
        self.rows.append(row := len(self._sizes))
        self._sizes.append(values.numel() if count else 0)
        return row

    def reading(self) -> Reading[None]:
        """Start the transfer to the host, whose result fills in the ranges."""
        self._stack()
        return Reading(self._fill_ranges, *self._stacked)

    def _stack(self) -> None:
        for scalars, stacked in zip((self._extremes, self._counts), self._stacked, strict=True):
            if scalars:
                stacked.append(torch.stack(scalars))
                scalars.clear()

    def _fill_ranges(self, extremes: Array, counts: Array) -> None:
        sizes, shares = np.array(self._sizes), np.ones(len(self._sizes))
        shares[sizes > 0] = counts / sizes[sizes > 0]
        (lows, highs) = extremes.astype(np.float64).reshape(-1, 2).T.tolist()
        filled = shares.tolist()
        for found, row in zip(self.ranges, self.rows, strict=True):
            if not found.known:
                found.low = lows[row]
                found.high = highs[row]
                found.filled = filled[row]
                found.known = True
                continue
            if not found.has_nan:
                found.low = min(lows[row], found.low)
                found.high = max(highs[row], found.high)
            found.filled = max(found.filled, filled[row])


Measurement = tuple[_Extremes, int]
"""The figures of one tensor, by where they are collected and their row there."""


class ValueRanges:
    """The measurements of one trace that are still on the device."""

    def __init__(self, *, thorough: bool = False, spreads: bool = False) -> None:
        self._spreads: list[tuple[ValueRange, Tensor]] | None = [] if spreads else None
        # The device is in the key, so no two threads of a backward pass add to the same entry.
        self._reduced: defaultdict[tuple[torch.device, torch.dtype], _Extremes] = defaultdict(_Extremes)
        self._read_whole = _READ_WHOLE_IF_THOROUGH if thorough else _READ_WHOLE
        self._dispatch_modes = dispatch_mode_count() if thorough else 0

    def measure(
        self, value_range: ValueRange, tensor: Tensor | None, *, computed: bool = False, count: bool = False
    ) -> Measurement | None:
        """Arrange for `value_range` to cover a tensor once `fetch` has run. A `computed` one is never sampled."""
        # An extra operation would confuse a dispatch mode that matches up operations, as selective checkpointing does.
        if tensor is None or dispatch_mode_count() > self._dispatch_modes or not is_ordinary(tensor):
            return None
        values = raw_values(tensor.detach())
        if values.numel() == 0:
            value_range.known = True
            return None
        if not has_memory(values):
            return None
        if values.numel() > _READ_WHOLE:
            values = _without_repeats(values)
        if not computed and values.numel() > self._read_whole:
            values = _sample(values)
            value_range.sampled = True
        if values.is_complex():
            values = torch.view_as_real(values.resolve_conj())
        if values.dtype not in _COMPARABLE:  # such as uint16 and float8, for which torch has few kernels
            return None
        has_rows = values.ndim > 0 and values.is_floating_point() and not value_range.sampled
        if self._spreads is not None and has_rows and not count:
            self._spreads.append((value_range, (values.amax(0) - values.amin(0)).mean()[None]))
        reduced = self._reduced[values.device, values.dtype]
        return reduced, reduced.add(value_range, values, count and values.numel() <= _MAX_TO_COUNT)

    def reuse(self, value_range: ValueRange, measurement: Measurement) -> None:
        """Fill a range from a tensor that has been measured and has the same values."""
        group, row = measurement
        group.ranges.append(value_range)
        group.rows.append(row)

    def fetch(self) -> None:
        spreads = self._spreads or []
        widths = Reading(np.ndarray.tolist, [width for _, width in spreads])
        readings = [group.reading() for group in self._reduced.values()]
        fetch([widths, *readings])
        for reading in readings:
            reading.result()
        for (value_range, _), width in zip(spreads, widths.result(), strict=True):
            value_range.spread = width
        self._reduced.clear()
        spreads.clear()


def _without_repeats(values: Tensor) -> Tensor:
    """Undo `expand`."""
    return values[tuple(slice(None) if stride else slice(1) for stride in values.stride())]


def _sample(values: Tensor) -> Tensor:
    if values.is_contiguous():
        return values.as_strided((_WINDOWS, _WINDOW), (values.numel() // _WINDOWS, 1))
    for dim in sorted(range(values.ndim), key=values.stride, reverse=True):
        rest = values.numel() // values.shape[dim]
        values = values.narrow(dim, 0, min(values.shape[dim], max(1, _WINDOWS * _WINDOW // rest)))
    return values


_MAX_ROWS, _MAX_COLUMNS = 64, 64
_MAX_FOR_A_LINE, _MAX_PAIRS = 4, 256
"""Most candidates are masks and gates in a loop or a stack of layers. Which are part of the loss shows only later."""


class Pairs:
    """The samples stay on the device until `fetch`."""

    def __init__(self, trace: Trace) -> None:
        self._trace = trace
        self._by_line: Counter[tuple[str, Where]] = Counter()
        self._samples: list[tuple[Pair, str, Tensor]] = []
        self._awaited: defaultdict[int, list[tuple[Pair, torch.Size]]] = defaultdict(list)

    def consider(self, index: int, tensors: Sequence[Tensor]) -> None:
        """Sample the operands if the call is a loss, a subtraction or a multiplication."""
        ops, op = self._trace.ops, self._trace.ops[index]
        if self._by_line[op.name, op.where] >= _MAX_FOR_A_LINE or len(self._trace.pairs) >= _MAX_PAIRS:
            return
        if len(tensors) < 2 or len(operands := op.operands) < 2:
            return
        first, second = (0, 1) if tensors[0].requires_grad else (1, 0)
        predicted = tensors[first]
        target = tensors[second]
        pair = Pair(operands[first].op, operands[second].op)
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
                self._keep(pair, predicted=_even_sample(predicted.detach()), wanted=_even_sample(target.detach()))
                self._awaited[pair.prediction].append((pair, predicted.shape))

    def gradient_arrives(self, op: int, gradients: Sequence[Tensor | None]) -> None:
        for pair, shape in self._awaited.pop(op, ()):
            if (
                len(gradients) == 1
                and (found := gradients[0]) is not None
                and found.shape == shape
                and _is_readable(found)
            ):
                self._keep(pair, gradient=_even_sample(found.detach()))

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
        columns = at_least_float32(picked[:, :: sampling_stride(scores.shape[1], _MAX_COLUMNS)])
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
    longest = max(2, round(_MAX_COLUMNS ** (1 / max(1, len(shape) - 1))))
    limits = [_MAX_ROWS if len(shape) > 1 else _MAX_ROWS * 4, *[longest] * (len(shape) - 1)]
    return tuple(slice(None, None, sampling_stride(size, limit)) for size, limit in zip(shape, limits, strict=True))


def _even_sample(tensor: Tensor) -> Tensor:
    return tensor[_slices(tensor.shape)]
