"""The two collectives that this package uses. Only `Ranks` calls them, as it knows when that is safe."""

from __future__ import annotations

from typing import Any, TypeVar

import numpy as np
import torch
import torch.distributed as dist

from ..core.arrays import Floats
from ..measure.blocks import widest

T = TypeVar("T")


def total(values: Floats, device: torch.device) -> Floats:
    device = torch.device("cpu") if dist.get_backend() == "gloo" else device
    tensor = torch.from_numpy(values.copy()).to(device, widest(torch.empty(0, device=device)))
    dist.all_reduce(tensor)
    return tensor.cpu().numpy().astype(np.float64)


def gather(item: T) -> list[T]:
    items: list[Any] = [None] * dist.get_world_size()
    dist.all_gather_object(items, item)
    return items
