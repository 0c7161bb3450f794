"""`GRADWATCH=diagnose`: diagnoses a script's first fit in place of running it."""

from __future__ import annotations

import sys
from typing import TYPE_CHECKING, Any, NoReturn

from ..callbacks import monitors_of
from ..compat.modules import without_compiling
from ..findings import Severity
from .diagnosis import Diagnosis

if TYPE_CHECKING:
    import lightning.pytorch as pl

_TAKEN_OVER = ("precision", "gradient_clip_val", "gradient_clip_algorithm", "accumulate_grad_batches", "callbacks")
_LENGTH = ("max_epochs", "max_steps", "limit_train_batches")


def settings_of(trainer: pl.Trainer) -> dict[str, Any]:
    """The arguments for a Trainer that trains as this one does, on its first device."""
    settings = {name: getattr(trainer, name) for name in (*_TAKEN_OVER, *_LENGTH)}
    device = trainer.strategy.root_device if trainer.num_devices == 1 else trainer.strategy.parallel_devices[0]  # type: ignore[attr-defined]
    return {**settings, "accelerator": device.type, "devices": [device.index] if device.type == "cuda" else 1}


def diagnose_and_exit(trainer: pl.Trainer, model: Any, *args: Any, **kwargs: Any) -> NoReturn:
    """Takes the place of `trainer.fit`. The process ends here, so the script's own objects can be used."""
    own = [monitor._options for monitor in monitors_of(trainer)]
    options = {name: [entry for one in own for entry in getattr(one, name)] for name in ("ignore", "frozen")}
    data = dict(zip(("train_dataloaders", "val_dataloaders", "datamodule"), args, strict=False)) | kwargs
    diagnosis = Diagnosis(settings_of(trainer), data, {**options, "strict": False})
    findings = diagnosis.run(without_compiling(model), None)
    sys.exit(int(any(one.severity is not Severity.NOTE and one.resolved_at is None for one in findings)))
