"""Picks the outputs for a Trainer."""

from __future__ import annotations

import os
from collections.abc import Callable, Mapping
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np
import torch

from ..compat import trainer as compat
from ..compat.packages import is_a
from ..options.schema import Options
from ..outputs.console import Console
from ..outputs.loggers import CsvSink, LoggerSink
from ..outputs.mlflow import MlflowSink
from ..outputs.report_files import ReportFiles
from ..outputs.scalars import is_summary
from ..outputs.sink import Sink
from ..outputs.status import Status
from ..outputs.tensorboard import TensorBoardSink
from ..outputs.wandb import WandbSink

if TYPE_CHECKING:
    import lightning.pytorch as pl

_SINKS: dict[str, type[LoggerSink]] = {
    "TensorBoardLogger": TensorBoardSink,
    "WandbLogger": WandbSink,
    "MLFlowLogger": MlflowSink,
    "CSVLogger": CsvSink,
}


class CallbackMetrics(Sink):
    """Lets EarlyStopping and ModelCheckpoint monitor the summary values. `self.log` would emit them again and again."""

    name = "trainer.callback_metrics"

    def __init__(self, trainer: pl.Trainer) -> None:
        self._trainer = trainer
        self._last: dict[str, float] = {}

    def scalars(self, values: Mapping[str, float], status: Status) -> None:
        metrics = compat.callback_metrics(self._trainer)
        keys = [key for key in values if is_summary(key) and (values[key] != self._last.get(key) or key not in metrics)]
        self._last.update((key, values[key]) for key in keys)
        numbers = torch.from_numpy(np.array([values[key] for key in keys])).float()
        metrics.update(zip(keys, numbers.unbind(), strict=True))


def sinks_for(trainer: pl.Trainer, options: Options) -> list[Sink]:
    sinks: list[Sink] = [CallbackMetrics(trainer)]
    if trainer.is_global_zero:
        if folder := report_folder(trainer, options):
            sinks.append(ReportFiles(options.report if isinstance(options.report, str) else folder))
        for logger in _loggers(trainer):
            kind = next((kind for name, kind in _SINKS.items() if is_a(logger, name)), LoggerSink)
            sinks.append(kind(logger, options))
    if options.verbose:
        sinks.append(Console(leads=trainer.is_global_zero))
    return sinks


def report_folder(trainer: pl.Trainer, options: Options) -> Callable[[], str] | None:
    """Working out a logger's folder may need its server, so that is left to whoever writes there."""
    if isinstance(options.report, str):
        return partial(str, options.report)
    return partial(_run_folder, trainer, _loggers(trainer)) if options.report and _loggers(trainer) else None


def _loggers(trainer: pl.Trainer) -> list[Any]:
    return [logger for logger in trainer.loggers if not is_a(logger, "DummyLogger")]


def _run_folder(trainer: pl.Trainer, loggers: list[Any]) -> str:
    """Return the folder beside the run's checkpoints. `trainer.log_dir` is a collective, and some loggers share it."""
    for logger in loggers:
        if getattr(logger, "log_dir", None):
            return os.path.join(logger.log_dir, "gradwatch")
    logger = next((logger for logger in loggers if logger.save_dir is not None), loggers[0])
    root = trainer.default_root_dir if logger.save_dir is None else logger.save_dir
    version = logger.version if isinstance(logger.version, str) else f"version_{logger.version}"
    return os.path.join(root, str(logger.name), version, "gradwatch")
