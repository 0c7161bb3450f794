"""The measurement of every step: one fused norm for each device and dtype, and one transfer."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from operator import attrgetter
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..compat.tensors import foreach_norm
from ..core.arrays import NO_GRAD, Floats
from .blocks import block_size, pieces, stored_values, to_host

_kind = attrgetter("dtype", "device", "layout")
_NARROW = (torch.float16, torch.bfloat16)


def fused_norms(tensors: Sequence[Tensor]) -> Floats:
    """The L2 norm of each tensor. A float32 norm can underflow or overflow, so confirm a zero or an infinity."""
    groups: defaultdict[Any, list[int]] = defaultdict(list)
    for position, kind in enumerate(map(_kind, tensors)):
        groups[kind].append(position)
    order = [position for positions in groups.values() for position in positions]
    norms = np.zeros(len(tensors))
    with torch.no_grad():
        parts = [_norms_of_alike([tensors[position] for position in positions]) for positions in groups.values()]
    norms[order] = to_host(parts)
    return norms


def are_plain(tensors: Sequence[Tensor]) -> bool:
    """Whether `plain_norms` can read these tensors."""
    kinds = set(map(_kind, tensors))
    if len(kinds) != 1 or any(tensor.requires_grad for tensor in tensors):
        return False
    dtype, _, layout = kinds.pop()
    return layout is torch.strided and dtype in (torch.float32, torch.float64)


def plain_norms(tensors: Sequence[Tensor]) -> list[float]:
    """`fused_norms` for dense tensors of one full-precision dtype on one device, with nothing to sort first."""
    return torch.stack(foreach_norm(tensors)).tolist()


def _norms_of_alike(tensors: list[Tensor]) -> Tensor:
    first = tensors[0]
    if first.layout is not torch.strided:
        tensors = [stored_values(tensor) for tensor in tensors]
    if first.dtype not in _NARROW:
        return torch.stack(foreach_norm(tensors))
    if not first.is_cpu:
        return torch.stack(foreach_norm(tensors, 2, dtype=torch.float32))
    # On the CPU a wider result means a wider copy of the input, so large tensors go in pieces.
    limit = block_size(first)
    if all(tensor.numel() <= limit for tensor in tensors):
        return torch.stack(foreach_norm(tensors, 2, dtype=torch.float32))
    split = [list(pieces(tensor)) for tensor in tensors]
    parts = foreach_norm([piece for pieces_ in split for piece in pieces_], 2, dtype=torch.float32)
    owners = torch.tensor([position for position, pieces_ in enumerate(split) for _ in pieces_])
    return torch.zeros(len(tensors), dtype=torch.float32).index_add_(0, owners, torch.stack(parts).square()).sqrt()


def norms_or_none(grads: Sequence[Tensor | None]) -> Floats:
    norms = np.full(len(grads), NO_GRAD)
    present = [grad is not None for grad in grads]
    if any(present):
        norms[present] = fused_norms([grad for grad in grads if grad is not None])
    return norms
