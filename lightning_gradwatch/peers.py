"""The few collectives that the ranks of a distributed run take part in."""

from __future__ import annotations

import time
from collections.abc import Sequence
from typing import Any, TypeVar

import numpy as np
import torch
import torch.distributed as dist

from .measure.blocks import Floats, widest

T = TypeVar("T")
_ROLL_CALL_SECONDS = 10.0


class Peers:
    """Every rank must make the same calls in the same order."""

    def __init__(self, device: torch.device) -> None:
        self.rank = dist.get_rank()
        self.size = dist.get_world_size()
        self._device = device

    def any(self, flags: Sequence[bool]) -> list[bool]:
        return [bool(count) for count in self.total(np.array(flags, np.float64))]

    def total(self, values: Floats) -> Floats:
        tensor = torch.from_numpy(values.copy()).to(self._device, widest(torch.empty(0, device=self._device)))
        dist.all_reduce(tensor)
        return tensor.cpu().numpy().astype(np.float64)

    def gather(self, item: T) -> list[T]:
        items: list[Any] = [None] * self.size
        dist.all_gather_object(items, item)
        return items

    def all_arrive(self, event: str) -> bool:
        """Whether every rank gets here soon. It is no collective, so it is safe while others are stuck in one."""
        store, key = dist.distributed_c10d._get_default_store(), f"gradwatch/{event}"
        deadline = time.monotonic() + _ROLL_CALL_SECONDS
        arrived = store.add(key, 1)
        while arrived < self.size and time.monotonic() < deadline:
            time.sleep(0.01)
            arrived = store.add(key, 0)
        return bool(arrived >= self.size)
