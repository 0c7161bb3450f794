"""What the watcher is told about the training loop that it serves."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any, Protocol

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from .measure.shards import Shards
from .peers import Peers


class Replayer(Protocol):
    device: torch.device

    def obstacle(self) -> str:
        """Why the current step cannot be replayed; empty if it can."""

    def sandbox(self) -> AbstractContextManager[None]:
        """Restores on leaving whatever the replay disturbed."""

    def losses(self) -> Iterator[Tensor]:
        """Compute the loss of each batch of the current step again."""


@dataclass(frozen=True)
class Replicas:
    """How DDP treats the parameters, by id."""

    reduced: frozenset[int]
    independent: frozenset[int]
    """Meant to differ between ranks."""
    waits_for_all: bool
    """A reduced parameter without a gradient makes DDP fail."""


@dataclass(frozen=True)
class Run:
    model: nn.Module
    optimizers: Callable[[], Sequence[Optimizer]]
    first_step: int = 0
    log_every: int = 0
    automatic: bool = False
    """Each step has one optimizer step, after backward passes that are all announced."""
    clipped: bool = False
    scaler: Any = None
    replayer: Replayer | None = None
    callers: Sequence[Any] = ()
    """Functions and classes outside the model that may call compiled code during a step."""
    peers: Peers | None = None
    replicas: Replicas | None = None
    shards: Shards | None = None
