"""The two collectives that this package uses. Only `Ranks` calls them, as it knows when that is safe."""

from __future__ import annotations

from datetime import timedelta
from typing import Any, TypeVar

import numpy as np
import torch
import torch.distributed as dist

from ..compat.ddp import add_up_in, gloo_group
from ..compat.devices import as_current
from ..core.arrays import Floats

T = TypeVar("T")
_MOST_RANKS_FOR_GLOO = 256
"""Gloo connects every rank to every other, which takes long among more."""
_TO_CONNECT, _TO_MEET = timedelta(seconds=20), timedelta(minutes=30)
"""The second is how long Lightning lets a rank wait for the others."""
_BRIEFLY = timedelta(seconds=10)
"""After a backward pass that they made together, only the update lies between the ranks."""


class Collectives:
    """The numbers begin and end on the host. Sending them through NCCL would make it wait for the device twice.

    So they go through gloo, in a group of their own that torch does not list, unless that cannot be connected.
    """

    def __init__(self, device: torch.device, store: Any, *, apart: bool) -> None:
        """All ranks make it together. `apart` keeps the sums off the run's own group, where they could meet DDP's."""
        self._device = torch.device("cpu") if dist.get_backend() == "gloo" else device
        self._group: Any = None
        if apart:
            self._group = gloo_group(store, _BRIEFLY)
            if self._group is None:
                raise RuntimeError("the ranks could not connect")
        elif dist.get_backend() != "gloo" and dist.get_world_size() <= _MOST_RANKS_FOR_GLOO:
            self.all_reduce_sum(np.zeros(1))  # the time to connect must not go by in waiting for a slow rank
            group = gloo_group(store, _TO_CONNECT)
            self._group = None if self.all_reduce_sum(np.array([group is None], np.float64))[0] else group

    def all_reduce_sum(self, values: Floats, *, patient: bool = True) -> Floats:
        tensor = torch.from_numpy(values.copy())
        if self._group:
            add_up_in(self._group, tensor, _TO_MEET if patient else _BRIEFLY)
        else:
            dist.all_reduce(tensor := tensor.to(self._device))
        return tensor.numpy(force=True)

    def gather(self, item: T) -> list[T]:
        items: list[Any] = [None] * dist.get_world_size()
        with as_current(self._device):  # NCCL uses the current device, which a plain loop may not have set
            dist.all_gather_object(items, item)
        return items
