"""`diagnose`: a short watched fit, and then the experiments."""

from __future__ import annotations

import inspect
import logging
import os
import sys
import warnings
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from copy import copy, deepcopy
from dataclasses import replace
from functools import partial
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any
from unittest.mock import patch

import torch
from torch import nn
from tqdm import tqdm

from ..callbacks import TrialGradWatch
from ..checks import LABEL_LEAK, WRONG_GRADIENT
from ..checks.batch_mixing import BatchMixing
from ..checks.not_observed import NotObserved
from ..checks.resume_mismatch import ResumeMismatch
from ..checks.update_size import UpdateSize
from ..compat import trainer as compat
from ..compat.modules import without_compiling
from ..compat.packages import Callback, package_of
from ..compat.tensors import without_function_modes
from ..engine.options import resolve_options
from ..engine.watcher import Watcher
from ..errors import no_warnings
from ..findings import Finding, Findings, GradWatchError, Severity, printable
from ..ledger.entry import Entry, State
from ..ledger.wording import Wording
from ..naming import is_a
from ..nonfinite.copying import QUIET_TRAINER, eager_copy
from ..nonfinite.guards import global_state_restored
from ..outputs.selection import sinks_for
from ..record.facts import Job
from ..record.suspicion import SHORT_FIT, Confidence, Suspicion
from ..testing import StopAfter, trial_trainer
from ..trainer.schedule import schedule_of
from . import batch_mixing, label_leak, resume_mismatch, terms, update_size, wrong_gradient
from .batch import Batch
from .bench import Bench, NotRun

if TYPE_CHECKING:
    import lightning.pytorch as pl

_TITLES = {
    LABEL_LEAK: "change one time step",
    BatchMixing.name: "replace and reorder samples",
    UpdateSize.name: "fit one batch",
    WRONG_GRADIENT: "finite differences",
    ResumeMismatch.name: "save, load and go on",
}
_LEFT_OUT = ("Checkpoint", "ProgressBar", "ModelSummary", "EarlyStopping", "SaveConfigCallback", "_Monitor")
"""These callbacks would write files, print, or end the fit, and take no part in the training."""


def diagnose(
    module: pl.LightningModule | Callable[[], pl.LightningModule],
    dataloader: Any = None,
    *,
    trainer_options: Mapping[str, Any] | None = None,
    **options: Any,
) -> Findings:
    """Watch a copy of `module` for 20 steps, and then look by experiment for the faults that watching cannot see.

    Args:
        module: It is left as it is. Saving and loading is tested only if this is a function that builds a module.
        dataloader: Or a LightningDataModule, or None for the module's own.
        trainer_options: Further arguments for the Trainer, such as `gradient_clip_val`. Its callbacks are copied.
        options: Those of `GradWatch`. `strict` raises once all experiments have run.

    Returns:
        The findings of the fit and of the experiments. A `not_observed` note lists the experiments that did not run.
    """
    with global_state_restored(torch.device("cpu")), ExitStack() as undo:
        if generator := getattr(dataloader, "generator", None):
            undo.callback(generator.set_state, generator.get_state())
        first, build = _modules(module)
        data = copy(dataloader) if is_a(dataloader, "LightningDataModule") else dataloader
        return Diagnosis(trainer_options or {}, options, copies_callbacks=True).run(
            first, build, {"train_dataloaders": data}
        )


def _modules(given: Any) -> tuple[Any, Callable[[], Any] | None]:
    """Return a module that may be trained, and a function that builds further ones."""
    is_function = callable(given) and not isinstance(given, nn.Module)
    first = without_compiling(given() if is_function else given)
    if not is_a(first, "LightningModule"):
        raise TypeError(f"diagnose takes a LightningModule or a function that builds one, got {type(first).__name__}")
    if is_function and {*map(id, first.parameters())}.isdisjoint(map(id, given().parameters())):
        return first, lambda: without_compiling(given())
    try:  # a function may hand out the user's own layers
        return eager_copy(first), (lambda: eager_copy(without_compiling(given()))) if is_function else None
    except (TypeError, RuntimeError) as error:
        raise TypeError(
            f"the module cannot be copied ({error}), so pass `diagnose` a function that builds one"
        ) from error


