"""Counts the output units of a layer that get no gradient over a stretch of steps."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from .blocks import Mask, to_host

DEAD_SHARE = 0.6
FEWEST_UNITS = 8
WINDOW = 30
_SCREENED_COLUMNS = 64


@dataclass
class Idle:
    """The units of one layer that have had no gradient since `since`."""

    units: Mask
    since: int
    steps: int = 1
    share_at_half: float = 1.0

    @property
    def share(self) -> float:
        return float(self.units.mean())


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


class UnitWatch:
    """Follows a layer step by step only while most of its units have stayed idle."""

    def __init__(self) -> None:
        self.open: dict[int, Idle] = {}
        self.finished: dict[int, Idle] = {}
        self.lively: set[int] = set()
        self._not_before: dict[int, int] = {}

    def may_start(self, slot: int, step: int) -> bool:
        return slot not in self.open and self._not_before.get(slot, 0) <= step

    def update(self, step: int, grads: dict[int, Tensor]) -> None:
        for slot, units in zip(grads, idle_rows(list(grads.values())), strict=True):
            share = np.count_nonzero(units) / len(units)
            if share == 1:  # that is another check's business
                continue
            if share < DEAD_SHARE and slot not in self.open:
                self.lively.add(slot)
                continue
            idle = self.open.setdefault(slot, Idle(units, step, steps=0))
            idle.units &= units
            idle.steps += 1
            if idle.steps == WINDOW // 2:
                idle.share_at_half = idle.share
            if idle.share < DEAD_SHARE:
                self.lively.add(slot)
                del self.open[slot]
                self._not_before[slot] = step + 4 * (idle.steps - 1)
            elif idle.steps >= WINDOW:
                self.finished[slot] = self.open.pop(slot)
                self._not_before[slot] = 4 * step
        for slot in [slot for slot, idle in self.open.items() if step - idle.since > 20 * WINDOW]:
            del self.open[slot]
