"""Lightning hooks in, watcher events out."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import wraps
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar, Literal, TypeVar, cast

import torch
from torch import Tensor
from torch.optim import Optimizer

from .compat.packages import Callback, join_loaded_packages
from .engine.options import conflict, merge_options, resolve_options
from .engine.redaction import redacted
from .engine.watcher import Watcher
from .errors import WHOLE, Boundary, warn
from .findings import Findings, GradWatchError
from .observe.resume import digest
from .options.schema import OPTIONS, Options, Setting
from .outputs.status import Verdict
from .record.facts import Fact, Job
from .record.stats import Stats
from .record.tables import HasHistory, RunHistory
from .trainer.results import Results
from .trainer.session import Session

if TYPE_CHECKING:
    from lightning.pytorch import LightningModule, Trainer

Hook = TypeVar("Hook", bound=Callable[..., Any])
_HOOKS_INSIDE_THE_STEP = ("on_before_backward", "on_after_backward", "on_before_optimizer_step")


def _contained(hook: Hook) -> Hook:
    """Put a hook behind the boundary, so that a bug of ours in it cannot end the fit."""

    @wraps(hook)
    def contained(self: _Monitor, *args: Any, **kwargs: Any) -> Any:
        try:  # this is `Boundary.run`, without the further call on each of five hooks a step
            return hook(self, *args, **kwargs)
        except GradWatchError:
            raise
        except Exception as error:
            self._results.boundary.fail(WHOLE, error)
            return None

    return cast(Hook, contained)


class _Monitor(HasHistory, Callback):
    """The monitors of one Trainer share one watcher, which the first of them drives."""

    _jobs: ClassVar[tuple[Job, ...]]

    def __init__(
        self,
        *,
        strict: bool | str | Sequence[str] | None = None,
        ignore: str | Sequence[str] = (),
        frozen: str | Sequence[str] = (),
        patience: int | None = None,
        log_every_n_steps: int | None = None,
        check_every_n_steps: int | None = None,
        detail: Literal["total", "layer", "parameter"] | None = None,
        histograms: bool | None = None,
        explain: bool | Literal["replay", "always"] | None = None,
        report: bool | str | Path | None = None,
        verbose: bool | None = None,
        skip_nonfinite: bool | None = None,
        capture: bool | None = None,
        checks: Sequence[Callable[..., Any]] = (),
    ) -> None:
        """An option left at None comes from `GRADWATCH_<OPTION>`, else from `[tool.gradwatch]`, else from its default.

        Args:
            strict: True raises `GradWatchError` on an error, "warning" on warnings too, and check names on those.
            ignore: What to accept: "pooler", "*.bias", "dead_units", "no_grad:pooler", "detached_loss:model.py:42".
            frozen: Names of what must never change, buffers included.
            patience: Steps of its own optimizer before an absence with no proven cause is reported. Defaults to 100.
            log_every_n_steps: How often full statistics are taken and logged. Defaults to the Trainer's value.
            check_every_n_steps: How often the cheap check runs (1). The steps in between do no device work.
            detail: Which statistics are logged: "total", "layer" (the default) or "parameter".
            histograms: Log histograms of gradients and weights to TensorBoard and W&B.
            explain: True (the default) traces a step on suspicion, "always" traces every step, and False never does.
                "replay" is as True, and may run a batch again on a copy, for the line of a NaN or in compiled code.
            report: True (the default) writes reports under the logger's directory; or a folder; or False.
            verbose: False prints nothing.
            skip_nonfinite: Drop an update whose gradient is not finite. It is the one option that changes a run.
            capture: Save the first such step, with its data and weights, for `replay`.
            checks: Your own checks. Each is a function that takes the run and yields a `Flag` for what it finds.
        """
        given = dict(locals())
        self._configure(resolve_options(self._jobs, {name: given[name] for name in (*OPTIONS, "checks")}))

    def _configure(self, options: Options) -> None:
        join_loaded_packages()
        self._options = options
        self._results = Results()
        self._session: Session | None = None

    @property
    def findings(self) -> Findings:
        """Every finding of this run and of the checkpoint that it resumed, in order, resolved ones included."""
        return Findings(filter(self._options.shows, self._results.findings))

    @property
    def stats(self) -> Mapping[str, Stats]:
        """The latest statistics of each trained parameter, by name."""
        return self._results.stats

    @property
    def verdict(self) -> Verdict:
        """The `colour` of the run so far, which is "red", "amber", "green" or "grey", and the `text` that says why."""
        return self._results.verdict

    def _run_history(self) -> RunHistory:
        return self._results.history

    def __getstate__(self) -> dict[str, Any]:
        # Lightning binds the module's `log` methods to each callback, and they would drag the model along.
        bound = ("log", "log_dict", *_HOOKS_INSIDE_THE_STEP)
        kept = {name: value for name, value in vars(self).items() if name not in bound}
        return {**kept, "_session": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        join_loaded_packages()  # this may be a new process
        vars(self).update(state)

    def state_dict(self) -> dict[str, Any]:
        return self._results.boundary.run("saving the state", lambda: redacted(self._results.state())) or {}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self._results.boundary.run("restoring the state", self._results.load_checkpoint, state_dict)

    def on_load_checkpoint(self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]) -> None:
        self._results.is_evaluating = trainer.state.fn != "fit"
        # The module has edited the checkpoint by now, and what it has changed on purpose is no mismatch.
        if Fact.RESUME in self._options.facts and trainer.state.fn == "fit":
            self._results.loaded = self._results.boundary.run("restoring the state", digest, checkpoint)

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        if clash := self._prepare(trainer, stage):
            raise ValueError(clash)

    @_contained
    def on_fit_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self is next(iter(monitors_of(trainer)), None):
            self._session = Session(trainer, self, self._results.boundary)

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if session := self._session:
            self._start(trainer, session)
            refusal, complaints = session.boundary.run(WHOLE, session.objections) or ("", ())
            if refusal:
                raise ValueError(refusal)
            session.boundary.run(WHOLE, session.agree)
            for complaint in complaints:
                warnings.warn(complaint, stacklevel=1)

    @_contained
    def on_train_epoch_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self._session:
            self._session.epoch_starts()

    @_contained
    def on_train_batch_start(self, trainer: Trainer, pl_module: LightningModule, batch: Any, batch_idx: int) -> None:
        if self._session:
            self._session.batch_starts(batch, batch_idx)

    @_contained
    def on_before_backward(self, trainer: Trainer, pl_module: LightningModule, loss: Tensor) -> None:
        if self._session:
            self._session.before_backward(loss)

    @_contained
    def on_after_backward(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self._session and self._session.watcher and self._session.watcher.run.automatic:
            self._session.watcher.after_backward()

    @_contained
    def on_before_optimizer_step(self, trainer: Trainer, pl_module: LightningModule, optimizer: Optimizer) -> None:
        if self._session and self._session.watcher:
            self._session.watcher.before_clipping(optimizer)

    @_contained
    def on_train_batch_end(
        self, trainer: Trainer, pl_module: LightningModule, outputs: Any, batch: Any, batch_idx: int
    ) -> None:
        if self._session:
            self._session.batch_ends(outputs, batch_idx)

    @_contained
    def on_train_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self._session:
            self._session.epoch_ends()

    @_contained
    def on_validation_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self._session:
            self._session.validation_starts()

    @_contained
    def on_validation_batch_start(
        self, trainer: Trainer, pl_module: LightningModule, batch: Any, batch_idx: int, dataloader_idx: int = 0
    ) -> None:
        if self._session and self._session.watcher:
            self._session.watcher.validation_batch_starts(batch, dataloader_idx)

    @_contained
    def on_validation_batch_end(
        self, trainer: Trainer, pl_module: LightningModule, outputs: Any, *args: Any, **kwargs: Any
    ) -> None:
        if self._session and self._session.watcher:
            self._session.watcher.validation_batch_ends(outputs.get("loss") if type(outputs) is dict else outputs)

    @_contained
    def on_validation_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self._session:
            self._session.validation_batches_end()

    @_contained
    def on_validation_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self._session:
            self._session.validation_ends()

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if session := self._session:
            session.boundary.run(WHOLE, session.pass_on_what_the_epoch_has_logged)
        self._close(failed=False)

    def on_fit_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._close(failed=False)  # a fit with nothing left to do never starts to train

    def on_exception(self, trainer: Trainer, pl_module: LightningModule, exception: BaseException) -> None:
        self._close(failed=True, cause=exception)

    @_contained
    def _prepare(self, trainer: Trainer, stage: str) -> str:
        """Returns what is wrong with the Trainer's monitors, if anything."""
        if stage == "fit":
            self._close(failed=True)  # an earlier fit may have ended without a word
            self._results.boundary = Boundary()
        for monitor in monitors_of(trainer):
            if isinstance(monitor, EnvironmentGradWatch):
                monitor.give_way(trainer)
        if self in monitors_of(trainer):
            for other in monitors_of(trainer):
                if other is not self and (both := [job.value for job in self._jobs if job in other._jobs]):
                    jobs = " and the ".join(both)
                    return (
                        f"{type(self).__name__} and {type(other).__name__} would both run the {jobs}. "
                        "Use GradWatch alone, or GradStatsMonitor, GradHealthMonitor and ParamChangeMonitor once each."
                    )
        return conflict([monitor._options for monitor in monitors_of(trainer)]) if stage == "fit" else ""

    @_contained
    def _start(self, trainer: Trainer, session: Session) -> None:
        monitors = monitors_of(trainer)
        session.start(merge_options([m._options for m in monitors]), [m._results for m in monitors])
        if session.exposed:
            for name in _HOOKS_INSIDE_THE_STEP:
                setattr(self, name, torch.compiler.disable(getattr(self, name)))

    @_contained
    def _close(self, *, failed: bool, cause: BaseException | None = None) -> None:
        session = self._session
        self._session = None
        for name in _HOOKS_INSIDE_THE_STEP:
            vars(self).pop(name, None)
        if session:
            try:
                session.finish(failed=failed, cause=cause)
            finally:
                session.detach(failed=failed)


