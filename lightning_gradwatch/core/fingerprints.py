"""What is kept of the weights to tell whether they changed, and about how much."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import ClassVar

import numpy as np

from .arrays import Floats, Ints, Mask


@dataclass(frozen=True)
class Fingerprints:
    """A bitwise checksum and an evenly spread sample of each tensor. Small tensors are sampled whole."""

    locked_with_record: ClassVar[bool] = True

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
