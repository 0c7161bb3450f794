"""Reads any set of tensors as dense blocks of bounded size, and brings the results home in one transfer."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import numpy.typing as npt
import torch
from torch import Tensor

from ..compat.tensors import has_storage

_CPU_BLOCK = 1 << 17  # stays in cache, so further passes over a block are nearly free
_DEVICE_BLOCK = 1 << 23  # few kernel launches


def block_size(tensor: Tensor) -> int:
    return _CPU_BLOCK if tensor.is_cpu else _DEVICE_BLOCK


def widest(tensor: Tensor) -> torch.dtype:
    return torch.float32 if tensor.is_mps else torch.float64


def stored_values(tensor: Tensor) -> Tensor:
    """The values that a tensor stores, as a strided tensor."""
    if tensor.layout is torch.strided:
        return tensor
    return tensor.coalesce().values() if tensor.is_sparse else tensor.values()


def has_memory(tensor: Tensor) -> bool:
    """False once a dense tensor's storage has been freed, as offloading does. Reading it would crash the process."""
    if not has_storage(tensor):
        return True
    if tensor.is_contiguous():
        span = tensor.numel()
    else:
        span = 1 + sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    return span == 0 or tensor.untyped_storage().nbytes() >= (tensor.storage_offset() + span) * tensor.element_size()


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


def blocks(tensors: Sequence[Tensor | None]) -> Iterator[tuple[list[int], Tensor]]:
    """Yield matrices, with the position in `tensors` that each row comes from.

    Small tensors of one shape share a matrix. A large one is spread over many, a row at a time.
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
        if rows == 0:
            for position, values in members:
                yield from (([position], piece[None]) for piece in pieces(values))
            continue
        for start in range(0, len(members), rows):
            batch = members[start : start + rows]
            yield [position for position, _ in batch], torch.stack([values for _, values in batch]).reshape(-1, size)


def to_host(vectors: Sequence[Tensor]) -> npt.NDArray[Any]:
    """Join vectors of one dtype end to end, with one transfer for each device."""
    if not vectors:
        return np.zeros(0)
    device = vectors[0].device
    if all(vector.device == device for vector in vectors):
        return (torch.cat(list(vectors)) if len(vectors) > 1 else vectors[0]).numpy(force=True)
    devices = np.array([str(vector.device) for vector in vectors])
    origin = np.repeat(devices, [len(vector) for vector in vectors])
    parts = {name: to_host([vectors[i] for i in np.flatnonzero(devices == name).tolist()]) for name in set(devices)}
    joined = np.empty(len(origin), np.result_type(*parts.values()))
    for name, part in parts.items():
        joined[origin == name] = part
    return joined


def is_ordinary(tensor: Tensor) -> bool:
    """Whether a tensor has values that can be read without side effects."""
    if torch.nn.parameter.is_lazy(tensor):
        return False
    if type(tensor).__torch_dispatch__ is not Tensor.__torch_dispatch__:
        return False
    return not (tensor.is_meta or tensor.is_nested or tensor.is_quantized or tensor.is_mkldnn)
