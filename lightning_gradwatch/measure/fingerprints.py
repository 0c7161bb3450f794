"""Tells whether weights changed, and about how much, without a copy of them."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from .blocks import Floats, Ints, Mask, blocks, to_host

_ALL_SAMPLES = 1 << 20
_FEWEST, _MOST = 32, 4096
_INTEGERS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


@dataclass(frozen=True)
class Fingerprints:
    """A bitwise checksum and an evenly spread sample of each tensor. Small tensors are sampled whole."""

    checksums: Ints
    values: Floats
    """All samples, end to end."""
    owners: Ints
    """The tensor that each sampled value belongs to."""
    scale: Floats
    """How many of a tensor's values each sampled one stands for."""
    runs: tuple[Ints, Ints]
    """Where each stretch of values from one tensor starts, and that tensor."""
    layout: tuple[list[int], ...]
    """Only fingerprints of the same layout can be compared."""

    def differs(self, other: Fingerprints) -> Mask:
        # A sum is blind to changes that cancel, which in a small tensor is likely; its sample is not.
        changed: Mask = self.checksums != other.checksums
        if not changed.all():
            changed[self.owners[self.values.view(np.int64) != other.values.view(np.int64)]] = True
        return changed

    def norms(self, values: Floats) -> Floats:
        """Estimate each tensor's norm from values at the sampled positions, such as a difference of two samples."""
        starts, owners = self.runs
        squares = np.add.reduceat(values * values, starts) if len(starts) else values
        return np.sqrt(np.bincount(owners, squares, len(self.scale)) * self.scale)

    def replaced(self, chosen: Mask, newer: Fingerprints) -> Fingerprints:
        """These fingerprints, with those of the chosen tensors taken from `newer`."""
        if chosen.all():
            return newer
        checksums = np.where(chosen, newer.checksums, self.checksums)
        return replace(self, checksums=checksums, values=np.where(chosen[self.owners], newer.values, self.values))

    def by_tensor(self, values: Floats) -> list[Floats]:
        order = np.argsort(self.owners, kind="stable")
        return np.split(values[order], np.cumsum(np.bincount(self.owners, minlength=len(self.scale)))[:-1])


@torch.no_grad()
def fingerprint(tensors: Sequence[Tensor | None], like: Fingerprints | None = None) -> Fingerprints:
    """`like` is an earlier result, whose bookkeeping is reused if the tensors are laid out as they were."""
    wanted = min(_MOST, max(_FEWEST, _ALL_SAMPLES // max(1, len(tensors))))
    sizes = [0 if tensor is None else tensor.numel() for tensor in tensors]
    positions: list[int] = []
    lengths: list[int] = []
    checksums, samples = [], []
    for rows, block in blocks(tensors):
        if block.is_complex():
            block = torch.view_as_real(block.resolve_conj()).flatten(1)
        bits = block.view(_INTEGERS[block.element_size()])
        # Summing in the same width wraps around, which a checksum does not mind, and needs no wider copy.
        checksums.append(bits.sum(1, dtype=bits.dtype if block.element_size() >= 4 else torch.int32))
        sample = block[:, :: _stride(sizes[rows[0]], wanted)]
        samples.append(sample.to(torch.float64 if block.element_size() == 8 else torch.float32).reshape(-1))
        positions += rows
        lengths += [sample.shape[1]] * len(rows)
    totals = np.zeros(len(tensors), np.int64)
    np.add.at(totals, positions, to_host(checksums).astype(np.int64))
    layout = (positions, lengths, sizes)
    if like is not None and like.layout == layout:
        owners, scale, runs = like.owners, like.scale, like.runs
    else:
        owners = np.repeat(np.array(positions, np.int64), lengths)
        runs = np.cumsum([0, *lengths], dtype=np.int64)[:-1], np.array(positions, np.int64)
        scale = np.maximum(sizes / np.maximum(np.bincount(owners, minlength=len(tensors)), 1), 1.0)
    return Fingerprints(totals, to_host(samples).astype(np.float64), owners, scale, runs, layout)


def _stride(size: int, wanted: int) -> int:
    """A stride that shares no factor with the size, so that the sample visits all rows and columns."""
    stride = -(-size // wanted)
    while math.gcd(stride, size) != 1:
        stride += 1
    return stride
