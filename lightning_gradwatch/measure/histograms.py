"""Histograms computed on the device, a block at a time."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from ..record.arrays import Floats, Ints
from .blocks import at_least_float32, blocks
from .transfer import to_host

BINS = 64
_SMALLEST_UNIT = 1e-37
"""A device may flush a smaller divisor to zero."""


@dataclass(frozen=True)
class Histogram:
    """The distribution of the values in a group of tensors."""

    edges: Floats
    counts: Ints
    """The counts are those of the finite values."""
    nonfinite: int
    total: float
    squares: float


@torch.no_grad()
def histograms(groups: Sequence[Sequence[Tensor]]) -> list[Histogram]:
    """One histogram for each group of tensors. Complex values count by their magnitude."""
    hidden = [sum(tensor.numel() for tensor in group) for group in groups]
    owners, parts = [], []
    for position, group in enumerate(groups):
        for _, block in blocks(group):
            values = _real(block)
            finite = values.isfinite()
            low, high = values.where(finite, torch.inf).amin(), values.where(finite, -torch.inf).amax()
            parts.append(torch.stack([low, high]))
            owners.append(position)
            hidden[position] -= block.numel()  # what remains are the zeros that a sparse tensor leaves out
    extremes, owner_of = to_host(parts)[0].astype(np.float64).reshape(-1, 2), np.array(owners, np.int64)
    edges = [_edges(extremes[owner_of == position], hidden[position] > 0) for position in range(len(groups))]
    # Dividing by a power of two is exact, so a value on the edge of a bin stays there.
    units = [2.0 ** math.floor(math.log2(max(np.abs(bounds).max(), _SMALLEST_UNIT))) for bounds in edges]

    counted, summed = [], []
    for group, bounds, unit in zip(groups, edges, units, strict=True):
        for _, block in blocks(group):
            values = _real(block) / unit  # between -2 and 2, where float32 holds any width and sum of squares
            finite = values.isfinite()
            kept = values.where(finite, 0)
            summed.append(torch.stack([kept.sum(), kept.dot(kept)]))
            bins = ((values - bounds[0] / unit) / ((bounds[-1] - bounds[0]) / unit) * BINS).clamp_(0, BINS - 1)
            index = bins.where(finite, BINS).int()  # up to torch 2.8, MPS cannot add up int64 by index
            counted.append(index.new_zeros(BINS + 1).index_add_(0, index, torch.ones_like(index)))
    all_counts, all_sums = to_host(counted, summed)

    result = []
    for position, (bounds, unit) in enumerate(zip(edges, units, strict=True)):
        counts = all_counts.reshape(-1, BINS + 1)[owner_of == position].sum(0, dtype=np.int64)
        counts[np.clip(np.searchsorted(bounds, 0.0, "right") - 1, 0, BINS - 1)] += hidden[position]
        total, squares = all_sums.reshape(-1, 2)[owner_of == position].sum(0, dtype=np.float64).tolist()
        result.append(Histogram(bounds, counts[:BINS], int(counts[BINS]), total * unit, squares * unit * unit))
    return result


def _real(block: Tensor) -> Tensor:
    return at_least_float32(block.abs() if block.is_complex() else block).view(-1)


def _edges(measured: Floats, holds_zero: bool) -> Floats:
    low = measured[:, 0].min(initial=0.0 if holds_zero else np.inf)
    high = measured[:, 1].max(initial=0.0 if holds_zero else -np.inf)
    if low > high:
        low = high = 0.0
    if low == high:
        margin = abs(low) / 2 or 1e-12
        low, high = low - margin, high + margin
    return np.linspace(low, high, BINS + 1)
