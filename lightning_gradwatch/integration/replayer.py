"""Keeps the batches of the current step, so that they can be run once more."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager
from typing import Any

import lightning.pytorch as pl
from lightning_utilities.core.apply_func import apply_to_collection
from torch import Tensor

from .. import compat
from ..trace.replay import RandomState, random_state_reader, set_random_state

_MOST_BATCHES = 8
"""Keeping a long accumulation window alive would cost memory."""


class TrainerReplayer:
    def __init__(self, trainer: pl.Trainer) -> None:
        self.device = trainer.strategy.root_device
        self.batches: list[tuple[Any, int, RandomState]] = []
        self._trainer = trainer
        self._random_state = random_state_reader(self.device)

    def remember(self, batch: Any, batch_idx: int) -> None:
        if self._trainer.accumulate_grad_batches <= _MOST_BATCHES:
            self.batches.append((batch, batch_idx, self._random_state()))

    def obstacle(self) -> str:
        if not self.batches:
            return f"a step has more than {_MOST_BATCHES} batches"
        return "the step fetches its own data" if compat.step_fetches_its_data(self._trainer) else ""

    def sandbox(self) -> AbstractContextManager[None]:
        return compat.logging_muted(self._trainer)

    def losses(self) -> Iterator[Tensor]:
        for batch, batch_idx, random_state in self.batches:
            set_random_state(random_state, self.device)
            output = compat.training_step(self._trainer, _copy(batch), batch_idx)
            loss = output.get("loss") if isinstance(output, Mapping) else output
            if loss is not None:
                yield loss


def _copy(batch: Any) -> Any:
    """The step may write to its batch, which may be a view of the data set."""
    return apply_to_collection(
        batch, Tensor, lambda t: t.detach().clone().requires_grad_(t.requires_grad), allow_frozen=True
    )
