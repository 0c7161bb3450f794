"""Reads any set of tensors as dense blocks of bounded size."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from functools import lru_cache
from typing import Any

import torch
from torch import Tensor

_CPU_BLOCK = 1 << 17  # stays in cache, so further passes over a block are nearly free
_DEVICE_BLOCK = 1 << 22  # few kernel launches
_MIN_ROWS = 4
"""Stacking copies the tensors, which pays only if it saves several calls."""


def block_size(tensor: Tensor) -> int:
    return _CPU_BLOCK if tensor.is_cpu else _DEVICE_BLOCK


def at_least_float32(tensor: Tensor) -> Tensor:
    """Nothing is widened to float64 on an accelerator: MPS and Intel Arc have none, and most GPUs are slow at it."""
    return tensor if tensor.dtype in (torch.float32, torch.float64) else tensor.float()


def stored_values(tensor: Tensor) -> Tensor:
    """The values that a tensor stores, as a strided tensor."""
    if tensor.layout is torch.strided:
        return tensor
    return tensor.coalesce().values() if tensor.is_sparse else tensor.values()


def pieces(tensor: Tensor) -> Iterator[Tensor]:
    """Yield a tensor's values in order, as vectors no longer than a block."""
    limit = block_size(tensor)
    if tensor.is_contiguous():
        yield from tensor.view(-1).split(limit)
    elif tensor.numel() <= limit:
        yield tensor.reshape(-1)
    elif (rows := limit // tensor[0].numel()) > 0:
        yield from (part.reshape(-1) for part in tensor.split(rows))
    else:
        for row in tensor:
            yield from pieces(row)


def blocks(tensors: Sequence[Tensor | None], *, uncut: bool = False) -> Iterator[tuple[list[int], Tensor]]:
    """Yield matrices, with the position in `tensors` that each row comes from.

    Small tensors of one shape share a matrix. A large one is spread over many, a row at a time.
    For a reader that needs no scratch memory, a contiguous tensor of a wide dtype can stay `uncut`.
    """
    alike: defaultdict[Any, list[tuple[int, Tensor]]] = defaultdict(list)
    for position, tensor in enumerate(tensors):
        if tensor is not None:
            values = stored_values(tensor)
            alike[values.shape, values.dtype, values.device].append((position, values))
    for (shape, _, _), members in alike.items():
        size = shape.numel()
        if size == 0:
            continue
        rows = block_size(members[0][1]) // size
        if rows < _MIN_ROWS or len(members) == 1:
            for position, values in members:
                if (rows > 0 or (uncut and values.element_size() >= 4)) and values.is_contiguous():
                    yield [position], values.view(1, -1)
                else:
                    yield from (([position], piece[None]) for piece in pieces(values))
            continue
        for start in range(0, len(members), rows):
            batch = members[start : start + rows]
            yield [position for position, _ in batch], torch.stack([values for _, values in batch]).reshape(-1, size)


@lru_cache(maxsize=1024)
def sampling_stride(size: int, wanted: int) -> int:
    """Return the stride of an even sample. It shares no factor with the size, so it visits all rows and columns."""
    stride = -(-size // wanted)
    while math.gcd(stride, size) != 1:
        stride += 1
    return stride
