"""Reads and sets the global random generators."""

from __future__ import annotations

import random
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import numpy as np
import torch

RandomState = tuple[Any, ...]


def random_state_reader(device: torch.device) -> Callable[[], RandomState]:
    """A function that reads torch's random state on the host and on `device`. It runs before every batch."""
    on_host = torch.default_generator.clone_state  # cheaper than `get_state`, which makes a tensor
    if device.type == "cpu":
        return lambda: (on_host(),)
    on_device = getattr(torch, device.type).get_rng_state
    return lambda: (on_host(), on_device(device))


def set_random_state(state: RandomState, device: torch.device) -> None:
    torch.default_generator.set_state(state[0].get_state())
    if device.type != "cpu":
        getattr(torch, device.type).set_rng_state(state[1], device)


@contextmanager
def random_state_restored(device: torch.device) -> Iterator[None]:
    """Covers the generators of torch, Python and NumPy."""
    with ExitStack() as undo:
        undo.callback(set_random_state, random_state_reader(device)(), device)
        undo.callback(random.setstate, random.getstate())
        undo.callback(np.random.set_state, np.random.get_state(legacy=False))
        yield
