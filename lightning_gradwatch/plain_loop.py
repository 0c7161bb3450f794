"""`watch`: the same checks around a hand-written or Fabric loop, with nothing to call on each step."""

from __future__ import annotations

import sys
import warnings
from collections.abc import Iterable, Mapping
from functools import partial
from types import FrameType, TracebackType
from typing import Any

import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer

from .compat.modules import raw_optimizer, without_fabric
from .core.boundary import WHOLE, Boundary
from .core.facts import Job
from .core.statistics import Stats
from .distributed.ranks import Ranks
from .distributed.topology import detect
from .engine.driver import Driver
from .engine.options import resolve_options
from .engine.watcher import Watcher
from .findings import Findings
from .integration.forward_passes import ForwardPasses
from .observe.run import Run
from .options.schema import Options
from .outputs.console import Console
from .outputs.report_files import ReportFiles
from .outputs.sink import Sink
from .trace.compiled import named_by, reaches_compiled_code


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
        self._options = resolve_options(Job, options)
        self._loop = _Loop(self._optimizers)
        self._running = False

    @property
    def findings(self) -> Findings:
        found = self._loop.watcher.ledger.findings if self._loop.watcher else []
        failures = [failure for failure in self._loop.boundary.failures.values() if failure not in found]
        return Findings([*found, *filter(self._options.shows, failures)])

    @property
    def stats(self) -> Mapping[str, Stats]:
        return self._loop.watcher.measured.stats if self._loop.watcher else {}

    def __enter__(self) -> watch:
        if self._running:
            raise RuntimeError("this watch is already running")
        self._loop = loop = _Loop(self._optimizers) if self._loop.used else self._loop
        try:
            loop.boundary.run(WHOLE, loop.start, self._model, self._options, sys._getframe(1))
            if refusal := loop.boundary.run(WHOLE, loop.refusal):
                raise ValueError(refusal)
            for complaint in loop.boundary.run(WHOLE, loop.complaints) or ():
                warnings.warn(complaint, stacklevel=1)
        except BaseException:
            loop.detach(failed=True)
            raise
        self._running = True
        return self

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, trace: TracebackType | None
    ) -> None:
        loop, self._running = self._loop, False
        try:
            if kind is None:
                loop.boundary.run(WHOLE, loop.end_last_step)
            loop.boundary.run(WHOLE, partial(loop.finish, failed=kind is not None, cause=error))
        finally:
            loop.boundary.run(WHOLE, partial(loop.detach, failed=True))


class _Loop(Driver):
    """Divides a loop into steps by its optimizers' updates."""

    def __init__(self, optimizers: list[Optimizer]) -> None:
        super().__init__(Boundary())
        self._optimizers = optimizers
        self._stepped: set[int] = set()
        self._step = 0
        self._passes: ForwardPasses | None = None
        self.used = False

    def start(self, given: nn.Module, options: Options, caller: FrameType) -> None:
        self.used = True
        wrapped = without_fabric(given)
        model = wrapped.module if isinstance(wrapped, DistributedDataParallel) else wrapped
        topology = detect(wrapped)
        # Reading the caller's locals would pin them. The tracer notices compiled code that only they lead to.
        compiles = reaches_compiled_code(named_by(caller.f_code, caller.f_globals))
        self._sharded = topology.shards is not None
        if topology.replicas or topology.shards:
            # The ranks agree when the first step ends. Its gradients are reduced, so by then all have got here.
            device = next((param.device for param in model.parameters()), torch.device("cpu"))
            self.ranks = Ranks(device, topology.replicas, may_skip_steps=topology.shards is None)
        self.listen_to_steps(in_compiled_code=True)  # the others count on this rank from here on
        leads = self.ranks is None or self.ranks.rank == 0
        sinks: list[Sink] = []
        if isinstance(options.report, str) and leads:
            sinks.append(ReportFiles(options.report))
        if options.verbose:
            sinks.append(Console(leads=leads))
        if options.capture:
            folder = options.report if isinstance(options.report, str) else "gradwatch"
            self._passes = ForwardPasses(model, folder, self.boundary)
        run = Run(
            model,
            lambda: self._optimizers,
            batches=self._passes,
            calls_compiled_code=compiles,
            ranks=self.ranks,
            replicas=topology.replicas,
            shards=topology.shards,
            lacks_wrapper=topology.lacks_wrapper,
        )
        watcher = Watcher(run, options, sinks, self.boundary)
        self.attach(watcher)
        watcher.begin(0)

    def before_update(self, optimizer: Optimizer) -> None:
        if id(optimizer.param_groups) in self._stepped:
            self._next_step()
        if self._sharded and any(optimizer.param_groups is known.param_groups for known in self._optimizers):
            self.agree()
            self.add_up_gradients(optimizer)
        self.boundary.run(WHOLE, super().before_update, optimizer)

    def after_update(self, optimizer: Optimizer) -> None:
        self.boundary.run(WHOLE, super().after_update, optimizer)
        # Wrappers such as SAM share their groups with the optimizer that really steps.
        declared = {id(known.param_groups) for known in self._optimizers}
        self._stepped |= declared & {id(optimizer.param_groups)}
        if self._stepped >= declared:
            self._next_step()

    def detach(self, *, failed: bool) -> None:
        if self._passes:
            self._passes.remove()
        super().detach(failed=failed)

    def end_last_step(self) -> None:
        if self._stepped or self._step == 0:
            self._end_step()
        elif self.watcher:
            self.watcher.cancel_step()

    def _end_step(self) -> None:
        if self.ranks:
            self.agree()
            self.step_ends()
        elif self.watcher:
            self.boundary.run(WHOLE, self.watcher.end)

    def _next_step(self) -> None:
        self._stepped.clear()
        self._end_step()
        self._step += 1
        if self._passes:
            self._passes.passes.clear()
        if self.watcher and not self.watcher.finished:
            self.boundary.run(WHOLE, self.watcher.begin, self._step)


def _unwrap_optimizer(optimizer: Any) -> Optimizer:
    optimizer = raw_optimizer(optimizer)
    if not isinstance(optimizer, Optimizer):
        raise TypeError(f"watch takes a torch.optim.Optimizer or a list of them second, got {type(optimizer).__name__}")
    return optimizer
