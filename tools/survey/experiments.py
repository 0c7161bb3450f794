"""Runs a setup's first fit through `diagnose`, with a function that hands out copies of its module."""

import contextlib
import io
import re
import traceback
from collections import Counter
from copy import deepcopy
from functools import wraps
from unittest.mock import patch

import lightning
import pytorch_lightning

from lightning_gradwatch import diagnose

from .training import Record

LINE = re.compile(r"\((\w+)\) +(passed|failed|not run)(: it raised)?.*")


class Diagnosed(BaseException):
    """Ends a setup at its first fit, and holds the findings."""


TRAINERS = {
    package.Trainer: (package.Trainer.__init__, package.Trainer.fit) for package in (lightning, pytorch_lightning)
}


def real(trainer):
    return next((kind, *methods) for kind, methods in TRAINERS.items() if isinstance(trainer, kind))


def noting_the_arguments(init):
    @wraps(init)  # some libraries read its signature
    def noting(trainer, **arguments):
        trainer.arguments = arguments
        init(trainer, **arguments)

    return noting


def in_place_of_fit(trainer, model, train_dataloaders=None, val_dataloaders=None, datamodule=None, **others):
    kind, _, fit = real(trainer)
    callbacks = [callback for callback in trainer.callbacks if not isinstance(callback, Record)]
    settings = {"max_epochs": None, **trainer.arguments, "callbacks": callbacks}
    data = datamodule if train_dataloaders is None else train_dataloaders
    if val_dataloaders is not None:  # `diagnose` takes two loaders as a data module
        loaders = {"train_dataloader": lambda _: train_dataloaders, "val_dataloader": lambda _: val_dataloaders}
        package = lightning if kind is lightning.Trainer else pytorch_lightning
        data = type("Loaders", (package.LightningDataModule,), loaders)()
    with patch.object(kind, "fit", fit):
        raise Diagnosed(diagnose(lambda: deepcopy(model), data, trainer_options=settings))


def run(train):
    """Returns the findings and each experiment's line, or None for a setup without a Trainer."""
    with contextlib.ExitStack() as stack:
        for trainer, (init, _) in TRAINERS.items():
            stack.enter_context(patch.object(trainer, "__init__", noting_the_arguments(init)))
            stack.enter_context(patch.object(trainer, "fit", in_place_of_fit))
        printed = stack.enter_context(contextlib.redirect_stderr(io.StringIO()))
        try:
            train([Record()])
        except Diagnosed as done:
            return done.args[0], list(LINE.finditer(printed.getvalue()))
    return None


def main(models, entries, sandbox, seed):
    """Known alarms are left out. Returns 1 if there is another, or a crash."""
    outcomes, diagnosed, alarmed, crashes = Counter(), 0, 0, 0
    for name, train in models.items():
        try:
            with sandbox():
                lightning.seed_everything(seed)
                result = run(train)
        except Exception:
            crashes += 1
            print(name, traceback.format_exc(), sep="\n", flush=True)
            continue
        if result is None:
            continue
        findings, lines = result
        alarms = [finding for finding in findings if finding.severity != "note"]
        new = [alarm for alarm in alarms if not any(entry.covers(alarm) for entry in entries.get(name, []))]
        outcomes.update((line[1], line[2] + (line[3] or "")) for line in lines)
        diagnosed, alarmed = diagnosed + 1, alarmed + bool(new)
        print(name, *(f"    {line[0]}" for line in lines), *new, sep="\n", flush=True)
    print(*(f"{check} {outcome}: {times}" for (check, outcome), times in sorted(outcomes.items())), sep="\n")
    print(f"models: {diagnosed}\nmodels with a new alarm: {alarmed}\ncrashes: {crashes}")
    return int(alarmed + crashes > 0)
