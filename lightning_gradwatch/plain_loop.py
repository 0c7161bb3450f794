"""`watch`: the same checks around a hand-written or Fabric loop, with nothing to call on each step."""

from __future__ import annotations

import sys
from collections.abc import Iterable, Mapping
from types import TracebackType
from typing import Any

import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer

from .catalogue import CHECKS_OF_JOB
from .findings import Finding
from .measure.statistics import Stats
from .observe.steps import StepHooks
from .options import Options
from .outputs.console import Console
from .outputs.report_files import HtmlReport, JsonReport
from .outputs.sink import Sink
from .run import Run
from .topology import detect
from .trace.compiled import named_by
from .watcher import Watcher


class watch:
    """Watches the training inside a `with` block. It takes the options of `GradWatch`.

    A step ends when all the optimizers have stepped, or when one steps again.
    """

    def __init__(self, model: nn.Module, optimizer: Optimizer | Iterable[Optimizer], **options: Any) -> None:
        if not isinstance(model, nn.Module):
            raise TypeError(f"watch takes a torch.nn.Module first, got {type(model).__name__}")
        given = list(optimizer) if isinstance(optimizer, Iterable) else [optimizer]
        self._optimizers = [_unwrap_optimizer(item) for item in given]
        if not self._optimizers:
            raise ValueError("watch needs at least one optimizer, got an empty list")
        self._model = model
        self._options = Options.parse(CHECKS_OF_JOB, **options)
        self._watcher: Watcher | None = None
        self._hooks: StepHooks | None = None
        self._stepped: set[int] = set()
        self._step = 0

    @property
    def findings(self) -> list[Finding]:
        return self._watcher.ledger.findings if self._watcher else []

    @property
    def stats(self) -> Mapping[str, Stats]:
        return self._watcher.observer.gauges.figures if self._watcher else {}

    def __enter__(self) -> watch:
        if self._hooks:
            raise RuntimeError("this watch is already running")
        caller, options = sys._getframe(1), self._options
        wrapped = vars(self._model)["_modules"].get("_forward_module", self._model)  # Fabric's wrapper
        model = wrapped.module if isinstance(wrapped, DistributedDataParallel) else wrapped
        topology = detect(wrapped, next((param.device for param in model.parameters()), torch.device("cpu")))
        callers = [*named_by(caller.f_code, caller.f_globals), *filter(callable, caller.f_locals.values())]
        leads = topology.peers is None or topology.peers.rank == 0
        sinks: list[Sink] = []
        if isinstance(options.report, str) and leads:
            sinks += [JsonReport(options.report), HtmlReport(options.report)]
        if options.verbose:
            sinks.append(Console(leads=leads))
        run = Run(model, lambda: self._optimizers, callers=callers, **topology._asdict())
        self._watcher, self._step, self._stepped = Watcher(run, options, sinks), 0, set()
        self._hooks = StepHooks(self._before_update, self._after_update)
        self._watcher.begin(0)
        return self

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, trace: TracebackType | None
    ) -> None:
        assert self._hooks
        assert self._watcher
        self._hooks.remove()
        self._hooks, failed = None, kind is not None
        try:
            if not failed and (self._stepped or self._step == 0):
                self._watcher.end()
            elif not failed:
                self._watcher.cancel_step()
        finally:
            self._watcher.finish(failed=failed)

    def _before_update(self, optimizer: Optimizer) -> None:
        assert self._watcher
        if id(optimizer.param_groups) in self._stepped:
            self._next_step(self._watcher)
        if self._watcher.run.shards:  # shards are read when the loop announces a step
            self._watcher.announce(optimizer)
        self._watcher.before_update(optimizer)

    def _after_update(self, optimizer: Optimizer) -> None:
        assert self._watcher
        self._watcher.after_update(optimizer)
        # Wrappers such as SAM share their groups with the optimizer that really steps.
        declared = {id(known.param_groups) for known in self._optimizers}
        self._stepped |= declared & {id(optimizer.param_groups)}
        if self._stepped >= declared:
            self._next_step(self._watcher)

    def _next_step(self, watcher: Watcher) -> None:
        self._stepped.clear()
        watcher.end()
        self._step += 1
        watcher.begin(self._step)


def _unwrap_optimizer(optimizer: Any) -> Optimizer:
    if type(optimizer).__name__.startswith(("Fabric", "Lightning", "Accelerated")):
        optimizer = getattr(optimizer, "optimizer", None) or getattr(optimizer, "_optimizer", optimizer)
    if not isinstance(optimizer, Optimizer):
        raise TypeError(f"watch takes a torch.optim.Optimizer or a list of them second, got {type(optimizer).__name__}")
    return optimizer
