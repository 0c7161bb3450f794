"""Lets any Trainer run for a few steps on one device, without touching the files of the real run."""

from __future__ import annotations

import logging
import os
import tempfile
import warnings
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any
from unittest.mock import patch

import torch
import torch.distributed as dist

from ..compat import modes
from ..compat import trainer as compat
from ..compat.packages import Callback, package_of
from ..compat.patches import Function, SharedPatch
from ..naming import is_a, text_digest

if TYPE_CHECKING:
    import lightning.pytorch as pl

_LIGHTNINGS_LOGGERS = ("lightning.pytorch", "lightning.fabric", "pytorch_lightning", "lightning_fabric")
_VALIDATION_BATCHES = 16
_LEFT_OUT = ("Checkpoint", "ProgressBar", "ModelSummary", "EarlyStopping", "SaveConfigCallback", "_Monitor")
"""These callbacks would write files, print, or end the fit, and take no part in the training."""
_SHARDING_PRECISIONS = ("FSDPPrecision", "DeepSpeedPrecision")


def takes_part(callback: Any) -> bool:
    return not any(is_a(callback, name) for name in _LEFT_OUT)


def move_to_one_device(trainer: pl.Trainer) -> None:
    """Replace a strategy that would launch processes or shard the model. Call it before the Trainer runs."""
    old, package = trainer.strategy, package_of(trainer)
    precision = old.precision_plugin
    if any(is_a(precision, name) for name in _SHARDING_PRECISIONS):
        settings = {"accelerator": old.root_device.type, "devices": 1, "precision": precision.precision}
        with _quietly():
            precision = package.Trainer(**settings, barebones=True).precision_plugin
    single = package.strategies.SingleDeviceStrategy(old.root_device, old.accelerator, precision_plugin=precision)
    compat.set_strategy(trainer, single)


class Sandbox:
    """A temporary folder, which takes whatever a Trainer would write."""

    def __init__(self, folder: str) -> None:
        self.folder = folder
        self.has_started = False

    def confine(self, trainer: pl.Trainer) -> None:
        """Replace the Trainer's outputs. All else about it stays as it is."""
        package = package_of(trainer)
        # Unlike no logger at all, this one takes whatever the user's code does with `self.logger`.
        folders = {"save_dir": self.folder, "log_dir": self.folder}
        logger = type("TrialLogger", (package.loggers.logger.DummyLogger,), folders)
        trainer.loggers = [logger() for _ in trainer.loggers]
        trainer.profiler = package.profilers.PassThroughProfiler()  # type: ignore[attr-defined]
        compat.set_root_dir(trainer, self.folder)
        trainer.strategy.checkpoint_io = _CheckpointsInside(self, package.plugins.io.TorchCheckpointIO())  # type: ignore[assignment]
        vars(trainer)["save_checkpoint"] = partial(self._save_checkpoint, trainer)
        trainer.callbacks = self._harmless(trainer.callbacks, package)  # type: ignore[attr-defined]

    def prepare_fit(self, trainer: pl.Trainer, module: Any, ours: list[Any]) -> None:
        """Let a confined Trainer stop early, validate briefly, and call `ours` after the user's callbacks."""
        trainer.fit_loop.min_epochs = trainer.fit_loop.epoch_loop.min_steps = None
        limit = trainer.limit_val_batches
        if limit > _VALIDATION_BATCHES or (isinstance(limit, float) and limit == 1):
            trainer.limit_val_batches = _VALIDATION_BATCHES
        trainer.callbacks = [_FirstAndLast(self, ours), *trainer.callbacks, *ours]  # type: ignore[attr-defined]

        def configure_callbacks() -> list[Any]:
            del vars(module)["configure_callbacks"]
            own = module.configure_callbacks() or []
            return list(filter(takes_part, own if isinstance(own, Iterable) else [own]))

        vars(module)["configure_callbacks"] = configure_callbacks

    def holds(self, path: Any) -> bool:
        return Path(path).resolve().is_relative_to(Path(self.folder).resolve())

    def stand_in_for(self, path: Any) -> Any:
        """The file in the sandbox that `torch.save` writes in place of this one.

        Before the fit has started, a new file is left alone, as a data set may be caching itself.
        """
        if not isinstance(path, (str, os.PathLike)) or self.holds(path):
            return path
        if not self.has_started and not os.path.exists(path):
            return path
        return os.path.join(self.folder, f"{text_digest(os.path.abspath(path))}-{os.path.basename(path)}")

    def _harmless(self, callbacks: list[Any], package: Any) -> list[Any]:
        kept = list(filter(takes_part, callbacks))
        # The user's code may ask `trainer.checkpoint_callback` for its folder.
        for saver in [callback for callback in callbacks if is_a(callback, "ModelCheckpoint")][:1]:
            settings = {"monitor": saver.monitor, "mode": saver.mode, "save_top_k": 0}
            kept.append(package.callbacks.ModelCheckpoint(self.folder, **settings))
        return kept

    def _save_checkpoint(self, trainer: pl.Trainer, filepath: Any, *args: Any, **kwargs: Any) -> None:
        """Other checkpoints are not even put together, as `on_save_checkpoint` may write files of its own."""
        if self.holds(filepath):
            package_of(trainer).Trainer.save_checkpoint(trainer, filepath, *args, **kwargs)


