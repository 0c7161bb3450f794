"""Follows the layers whose output units get no gradient over a stretch of steps."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
from torch import Tensor

from ...core.arrays import Mask
from ...measure.units import DEAD_SHARE, WINDOW, idle_rows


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


class UnitWatch:
    """Follows a layer step by step only while most of its units have stayed idle."""

    def __init__(self) -> None:
        self.open: dict[int, Idle] = {}
        self.finished: dict[int, Idle] = {}
        self.active_layers: set[int] = set()
        self._not_before: dict[int, int] = {}

    def may_start(self, slot: int, step: int) -> bool:
        return slot not in self.open and self._not_before.get(slot, 0) <= step

    def update(self, step: int, grads: dict[int, Tensor]) -> None:
        for slot, units in zip(grads, idle_rows(list(grads.values())), strict=True):
            share = np.count_nonzero(units) / len(units)
            if share == 1:  # that is another check's business
                continue
            if share < DEAD_SHARE and slot not in self.open:
                self.active_layers.add(slot)
                continue
            idle = self.open.setdefault(slot, Idle(units, step, steps=0))
            idle.units &= units
            idle.steps += 1
            if idle.steps == WINDOW // 2:
                idle.share_at_half = idle.share
            if idle.share < DEAD_SHARE:
                self.active_layers.add(slot)
                del self.open[slot]
                self._not_before[slot] = step + 4 * (idle.steps - 1)
            elif idle.steps >= WINDOW:
                self.finished[slot] = self.open.pop(slot)
                self._not_before[slot] = 4 * step
        for slot in [slot for slot, idle in self.open.items() if step - idle.since > 20 * WINDOW]:
            del self.open[slot]
