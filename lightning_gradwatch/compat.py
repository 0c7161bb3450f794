"""Serves both Lightning packages, and holds every private attribute of theirs that is read."""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Iterator
from contextlib import contextmanager
from importlib import import_module
from importlib.util import find_spec
from typing import TYPE_CHECKING, Any

import lightning.pytorch as pl
from lightning.pytorch.loggers.logger import DummyLogger

if TYPE_CHECKING or find_spec("pytorch_lightning") is None:
    Callback = pl.Callback
else:

    class Callback(pl.Callback, import_module("pytorch_lightning").Callback):
        """Either package's Trainer and CLI take it for one of their own."""


def is_a(value: object, class_name: str) -> bool:
    """`isinstance` for a class that both packages define."""
    return any(base.__name__ == class_name for base in type(value).__mro__)


def loss_step(trainer: pl.Trainer) -> int:
    """The x-axis of the loss curve. `global_step` runs faster with several optimizers, and stalls with raw ones."""
    return trainer.fit_loop.epoch_loop._batches_that_stepped


def position(trainer: pl.Trainer, batch_idx: int) -> tuple[int, bool, bool]:
    """A batch's step, and whether it ends that step and the epoch. It runs on every batch, so it avoids properties."""
    loop = trainer.fit_loop.epoch_loop
    ends_epoch = loop.batch_progress.is_last_batch or batch_idx + 1 >= trainer.fit_loop.max_batches
    return loop._batches_that_stepped, trainer.accumulate_grad_batches == 1 or not loop._should_accumulate(), ends_epoch


def averages_only_now_and_then(trainer: pl.Trainer) -> bool:
    """Whether DDP runs post-local SGD, under which the ranks are meant to drift apart."""
    return is_a(getattr(trainer.strategy, "_ddp_comm_state", None), "PostLocalSGDState")


def runs_in_child_process(trainer: pl.Trainer) -> bool:
    return is_a(trainer.strategy.launcher, "_MultiProcessingLauncher")


def step_fetches_its_data(trainer: pl.Trainer) -> bool:
    return is_a(trainer.fit_loop._data_fetcher, "_DataLoaderIterDataFetcher")


def training_step(trainer: pl.Trainer, batch: Any, batch_idx: int) -> Any:
    kwargs = trainer.fit_loop.epoch_loop._build_kwargs(OrderedDict(), batch, batch_idx)
    return trainer.strategy.training_step(*kwargs.values())


@contextmanager
def logging_muted(trainer: pl.Trainer) -> Iterator[None]:
    """Let a training step log into the void."""
    loop, module = trainer.fit_loop.epoch_loop, trainer.lightning_module
    before = loop._results, trainer._loggers, module._current_fx_name
    loop._results, module._current_fx_name = type(loop._results)(training=True), "training_step"
    trainer._loggers = [DummyLogger()] if trainer.loggers else []
    try:
        yield
    finally:
        loop._results, trainer._loggers, module._current_fx_name = before
