"""Runs a batch once more under the tracer, and puts back everything that this disturbs."""

from __future__ import annotations

import random
import warnings
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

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
def leaving_no_mark(model: nn.Module, device: torch.device) -> Iterator[None]:
    """Start the block without gradients. Afterwards restore those, random state, buffers, metrics and attributes."""
    with ExitStack() as undo, warnings.catch_warnings():
        warnings.simplefilter("ignore")
        undo.callback(set_random_state, random_state_reader(device)(), device)
        undo.callback(random.setstate, random.getstate())
        undo.callback(np.random.set_state, np.random.get_state())
        seen: set[int] = set()
        for module in model.modules():
            _remember(vars(module), undo, seen, depth=3)
        for buffer in model.buffers():  # TorchScript keeps them out of `vars`
            _remember(buffer, undo, seen, depth=0)
        for param in model.parameters():
            undo.callback(setattr, param, "grad", param.grad)
            param.grad = None
        yield


def _remember(value: Any, undo: ExitStack, seen: set[int], depth: int) -> None:
    if id(value) in seen or isinstance(value, (nn.Parameter, nn.Module)):
        return
    seen.add(id(value))
    if isinstance(value, Tensor):
        if value.layout is torch.strided and value.is_leaf and not value.is_inference():
            undo.callback(_restore_values, value, value.detach().clone())
    elif isinstance(value, torch.Generator):
        undo.callback(value.set_state, value.get_state())
    elif isinstance(value, random.Random):
        undo.callback(value.setstate, value.getstate())
    elif isinstance(value, np.random.Generator):
        undo.callback(setattr, value.bit_generator, "state", value.bit_generator.state)
    elif isinstance(value, (dict, list, set, deque)):
        contents = dict(value) if isinstance(value, dict) else list(value)
        undo.callback(_restore_contents, value, contents)
        if depth:
            for item in contents.values() if isinstance(contents, dict) else contents:
                _remember(item, undo, seen, depth - 1)


def _restore_values(tensor: Tensor, values: Tensor) -> None:
    if tensor.shape != values.shape or tensor.dtype != values.dtype:
        tensor.data = values
    elif not torch.equal(tensor, values):
        tensor.data.copy_(values)


def _restore_contents(container: Any, contents: Any) -> None:
    current = list(container.items()) if isinstance(container, dict) else [(None, item) for item in container]
    before = list(contents.items()) if isinstance(contents, dict) else [(None, item) for item in contents]
    if len(current) != len(before) or any(
        a[0] != b[0] or a[1] is not b[1] for a, b in zip(current, before, strict=True)
    ):
        container.clear()
        (container.update if isinstance(container, (dict, set)) else container.extend)(contents)
