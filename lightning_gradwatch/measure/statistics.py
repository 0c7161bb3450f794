"""Exact statistics of gradients and weights, for single parameters and for any set of them."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from ..core.arrays import Floats
from ..core.statistics import LARGEST
from .blocks import blocks, to_host, widest


@torch.no_grad()
def sums(tensors: Sequence[Tensor | None], *, squares_only: bool = False) -> Floats:
    """Return a row for each tensor: its squares, sum, non-zero count and largest magnitude, in double precision."""
    positions: list[int] = []
    parts = []
    for rows, block in blocks(tensors):
        positions += rows
        values = block.abs().to(widest(block)) if block.is_complex() else block.to(widest(block))
        squares = torch.linalg.vecdot(values, values) if len(rows) > 1 else torch.dot(values[0], values[0])[None]
        if squares_only:
            parts.append(squares)
            continue
        total = (block.real.to(values.dtype) if block.is_complex() else values).sum(1)
        magnitudes = values.abs() if values is block else values.abs_()
        largest = magnitudes.amax(1)
        parts.append(torch.stack([squares, total, magnitudes.ne_(0).sum(1), largest], 1).view(-1))
    width = 1 if squares_only else 4
    measured = to_host(parts).reshape(-1, width)
    table = np.zeros((len(tensors), width))
    np.add.at(table[:, :LARGEST], positions, measured[:, :LARGEST])
    if not squares_only:
        np.maximum.at(table[:, LARGEST], positions, measured[:, LARGEST])
    return table


@torch.no_grad()
def weight_squares(weights: Sequence[Tensor]) -> Floats:
    """Weights are of ordinary size, so each block is summed in single precision unless it has more."""
    positions: list[int] = []
    parts = []
    for rows, block in blocks(weights):
        positions += rows
        values = block.abs() if block.is_complex() else block
        values = values if values.element_size() >= 4 else values.float()
        squares = torch.linalg.vector_norm(values, dim=1).square() if len(rows) > 1 else values[0].dot(values[0])[None]
        parts.append(squares.to(widest(block)))
    return np.bincount(np.array(positions, np.int64), to_host(parts), len(weights)).astype(np.float64)


def exact_norms(tensors: Sequence[Tensor | None]) -> Floats:
    return np.sqrt(sums(tensors, squares_only=True)[:, 0])
