"""Exact statistics of gradients and weights, for single parameters and for any set of them."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from ..record.arrays import Floats
from ..record.stats import LARGEST, SQUARES
from .blocks import at_least_float32, block_size, blocks
from .transfer import Array, Reading

_SQUARES_FIT = (1e-15, 1e15)
"""The largest magnitudes at which a block's sum of squares is accurate in float32."""
_HOST_STRETCH = 1 << 19
"""Four passes over so many values are fastest: they stay in the cache, and take few calls."""
_SMALL_BLOCK = 1 << 15
"""Up to this many values, widening a block on the host costs next to nothing."""


def sums(tensors: Sequence[Tensor | None]) -> Floats:
    return read_sums(tensors).result()


@torch.no_grad()
def read_sums(tensors: Sequence[Tensor | None]) -> Reading[Floats]:
    """A row for each tensor: its squares, sum, non-zero count and largest magnitude, however small or large."""
    host_rows = []
    host_sums = [np.zeros((0, 4))]
    device_rows = []
    device_sums = []
    for rows, whole in blocks(tensors, uncut=True):
        on_host = whole.is_cpu and whole.dtype is not torch.float64 and not whole.is_complex()
        for block in whole.split(_HOST_STRETCH if on_host else block_size(whole), 1):
            if on_host:
                host_rows += rows
                host_sums.append(_sums_on_host(at_least_float32(block)))
            else:
                device_rows += rows
                device_sums.append(_scaled_sums(block))
    count = len(tensors)

    def finish(scaled: Array) -> Floats:
        measured = np.concatenate([*host_sums, _unscaled(scaled)]) if len(scaled) else np.concatenate(host_sums)
        table, positions = np.zeros((count, 4)), np.array(host_rows + device_rows, np.int64)
        with np.errstate(all="ignore"):
            np.add.at(table[:, :LARGEST], positions, measured[:, :LARGEST])
            np.maximum.at(table[:, LARGEST], positions, measured[:, LARGEST])
        return table

    return Reading(finish, device_sums)


def _sums_on_host(block: Tensor) -> Floats:
    if block.shape[0] == 1 and block.numel() > _SMALL_BLOCK:
        row = block[0]
        low, high = torch.aminmax(row)
        largest = max(-low.item(), high.item())
        if largest == 0 or _SQUARES_FIT[0] < largest < _SQUARES_FIT[1]:
            # NumPy counts several times faster. `.numpy()` would forbid resizing the gradient's storage for good.
            nonzero = np.count_nonzero(np.from_dlpack(row.detach()) != 0)
            return np.array([[row.dot(row).item(), row.sum().item(), nonzero, abs(largest)]])
    if block.numel() > block_size(block):  # bounds the scratch memory
        parts = np.concatenate([_sums_on_host(part) for part in block.split(block_size(block), 1)])
        return np.array([[*parts[:, :LARGEST].sum(0), parts[:, LARGEST].max()]])
    values = block.double().numpy(force=True)
    with np.errstate(all="ignore"):
        squares = np.einsum("ij,ij->i", values, values)
        return np.array([squares, values.sum(1), (values != 0).sum(1), np.abs(values).max(1)]).T


def _scaled_sums(block: Tensor) -> Tensor:
    """The sums of each row after dividing it by its largest magnitude, so that no square underflows or overflows."""
    values = at_least_float32(block.real if block.is_complex() else block)
    magnitudes = at_least_float32(block.abs()) if block.is_complex() else values.abs()
    largest, nonzero = magnitudes.amax(1, keepdim=True), magnitudes.count_nonzero(1)
    divisor = largest.nan_to_num(1.0, 1.0).clamp_(min=torch.finfo(largest.dtype).tiny)
    squares = magnitudes.div_(divisor).square_().sum(1)
    total = torch.div(values, divisor, out=magnitudes).sum(1)
    return torch.stack([squares, total, nonzero.to(total.dtype), largest[:, 0], divisor[:, 0]], 1).view(-1)


def _unscaled(scaled: Array) -> Floats:
    squares, total, nonzero, largest, divisor = scaled.astype(np.float64).reshape(-1, 5).T
    with np.errstate(all="ignore"):
        return np.array([squares * divisor * divisor, total * divisor, nonzero, largest]).T


def exact_norms(tensors: Sequence[Tensor | None]) -> Floats:
    return np.sqrt(sums(tensors)[:, SQUARES]) if tensors else np.zeros(0)