class Diagnosis(Callback):
    """The last callback of the watched fit. It keeps the first batch, and experiments once the watcher is off."""

    def __init__(self, settings: Mapping[str, Any], options: Mapping[str, Any], *, copies_callbacks: bool) -> None:
        self._settings, self._copies_callbacks = settings, copies_callbacks
        not_shared = ("capture", "skip_nonfinite")
        self._options = resolve_options(Job, options, defaults={"explain": "replay"}, not_shared=not_shared)
        self._watch = TrialGradWatch(replace(self._options, stop_at={}, report=False, verbose=False))
        self._batch: Batch | None = None
        self._start: update_size.Start | None = None
        self._results: dict[str, Suspicion | str | NotRun] = {}
        self._table = ""

    def run(self, module: Any, build: Callable[[], Any] | None, data: Mapping[str, Any]) -> Findings:
        fit, crash = partial(self._fit, data), None
        with (
            _quietly(),
            tqdm(
                total=SHORT_FIT + len(_TITLES), desc="GradWatch", leave=False, disable=not self._options.verbose
            ) as self._bar,
        ):
            try:
                fit(module, [self._watch, StopAfter(SHORT_FIT), self], None)
            except RuntimeError as error:
                crash = error  # such as torch's own, for a loss without a graph
            watcher = self._watch.watcher
            if watcher is None or self._batch is None or (crash and not watcher.ledger.open_faults()):
                raise crash or ValueError("diagnose got no batch: the training data is empty")
            if not crash:
                accumulates = self._settings.get("accumulate_grad_batches", 1)
                self._attempt(ResumeMismatch.name, resume_mismatch.run, build, fit, self._batch, accumulates)
        return self._conclude(watcher, failed=crash is not None)

    def on_train_batch_start(self, trainer: pl.Trainer, module: Any, batch: Any, batch_idx: int) -> None:
        if self._batch is None:
            with without_function_modes():  # the watcher traces this step
                self._batch = Batch.of(batch, trainer.train_dataloader)
        self._bar.update(min(SHORT_FIT, compat.loss_step(trainer) + 1) - self._bar.n)

    def on_before_optimizer_step(self, trainer: pl.Trainer, module: Any, optimizer: Any) -> None:
        if module.automatic_optimization:
            with without_function_modes():
                self._start = self._start or update_size.Start(trainer)
                self._start.note_rates(trainer)

    def on_train_end(self, trainer: pl.Trainer, module: Any) -> None:
        batch, watcher = self._batch, self._watch.watcher
        if batch is None or watcher is None:
            return
        if any(param.dtype in (torch.float16, torch.bfloat16) for param in module.parameters()):
            module.float()  # the rounding of 16 bits would hide a small leak
            batch = batch.changed({path: t.float() for path, t in batch.fields.items() if t.is_floating_point()})
        bench = Bench(trainer, batch, watcher.live.registry.tensors)
        self._attempt(LABEL_LEAK, label_leak.run, bench)
        self._attempt(BatchMixing.name, batch_mixing.run, bench)
        with suppress(Exception), no_warnings():  # the experiments say what keeps the step from running
            self._table = terms.table(bench)
        is_planned = self._settings.keys() & {"max_epochs", "max_steps"}
        planned = schedule_of(trainer, is_trial=True).steps if is_planned else 0
        self._attempt(UpdateSize.name, update_size.run, bench, self._start, max(planned or 0, trainer.max_steps))
        self._start = None
        self._attempt(WRONG_GRADIENT, wrong_gradient.run, bench)
        module.zero_grad()

    def _fit(self, data: Mapping[str, Any], module: Any, callbacks: list[Any], resume: str | None, **more: Any) -> None:
        given = self._settings.get("callbacks") or []
        given = [
            one
            for one in (given if isinstance(given, list) else [given])
            if not any(is_a(one, name) for name in _LEFT_OUT)
        ]
        # Unlike no logger at all, this one takes whatever the user's code does with `self.logger`.
        settings = {
            **self._settings,
            **QUIET_TRAINER,
            "logger": package_of(module).loggers.logger.DummyLogger(),
            **more,
        }
        with trial_trainer(
            module, settings, [*(deepcopy(given) if self._copies_callbacks else given), *callbacks]
        ) as trainer:
            # The checkpoint has just been written here, so whatever it holds may be loaded.
            trusted: Any = (
                {"weights_only": False} if "weights_only" in inspect.signature(trainer.fit).parameters else {}
            )
            trainer.fit(module, **data, **trusted, ckpt_path=resume)

    def _attempt(self, name: str, experiment: Callable[..., Suspicion | str], *args: Any) -> None:
        self._bar.set_postfix_str(_TITLES[name])
        try:
            if any(rule.covers_all(name) for rule in self._options.ignore_rules):
                raise NotRun("`ignore` lists it")
            with no_warnings():
                self._results[name] = experiment(*args)
        except Exception as error:  # the user's code need not run on a changed batch, or in float64
            logging.getLogger("lightning_gradwatch").debug("%s raised", name, exc_info=error)
            reason = f"it raised {type(error).__name__}: {str(error).partition(chr(10))[0]:.200}"
            self._results[name] = NotRun(str(error) if isinstance(error, NotRun) else reason)
        self._bar.update()

    def _conclude(self, watcher: Watcher, *, failed: bool) -> Findings:
        ledger, options = watcher.ledger, self._options
        step, lines, not_run = watcher.current.number, [], []
        for name, title in _TITLES.items():
            result = self._results.get(name, NotRun("the watched fit has failed"))
            if isinstance(result, NotRun):
                not_run.append(f"{name}: {result}")
                outcome = f"not run: {result}"
            elif isinstance(result, Suspicion):
                _report(watcher, name, result)
                outcome = (
                    "failed" if result.confidence is Confidence.PROVEN else f"passed, with a note: {result.symptom}"
                )
            else:
                outcome = f"passed: {result}"
            lines.append(printable(f"  {f'{title} ({name})':<43} {outcome}"))
        ledger.news = [entry for entry in ledger.entries if entry.is_open]
        ledger.changed.update(ledger.news)
        if not_run:
            symptom, advice = "some experiments did not run", "nothing to do if they do not apply to this model"
            note = Finding(NotObserved.name, Severity.NOTE, (), step, symptom, "; ".join(not_run), advice)
            ledger.add(Entry(note))
            ledger.news = [entry for entry in ledger.news if entry.finding is not note]  # the lines say the same
        if options.verbose:
            tqdm.write(
                "\n".join(["GradWatch: experiments", *lines, *(["", self._table] if self._table else [])]), sys.stderr
            )
        watcher.publisher.finish_again(sinks_for([], options, leads=True), options, step, failed=failed)
        if fatal := [entry.finding for entry in ledger.entries if entry.is_open and options.stops_on(entry.finding)]:
            raise GradWatchError(fatal)
        return Findings(entry.finding for entry in ledger.entries if entry.state is not State.SUPERSEDED)


