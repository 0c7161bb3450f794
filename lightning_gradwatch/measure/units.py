"""Counts the output units of a layer that get no gradient over a stretch of steps."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from ..core.arrays import Mask
from .blocks import to_host

DEAD_SHARE = 0.6
"""Healthy ReLU layers have up to a quarter of their units idle, and faulty ones two thirds or more."""
FEWEST_UNITS = 8
"""In a narrower layer, most units can be idle by chance."""
_SCREENED_COLUMNS = 64


@torch.no_grad()
def idle_rows(grads: Sequence[Tensor]) -> list[Mask]:
    """For a layer whose units are mostly alive, the mask may mark too many, but never as many as `DEAD_SHARE`."""
    strides = [max(1, grad.shape[1] // _SCREENED_COLUMNS) for grad in grads]
    masks = _all_zero([grad[:, ::stride] if stride > 1 else grad for grad, stride in zip(grads, strides, strict=True)])
    doubtful = [at for at, mask in enumerate(masks) if strides[at] > 1 and mask.mean() >= DEAD_SHARE]
    for at, mask in zip(doubtful, _all_zero([grads[at] for at in doubtful]), strict=True):
        masks[at] = mask
    return masks


def _all_zero(grads: Sequence[Tensor]) -> list[Mask]:
    if not grads:
        return []
    others = [tuple(range(1, grad.ndim)) for grad in grads]
    bounds = [bound for grad, dims in zip(grads, others, strict=True) for bound in (grad.amax(dims), grad.amin(dims))]
    zero = to_host(
        [torch.cat(bounds) == 0] if len({bound.device for bound in bounds}) == 1 else [b == 0 for b in bounds]
    )
    ends = np.cumsum([2 * len(grad) for grad in grads]).tolist()
    return [zero[end - 2 * n : end - n] & zero[end - n : end] for n, end in zip(map(len, grads), ends, strict=True)]
