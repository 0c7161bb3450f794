"""Searches a model's plain attributes for tensors and optimizers that it does not register."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from torch import Tensor, nn
from torch.optim import Optimizer

from ..compat.modules import plain_attributes, unwrapped
from ..measure.walk import walk

_DEPTH = 3


def hidden_in(model: nn.Module) -> Iterator[tuple[str, Any, bool]]:
    """Yield the path, the tensor or optimizer, and whether it belongs to a module in eval mode."""
    modules = dict(model.named_modules())
    seen = set(map(id, modules.values()))
    for path, module in modules.items():
        prefix = unwrapped(path)
        for name, value in plain_attributes(module).items():
            if value is None or type(value) in (bool, int, float, str):  # as nearly all are
                continue
            for where, leaf in walk(value, f"{prefix}.{name}" if prefix else name, depth=_DEPTH, seen=seen):
                if issubclass(type(leaf), (Tensor, Optimizer)):
                    yield where, leaf, False
                elif issubclass(type(leaf), nn.Module):
                    yield from ((f"{where}.{own}", param, not leaf.training) for own, param in leaf.named_parameters())
