"""Describes the batches of a Trainer's current step, for a finding and for a capture."""

from __future__ import annotations

import os
from typing import TYPE_CHECKING, Any

from ..core.record import BatchFacts
from ..observe.losses import loss_value
from ..options.schema import Options
from .replay.batches import KeptBatches, nonfinite_field
from .replay.global_state import as_tensors
from .sinks import report_folder

if TYPE_CHECKING:
    import lightning.pytorch as pl


class TrainerBatches:
    """Reads nothing until a gradient is not finite."""

    def __init__(self, trainer: pl.Trainer, kept: KeptBatches, options: Options) -> None:
        self._trainer, self._kept, self._options = trainer, kept, options
        self.global_step = 0
        """When the step began. With several optimizers it has moved on by the time that one fails."""

    def facts(self) -> BatchFacts | None:
        kept, trainer = self._kept, self._trainer
        each = []
        for batch in [kept.at_fault] if kept.at_fault else kept.batches:
            # Lightning has divided it by the batches of the step.
            loss = None if batch.loss is None else loss_value(batch.loss) * trainer.accumulate_grad_batches
            field, rows = nonfinite_field(batch.as_it_came) or ("", ())
            each.append(BatchFacts(trainer.current_epoch, batch.index, loss, field, rows))
        return next((facts for facts in each if facts.is_bad), each[-1] if each else None)

    def for_capture(self) -> dict[str, Any]:
        trainer, device = self._trainer, self._trainer.strategy.root_device
        batches = [
            {"data": batch.as_it_came, "index": batch.index, "random_state": as_tensors(batch.random_state, device)}
            for batch in self._kept.batches
        ]
        position = {"epoch": trainer.current_epoch, "global_step": self.global_step}
        return {"loop": "trainer", "batches": batches, "precision": str(trainer.precision), **position}

    def folder(self) -> str:
        folder = report_folder(self._trainer, self._options)
        return os.path.join(self._trainer.default_root_dir, "gradwatch") if folder is None else folder()
