"""Tells whether weights changed, and about how much, without a copy of them."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass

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

    def comparable(self, other: Fingerprints) -> bool:
        same_shape = len(self.scale) == len(other.scale) and len(self.owners) == len(other.owners)
        return same_shape and bool((self.owners == other.owners).all())

    def differs(self, other: Fingerprints) -> Mask:
        # A sum is blind to changes that cancel, which in a small tensor is likely; its sample is not.
        moved = self.owners[self.values.view(np.int64) != other.values.view(np.int64)]
        changed: Mask = self.checksums != other.checksums
        changed[moved] = True
        return changed

    def norms(self, values: Floats) -> Floats:
        """Estimate each tensor's norm from values at the sampled positions, such as a difference of two samples."""
        return np.sqrt(np.bincount(self.owners, values * values, len(self.scale)) * self.scale)

    def replaced(self, chosen: Mask, newer: Fingerprints) -> Fingerprints:
        """These fingerprints, with those of the chosen tensors taken from `newer`."""
        if chosen.all():
            return newer
        checksums = np.where(chosen, newer.checksums, self.checksums)
        return Fingerprints(
            checksums, np.where(chosen[self.owners], newer.values, self.values), self.owners, self.scale
        )

    def by_tensor(self, values: Floats) -> list[Floats]:
        order = np.argsort(self.owners, kind="stable")
        return np.split(values[order], np.cumsum(np.bincount(self.owners, minlength=len(self.scale)))[:-1])


@torch.no_grad()
def fingerprint(tensors: Sequence[Tensor | None]) -> Fingerprints:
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
    owners = np.repeat(np.array(positions, np.int64), lengths)
    sampled = np.maximum(np.bincount(owners, minlength=len(tensors)), 1)
    return Fingerprints(totals, to_host(samples).astype(np.float64), owners, np.maximum(sizes / sampled, 1.0))


def _stride(size: int, wanted: int) -> int:
    """A stride that shares no factor with the size, so that the sample visits all rows and columns."""
    stride = -(-size // wanted)
    while math.gcd(stride, size) != 1:
        stride += 1
    return stride
