"""Exact statistics of gradients and weights, for single parameters and for any set of them."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, fields

import numpy as np
import torch
from torch import Tensor

from .blocks import Floats, Ints, Mask, blocks, to_host, widest

# The columns of a table of sums. All but the largest magnitude add up over blocks, shards and layers.
SQUARES, SUM, NONZERO, LARGEST, SIZE, WEIGHT_SQUARES, UPDATE_SQUARES = range(7)


@dataclass(frozen=True)
class Stats(Mapping[str, float]):
    """The latest statistics of a gradient, read as attributes or by key. What was not measured is NaN."""

    norm: float
    rms: float
    mean: float
    max_abs: float
    zero_fraction: float
    weight_norm: float
    update_ratio: float

    def __getitem__(self, key: str) -> float:
        value: float = vars(self)[key]
        return value

    def __iter__(self) -> Iterator[str]:
        return iter(STAT_NAMES)

    def __len__(self) -> int:
        return len(STAT_NAMES)


STAT_NAMES = tuple(field.name for field in fields(Stats))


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


def reference_level(levels: Floats) -> float:
    """The level (log10 of the RMS) of a model's larger gradients, against which a small one is judged."""
    ordered = np.sort(levels[np.isfinite(levels)])
    return float(ordered[int(0.9 * len(ordered))]) if len(ordered) else np.nan


def is_minute(levels: Floats, sizes: Ints, reference: float) -> Mask:
    """The gradients that are far below the larger ones and small in themselves, or too small outright."""
    small: Mask = (levels < min(reference - 5, -4)) | (levels < min(reference - 4, -6))
    small |= levels + 0.5 * np.log10(np.maximum(sizes, 1)) < -6
    return small


def combine(table: Floats, starts: Ints) -> Floats:
    """Merge the rows of a table of sums into groups that begin at `starts`."""
    merged: Floats = np.add.reduceat(table, starts)
    merged[:, LARGEST] = np.maximum.reduceat(table[:, LARGEST], starts)
    return merged


def derive(table: Floats) -> Floats:
    """Turn rows of sums into rows of statistics, in the order of `STAT_NAMES`."""
    squares, total, nonzero, largest, size, weight_squares, update_squares = table.T
    with np.errstate(all="ignore"):
        ratio = np.where(weight_squares > 0, np.sqrt(update_squares / weight_squares), np.nan)
        count = np.maximum(size, 1)
        columns = [
            *(np.sqrt(squares), np.sqrt(squares / count), total / count, largest, (size - nonzero) / count),
            *(np.sqrt(weight_squares), ratio),
        ]
    return np.array(columns).T
