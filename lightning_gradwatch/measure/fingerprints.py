"""Tells whether weights changed, and about how much, without a copy of them."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial

import numpy as np
import torch
from torch import Tensor

from ..core.fingerprints import Fingerprints
from .blocks import blocks, sampling_stride
from .transfer import Array, Reading

_ALL_SAMPLES = 1 << 20
"""Sampled elements for the whole model, shared out among its tensors within the bounds below."""
_FEWEST, _MOST = 32, 4096
_INTEGERS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


def fingerprint(tensors: Sequence[Tensor | None]) -> Fingerprints:
    return read_fingerprint(tensors).result()


@torch.no_grad()
def read_fingerprint(tensors: Sequence[Tensor | None], like: Fingerprints | None = None) -> Reading[Fingerprints]:
    """`like` is an earlier result, whose bookkeeping is reused if the tensors are laid out as they were."""
    wanted = min(_MOST, max(_FEWEST, _ALL_SAMPLES // max(1, len(tensors))))
    sizes = [0 if tensor is None else tensor.numel() for tensor in tensors]
    positions: list[int] = []
    lengths: list[int] = []
    checksums, samples = [], []
    for rows, block in blocks(tensors, uncut=True):
        if block.is_complex():
            block = torch.view_as_real(block.resolve_conj()).flatten(1)
        bits = block.view(_INTEGERS[block.element_size()])
        # Summing in the same width wraps around, which a checksum does not mind, and needs no wider copy.
        checksums.append(bits.sum(1, dtype=bits.dtype if block.element_size() >= 4 else torch.int32))
        sample = block if sizes[rows[0]] <= wanted else block[:, :: sampling_stride(sizes[rows[0]], wanted)]
        # A view would keep the whole block alive, and would change with the weight.
        samples.append(sample.to(torch.float64 if block.dtype is torch.float64 else torch.float32, copy=True).view(-1))
        positions += rows
        lengths += [sample.shape[1]] * len(rows)
    return Reading(partial(_assemble, (positions, lengths, sizes), like), checksums, samples)


def _assemble(layout: tuple[list[int], ...], like: Fingerprints | None, sums: Array, samples: Array) -> Fingerprints:
    positions, lengths, sizes = layout
    if like is not None and like.layout == layout:
        owners, scale, runs = like.owners, like.scale, like.runs
    else:
        owners = np.repeat(np.array(positions, np.int64), lengths)
        runs = np.cumsum([0, *lengths], dtype=np.int64)[:-1], np.array(positions, np.int64)
        scale = np.maximum(sizes / np.maximum(np.bincount(owners, minlength=len(sizes)), 1), 1.0)
    totals = np.zeros(len(sizes), np.int64)
    np.add.at(totals, runs[1], sums.astype(np.int64))
    return Fingerprints(totals, samples.astype(np.float64), owners, scale, runs, layout)
