"""One watched fit: sets a watcher up for a Trainer, and tells it where each batch stands."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import lightning.pytorch as pl
import torch

from .. import compat
from ..observe.steps import Shield, StepHooks
from ..options import Options
from ..run import Run
from ..topology import Topology
from ..trace.compiled import runs_compiled_code
from ..watcher import Watcher
from .replayer import TrainerReplayer
from .sinks import WhenOver, sinks_for


class Session:
    def __init__(
        self, trainer: pl.Trainer, options: Options, topology: Topology, when_over: Callable[[], None]
    ) -> None:
        module = trainer.lightning_module
        replayable = module.automatic_optimization and trainer.world_size == 1 and topology.peers is None
        wanted = options.explain is True and "nonfinite_grad" in options.checks
        self._replayer = TrainerReplayer(trainer) if replayable and wanted else None
        run = Run(
            model=module,
            optimizers=lambda: trainer.optimizers,
            first_step=compat.loss_step(trainer),
            log_every=trainer.log_every_n_steps,  # type: ignore[attr-defined]
            automatic=module.automatic_optimization,
            clipped=bool(trainer.gradient_clip_val),
            scaler=getattr(trainer.precision_plugin, "scaler", None),
            replayer=self._replayer,
            callers=[type(callback) for callback in trainer.callbacks],  # type: ignore[attr-defined]
            **topology._asdict(),
        )
        self.watcher = Watcher(run, options, [WhenOver(when_over), *sinks_for(trainer, options)])
        self.exposed = not run.automatic or runs_compiled_code(module, [*run.callers, *_step_functions(trainer)])
        """Hooks may fire inside compiled code. Shielding them from it costs time on every step."""
        shield: Shield = torch.compiler.disable if self.exposed else lambda function: function
        self._hooks = StepHooks(self.watcher.before_update, self.watcher.after_update, shield)
        self._ends_step = True
        self._max_steps, self._global_step, self._stride = trainer.max_steps, trainer.global_step, 1

    def batch_starts(self, trainer: pl.Trainer, batch: Any, batch_idx: int) -> None:
        self._hooks.open.clear()
        if self._replayer:
            if self._ends_step:
                self._replayer.batches.clear()
            self._replayer.remember(batch, batch_idx)
        step, self._ends_step, ends_epoch = compat.position(trainer, batch_idx)
        ends_fit = ends_epoch and trainer.current_epoch + 1 == trainer.max_epochs
        if self._max_steps > 0:  # it counts the steps of all optimizers
            self._stride = trainer.global_step - self._global_step or self._stride
            self._global_step = trainer.global_step
            ends_fit |= self._global_step + self._stride >= self._max_steps
        self.watcher.begin(step, ends_step=self._ends_step, ends_epoch=ends_epoch, ends_fit=ends_fit)

    def batch_ends(self) -> None:
        if self._ends_step:
            if self._replayer:
                self._replayer.batches.clear()
            self.watcher.end()

    def close(self, *, failed: bool) -> None:
        self._hooks.remove()
        self.watcher.finish(failed=failed)


def _step_functions(trainer: pl.Trainer) -> list[Any]:
    return [function for optimizer in trainer.optimizers for function in (optimizer.step, type(optimizer))]
