"""A one-way digest of each tensor, by which it can be recognised in another process and on another device."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..compat.tensors import has_storage, without_function_modes
from ..core.naming import fingerprint
from .blocks import at_least_float32
from .readable import has_memory, is_ordinary
from .transfer import to_host

_VALUES = 8
_DTYPES = (torch.float16, torch.bfloat16, torch.float32, torch.float64, torch.int32, torch.int64, torch.bool)
_COARSE = ("torch.float16", "torch.bfloat16")
_NEARLY_ZERO, _BINS_PER_E = 1e-3, 100
"""Values are binned by about 1%, because another device may compute a constant a little differently."""

Signature = list[Any]
"""The number of values, the dtype, and two digests of a few values. It is plain data, as checkpoints hold it."""


def signatures(tensors: Mapping[str, Any]) -> dict[str, Signature]:
    """Of those that can be read."""
    with without_function_modes(), torch.no_grad():
        readable = {name: tensor for name, tensor in tensors.items() if _is_readable(tensor)}
        values = to_host([_sample(tensor) for tensor in readable.values()])[0].reshape(-1, _VALUES).tolist()
        return {
            name: signature(t.numel(), str(t.dtype), row)
            for (name, t), row in zip(readable.items(), values, strict=True)
        }


def signature(size: int, dtype: str, sample: Sequence[float]) -> Signature:
    """A value at the edge of a bin may fall on either side, so there are two sets of bins, half a bin apart."""
    scaled = np.arcsinh(np.nan_to_num(sample, posinf=0, neginf=0) / _NEARLY_ZERO) * _BINS_PER_E
    return [size, dtype, [fingerprint(str(np.floor(scaled + shift).astype(int).tolist())) for shift in (0.25, 0.75)]]


def are_alike(first: Signature, second: Signature) -> bool:
    if first[1] != second[1] and (first[1] in _COARSE or second[1] in _COARSE):
        return bool(first[0] == second[0])  # rounding to 16 bits changes the digests, so they prove nothing
    return first[0] == second[0] and any(ours == theirs for ours, theirs in zip(first[2], second[2], strict=True))


def _is_readable(tensor: Any) -> bool:
    dense = isinstance(tensor, Tensor) and is_ordinary(tensor) and has_storage(tensor)
    return dense and tensor.numel() > 0 and tensor.dtype in _DTYPES and has_memory(tensor)


def _sample(tensor: Tensor) -> Tensor:
    tensor, last = tensor.detach(), tensor.numel() - 1
    if tensor.is_contiguous():  # indexed, as MPS has no `take`
        return at_least_float32(tensor.view(-1)[torch.arange(_VALUES, device=tensor.device) * last // (_VALUES - 1)])
    places = (np.unravel_index(at * last // (_VALUES - 1), tensor.shape) for at in range(_VALUES))
    return at_least_float32(torch.stack([tensor[tuple(map(int, place))] for place in places]))