def monitors_of(trainer: Trainer) -> list[_Monitor]:
    return [callback for callback in trainer.callbacks if isinstance(callback, _Monitor)]  # type: ignore[attr-defined]


class GradWatch(_Monitor):
    """Logs gradient statistics, and reports the parameters that do not learn or that change when they should not."""

    _jobs = tuple(Job)


class GradStatsMonitor(_Monitor):
    """Logs gradient statistics, and checks nothing."""

    _jobs = (Job.STATISTICS,)


class GradHealthMonitor(_Monitor):
    """Reports gradients that are missing, non-finite, stale or of the wrong size, and slips in the loss or the mode."""

    _jobs = (Job.HEALTH,)


class ParamChangeMonitor(_Monitor):
    """Reports parameters that move when or as they should not, and faults in the schedule or a resume."""

    _jobs = (Job.CHANGE,)


class EnvironmentGradWatch(GradWatch):
    """What `GRADWATCH=1` attaches. It gives way to any monitor that the script has itself."""

    def __init__(self, strict: Setting | None = None) -> None:
        """`strict` is what the variable itself asks for."""
        options = resolve_options(Job, {"strict": strict and strict.value})
        self._variable = strict.source if strict else ""
        self._configure(replace(options, sources={**options.sources, "strict": strict.source}) if strict else options)

    def give_way(self, trainer: Trainer) -> None:
        own = [monitor for monitor in monitors_of(trainer) if not isinstance(monitor, EnvironmentGradWatch)]
        if not own:
            return
        trainer.callbacks = [other for other in trainer.callbacks if other is not self]  # type: ignore[attr-defined]
        options, asked = merge_options([monitor._options for monitor in own]), self._options.stop_at
        is_as_strict = all(
            check in options.stop_at and options.stop_at[check].rank <= asked[check].rank for check in asked
        )
        if self._variable and not is_as_strict and not options.is_trial and trainer.is_global_zero:
            warn(
                f"{self._variable} has no effect, because the script's own {type(own[0]).__name__} takes its place. "
                f"Set GRADWATCH_STRICT={'warning' if self._options.strict == 'warning' else 1} "
                "instead, which holds for every callback that is not passed `strict`."
            )


class TrialGradWatch(GradWatch):
    """The callback that `assert_trains`, `diagnose` and `replay` use for their few steps, with options of their own."""

    def __init__(self, options: Options) -> None:
        self._configure(replace(options, is_trial=True, runs_eagerly=True))
        self.watcher: Watcher | None = None

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        super().on_train_start(trainer, pl_module)
        self.watcher = self._session.watcher if self._session else None