def _report(watcher: Watcher, name: str, suspicion: Suspicion) -> None:
    """One cause makes one finding. A watched one that has a line is kept, and a proof takes the place of any other."""
    severity = Severity.WARNING if suspicion.confidence is Confidence.PROVEN else Severity.NOTE
    check: Any = SimpleNamespace(name=name, can_be_accepted=True)
    finding = Wording(watcher.live.params).finding(check, severity, watcher.current.number, suspicion, "")
    rules = watcher.options.ignore_rules
    named = [any(rule.covers(name, [param]) for rule in rules) for param in finding.params]
    if (named and all(named)) or any(
        rule.covers_all(name, (finding.location, finding.user_location)) for rule in rules
    ):
        return
    watched = [entry for entry in watcher.ledger.entries if entry.finding.check == name and entry.is_open]
    if not any(entry.is_fault and (entry.finding.location or severity is Severity.NOTE) for entry in watched):
        watcher.ledger.add(Entry(finding))
        for entry in watched:
            entry.state = State.SUPERSEDED


@contextmanager
def _quietly() -> Iterator[None]:
    """Lightning introduces itself for every Trainer, and `GRADWATCH` would attach itself to each."""
    with ExitStack() as undo, warnings.catch_warnings(), patch.dict(os.environ, GRADWATCH="0"):
        warnings.filterwarnings("ignore", module=r"(lightning|pytorch_lightning|torch)\.")
        undo.callback(logging.disable, logging.root.manager.disable)
        logging.disable(max(logging.INFO, logging.root.manager.disable))
        yield
