"""A test that a LightningModule really trains."""

from __future__ import annotations

import tempfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

from .callbacks import TrialGradWatch
from .checks.not_observed import NOTHING_CHECKED
from .compat import modes
from .compat import trainer as compat
from .compat.modules import without_compiling
from .compat.packages import Callback, package_of
from .engine.options import parse_options, resolve_options
from .findings import Finding, worst_first
from .naming import format_number, is_a
from .nonfinite.copying import QUIET_TRAINER, eager_copy
from .nonfinite.guards import global_state_restored
from .options.values import positive
from .record.facts import Job
from .record.suspicion import A_FEW_STEPS, SHORT_FIT

if TYPE_CHECKING:
    import lightning.pytorch as pl

__all__ = ["assert_trains"]
_BLOWN_UP = 10.0
"""The last few losses are all this many times the first."""
_NOT_SHARED = ("strict", "report", "capture", "skip_nonfinite")
"""A test must fail on a fault and write no file, whatever a team wants of its real runs."""


def assert_trains(
    module: pl.LightningModule,
    dataloader: Any = None,
    *,
    steps: int = 20,
    trainer_options: Mapping[str, Any] | None = None,
    **options: Any,
) -> list[Finding]:
    """Fit a copy of `module` for some steps, and raise `AssertionError` if a fault is open or the loss has blown up.

    Args:
        module: It is left as it is, and no file is written. Compiled code runs uncompiled, and a step
            with a NaN runs twice, to find the line.
        dataloader: Or a LightningDataModule, or None for the module's own. A short one is gone through again.
        steps: With fewer than 20, only proven faults and parameters that never had a gradient count.
        trainer_options: Further arguments for the Trainer, such as `precision`.
        options: Those of `GradWatch`. `strict=True` fails on errors only, and check names on those checks.

    Returns:
        The findings that did not fail the test.
    """
    __tracebackhide__ = True
    module = without_compiling(module)
    if not is_a(module, "LightningModule"):
        raise TypeError(f"assert_trains takes a LightningModule, got {type(module).__name__}; for others, use `watch`")
    strict = options.pop("strict", None)
    fails = parse_options(Job, **{**options, "strict": "warning" if strict is None else strict}).stops_on
    defaults = {"verbose": False, "report": False, "explain": "replay"}
    watch = TrialGradWatch(resolve_options(Job, options, defaults=defaults, not_shared=_NOT_SHARED))
    stop = StopAfter(positive("steps", steps))
    crash = None
    settings = {"max_epochs": steps, **(trainer_options or {})}
    with trial_trainer(module, settings, [*settings.get("callbacks", ()), watch, stop]) as trainer:
        try:
            trainer.fit(eager_copy(module), dataloader)
        except RuntimeError as error:
            crash = error  # such as torch's own, for a loss without a graph
    still_open = (finding for finding in watch.findings if finding.resolved_at is None)
    if faults := worst_first(filter(fails, still_open)):
        raise AssertionError(f"{type(module).__name__} does not train:\n\n" + "\n\n".join(map(str, faults))) from crash
    if crash:
        raise crash
    if failures := watch._results.boundary.failures.values():
        raise AssertionError(f"{type(module).__name__} could not be checked:\n\n" + "\n\n".join(map(str, failures)))
    if problem := _of_the_outcome(watch, stop):
        raise AssertionError(f"{type(module).__name__} does not train: {problem}")
    return watch.findings


@contextmanager
def trial_trainer(module: Any, settings: Mapping[str, Any], callbacks: list[Any]) -> Iterator[pl.Trainer]:
    """A Trainer for a few steps on one device. It runs compiled code uncompiled, and leaves no file or random state."""
    with tempfile.TemporaryDirectory() as folder, modes.eagerly():
        defaults = {"devices": 1, "max_epochs": SHORT_FIT, "limit_val_batches": 1, "default_root_dir": folder}
        trainer = package_of(module).Trainer(**{**defaults, **QUIET_TRAINER, **settings, "callbacks": callbacks})
        with global_state_restored(trainer.strategy.root_device):
            yield trainer


def _of_the_outcome(watch: TrialGradWatch, stop: StopAfter) -> str:
    if not stop.steps_seen or any(finding.message == NOTHING_CHECKED for finding in watch.findings):
        return "no optimizer step and no gradient was seen"
    losses = [point.mean for point in watch._results.losses if point.count]
    if len(losses) > A_FEW_STEPS and min(losses[-A_FEW_STEPS:]) > _BLOWN_UP * abs(losses[0]) > 0:
        return (
            f"the loss blew up from {format_number(losses[0])} to {format_number(losses[-1])}; "
            "try a lower learning rate, and check the sign of the loss"
        )
    return ""


class StopAfter(Callback):
    """Counts steps as the loss curve does. `max_steps` would count those of every optimizer."""

    def __init__(self, steps: int) -> None:
        self.steps = steps
        self.steps_seen = 0

    def on_train_batch_end(self, trainer: pl.Trainer, pl_module: Any, outputs: Any, batch: Any, batch_idx: int) -> None:
        _, ends_step, _ = compat.position(trainer, batch_idx)
        self.steps_seen += ends_step
        trainer.should_stop |= self.steps_seen >= self.steps
