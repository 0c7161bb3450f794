"""Lightning hooks in, watcher events out."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, ClassVar, Literal

import lightning.pytorch as pl
import torch
from torch import Tensor
from torch.optim import Optimizer

from . import compat
from .catalogue import CHANGE, HEALTH, STATISTICS
from .findings import Finding
from .integration.results import Results
from .integration.session import Session
from .measure.statistics import Stats
from .options import Options
from .topology import Topology, detect
from .wording import internal_error

_HOOKS_INSIDE_THE_STEP = ("on_before_backward", "on_after_backward", "on_before_optimizer_step")


class _Monitor(compat.Callback):
    """The monitors of one Trainer share one watcher, which the first of them drives."""

    _jobs: ClassVar[tuple[str, ...]]

    def __init__(
        self,
        *,
        strict: bool | str | Sequence[str] = False,
        ignore: str | Sequence[str] = (),
        frozen: str | Sequence[str] = (),
        patience: int = 100,
        log_every_n_steps: int | None = None,
        check_every_n_steps: int = 1,
        detail: Literal["total", "layer", "parameter"] = "layer",
        histograms: bool = False,
        explain: bool | Literal["always"] = True,
        report: bool | str | Path = True,
        verbose: bool = True,
    ) -> None:
        """
        Args:
            strict: True raises `GradWatchError` on an error, "warning" on warnings too, and check names on those.
            ignore: What to accept: "pooler", "*.bias", "dead_units", "no_grad:pooler", "detached_loss:model.py:42".
            frozen: Names of what must never change, buffers included.
            patience: Steps of its own optimizer before an absence with no proven cause is reported.
            log_every_n_steps: How often full statistics are taken and logged. Defaults to the Trainer's value.
            check_every_n_steps: How often the cheap check runs. The steps in between do no device work.
            detail: Which statistics are logged: "total", "layer" or "parameter".
            histograms: Log histograms of gradients and weights to TensorBoard and W&B.
            explain: True traces a step on suspicion, "always" traces every step, slowly, and False never does.
            report: True writes reports under the logger's directory; or a folder; or False.
            verbose: False prints nothing.
        """
        self._options = Options.parse(
            self._jobs,
            strict=strict,
            ignore=ignore,
            frozen=frozen,
            patience=patience,
            log_every_n_steps=log_every_n_steps,
            check_every_n_steps=check_every_n_steps,
            detail=detail,
            histograms=histograms,
            explain=explain,
            report=report,
            verbose=verbose,
        )
        self._results = Results()
        self._topology = Topology()
        self._session: Session | None = None

    @property
    def findings(self) -> list[Finding]:
        """Every finding of this run and of the checkpoint that it resumed, in order, resolved ones included."""
        return [finding for finding in self._results.findings if finding.check in self._options.patience]

    @property
    def stats(self) -> Mapping[str, Stats]:
        """The latest statistics of each trained parameter, by name."""
        return self._results.stats

    def __getstate__(self) -> dict[str, Any]:
        # Lightning binds the module's `log` methods to each callback, and they would drag the model along.
        kept = {
            name: value
            for name, value in vars(self).items()
            if name not in ("log", "log_dict", *_HOOKS_INSIDE_THE_STEP)
        }
        return {**kept, "_session": None, "_topology": Topology()}

    def state_dict(self) -> dict[str, Any]:
        return self._results.state()

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self._results.load(state_dict)

    def setup(self, trainer: pl.Trainer, pl_module: pl.LightningModule, stage: str) -> None:
        monitors = _monitors(trainer)
        if not all(isinstance(monitor, EnvironmentGradWatch) for monitor in monitors):
            kept = [c for c in trainer.callbacks if not isinstance(c, EnvironmentGradWatch)]  # type: ignore[attr-defined]
            trainer.callbacks = kept  # type: ignore[attr-defined]
        for other in _monitors(trainer) if self in _monitors(trainer) else ():
            if other is not self and (both := [job for job in self._jobs if job in other._jobs]):
                raise ValueError(
                    f"{type(self).__name__} and {type(other).__name__} would both run the {' and the '.join(both)}. "
                    "Use GradWatch alone, or GradStatsMonitor, GradHealthMonitor and ParamChangeMonitor once each."
                )

    def on_fit_start(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        independent = compat.averages_only_now_and_then(trainer)
        self._topology = detect(trainer.model or pl_module, trainer.strategy.root_device, independent=independent)

    def on_train_start(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        monitors = _monitors(trainer)
        if self is not monitors[0]:
            return
        results = [monitor._results for monitor in monitors]
        post = compat.runs_in_child_process(trainer) and trainer.is_global_zero

        def hand_over() -> None:
            for result in results:
                result.detach(post=post)

        try:
            self._session = Session(trainer, Options.merge([m._options for m in monitors]), self._topology, hand_over)
        except Warning:  # the user has made warnings fatal
            raise
        except Exception as error:
            self._results.could_not_start(internal_error("GradWatch", error, compat.loss_step(trainer)))
            return
        Results.attach(results, self._session.watcher, resumed=trainer.ckpt_path is not None)
        for name in _HOOKS_INSIDE_THE_STEP if self._session.exposed else ():
            setattr(self, name, torch.compiler.disable(getattr(self, name)))

    def on_train_batch_start(
        self, trainer: pl.Trainer, pl_module: pl.LightningModule, batch: Any, batch_idx: int
    ) -> None:
        if self._session:
            self._session.batch_starts(trainer, batch, batch_idx)

    def on_before_backward(self, trainer: pl.Trainer, pl_module: pl.LightningModule, loss: Tensor) -> None:
        if self._session:
            self._session.watcher.before_backward(loss)

    def on_after_backward(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        if self._session:
            self._session.watcher.after_backward()

    def on_before_optimizer_step(
        self, trainer: pl.Trainer, pl_module: pl.LightningModule, optimizer: Optimizer
    ) -> None:
        if self._session:
            self._session.watcher.announce(optimizer)

    def on_train_batch_end(
        self, trainer: pl.Trainer, pl_module: pl.LightningModule, outputs: Any, batch: Any, batch_idx: int
    ) -> None:
        if self._session:
            self._session.batch_ends()

    def on_validation_batch_start(self, *args: Any, **kwargs: Any) -> None:
        if self._session:
            self._session.watcher.pause()

    def on_validation_epoch_end(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        if self._session:
            self._session.watcher.resume()

    def on_train_end(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        self._close(failed=False)

    def on_exception(self, trainer: pl.Trainer, pl_module: pl.LightningModule, exception: BaseException) -> None:
        self._close(failed=True)

    def _close(self, *, failed: bool) -> None:
        session, self._session, self._topology = self._session, None, Topology()
        for name in _HOOKS_INSIDE_THE_STEP:
            vars(self).pop(name, None)
        if session:
            session.close(failed=failed)


def _monitors(trainer: pl.Trainer) -> list[_Monitor]:
    return [callback for callback in trainer.callbacks if isinstance(callback, _Monitor)]  # type: ignore[attr-defined]


class GradWatch(_Monitor):
    """Logs gradient statistics, and reports the parameters that do not learn or that change when they should not."""

    _jobs = (STATISTICS, HEALTH, CHANGE)


class GradStatsMonitor(_Monitor):
    """Logs gradient statistics, and checks nothing."""

    _jobs = (STATISTICS,)


class GradHealthMonitor(_Monitor):
    """Reports gradients that are missing, zero, non-finite, erased, stale, vanishing or exploding."""

    _jobs = (HEALTH,)


class ParamChangeMonitor(_Monitor):
    """Reports parameters that should move and do not, and those that move and should not."""

    _jobs = (CHANGE,)


class EnvironmentGradWatch(GradWatch):
    """What `GRADWATCH=1` attaches. It gives way to any monitor that the script has itself."""
