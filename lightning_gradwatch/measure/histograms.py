"""Histograms computed on the device, a block at a time."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from ..core.arrays import Floats, Ints
from .blocks import blocks, to_host, widest

BINS = 64


@dataclass(frozen=True)
class Histogram:
    """The distribution of the values in a group of tensors."""

    edges: Floats
    counts: Ints
    """Of the finite values."""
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
            kept = values.where(finite, 0)
            low, high = values.where(finite, torch.inf).amin(), values.where(finite, -torch.inf).amax()
            parts.append(torch.stack([low, high, (~finite).sum(), kept.sum(), kept.square().sum()]))
            owners.append(position)
            hidden[position] -= block.numel()  # what remains are the zeros that a sparse tensor leaves out
    measured = to_host(parts).reshape(-1, 5)
    owner_of = np.array(owners, np.int64)
    edges = [_edges(measured[owner_of == position], hidden[position] > 0) for position in range(len(groups))]

    counted = []
    for group, bounds in zip(groups, edges, strict=True):
        for _, block in blocks(group):
            values = _real(block)
            bins = ((values - bounds[0]) / (bounds[-1] - bounds[0]) * BINS).clamp_(0, BINS - 1)
            index = bins.where(values.isfinite(), BINS).long()
            counted.append(index.new_zeros(BINS + 1).index_add_(0, index, torch.ones_like(index)))
    all_counts = to_host(counted).reshape(-1, BINS + 1)

    result = []
    for position, bounds in enumerate(edges):
        counts = all_counts[owner_of == position, :BINS].sum(0).astype(np.int64)
        counts[np.clip(np.searchsorted(bounds, 0.0, "right") - 1, 0, BINS - 1)] += hidden[position]
        nonfinite, total, squares = measured[owner_of == position, 2:].sum(0)
        result.append(Histogram(bounds, counts, int(nonfinite), float(total), float(squares)))
    return result


def _real(block: Tensor) -> Tensor:
    return (block.abs() if block.is_complex() else block).to(widest(block)).view(-1)


def _edges(measured: Floats, holds_zero: bool) -> Floats:
    low = measured[:, 0].min(initial=0.0 if holds_zero else np.inf)
    high = measured[:, 1].max(initial=0.0 if holds_zero else -np.inf)
    if low > high:
        low = high = 0.0
    if low == high:
        margin = abs(low) / 2 or 1e-12
        low, high = low - margin, high + margin
    return np.linspace(low, high, BINS + 1)