class _CheckpointsInside:
    """A `CheckpointIO` that writes and removes only in the sandbox."""

    def __init__(self, sandbox: Sandbox, real: Any) -> None:
        self._sandbox = sandbox
        self._real = real
        self.load_checkpoint = real.load_checkpoint
        self.teardown = real.teardown

    def save_checkpoint(self, checkpoint: dict[str, Any], path: Any, storage_options: Any = None) -> None:
        if self._sandbox.holds(path):
            self._real.save_checkpoint(checkpoint, path)

    def remove_checkpoint(self, path: Any) -> None:
        if self._sandbox.holds(path):
            self._real.remove_checkpoint(path)


class _FirstAndLast(Callback):
    """Tells the sandbox that the fit starts, and keeps the user's hooks from hearing that it ends.

    That is where the final model is saved or uploaded.
    """

    def __init__(self, box: Sandbox, ours: list[Any]) -> None:
        self._box = box
        self._ours = ours

    def on_fit_start(self, trainer: Any, module: Any) -> None:
        self._box.has_started = True

    def on_train_end(self, trainer: Any, module: Any) -> None:
        # Lightning is going through this very list, so what has been called stays in its place.
        position = trainer.callbacks.index(self)
        trainer.callbacks[position + 1 :] = self._ours
        vars(module).update(dict.fromkeys(("on_train_end", "on_fit_end", "teardown"), lambda *args, **kwargs: None))


@contextmanager
def sandbox(*, process_group: torch.device | None = None) -> Iterator[Sandbox]:
    """While it lasts, compiled code runs uncompiled. A script for several ranks gets a `process_group` of one."""
    with ExitStack() as stack:
        box = Sandbox(stack.enter_context(tempfile.TemporaryDirectory()))
        stack.enter_context(_quietly())
        stack.enter_context(modes.eagerly())
        stack.enter_context(_saving_into(box))
        if process_group and dist.is_available() and not dist.is_initialized():
            backend = "nccl" if process_group.type == "cuda" and dist.is_nccl_available() else "gloo"
            dist.init_process_group(backend, store=dist.HashStore(), rank=0, world_size=1)  # type: ignore[attr-defined]
            stack.callback(dist.destroy_process_group)
        yield box


@contextmanager
def _saving_into(box: Sandbox) -> Iterator[None]:
    """A hook may call `torch.save` itself, and load what it has saved."""

    def save(original: Function, obj: Any, f: Any, *args: Any, **kwargs: Any) -> Any:
        return original(obj, box.stand_in_for(f), *args, **kwargs)

    def load(original: Function, f: Any, *args: Any, **kwargs: Any) -> Any:
        stand_in = box.stand_in_for(f)
        return original(stand_in if stand_in is not f and os.path.exists(stand_in) else f, *args, **kwargs)

    replacements: dict[str, Callable[..., Any]] = {"torch.save": save, "torch.load": load}
    with ExitStack() as undo:
        for path, replacement in replacements.items():
            patched = SharedPatch(path, replacement)
            patched.hold(box)
            undo.callback(patched.release, box)
        yield


@contextmanager
def _quietly() -> Iterator[None]:
    """Lightning introduces itself for every Trainer, and `GRADWATCH` would attach itself to each."""
    with ExitStack() as undo, warnings.catch_warnings(), patch.dict(os.environ, GRADWATCH="0"):
        warnings.filterwarnings("ignore", module=r"(lightning|pytorch_lightning|torch)\.")
        for logger in map(logging.getLogger, _LIGHTNINGS_LOGGERS):
            undo.callback(logger.setLevel, logger.level)
            logger.setLevel(max(logging.WARNING, logger.getEffectiveLevel()))
        yield
