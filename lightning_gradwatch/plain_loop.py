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
from .distributed.ranks import Ranks
from .distributed.topology import detect
from .engine.options import resolve_options
from .engine.watcher import Watcher
from .errors import WHOLE, Boundary
from .findings import Findings
from .nonfinite.forward_passes import ForwardPasses
from .observe.run import Run
from .observe.steps import StepHooks
from .options.schema import Options
from .outputs.console import Console
from .outputs.report_files import ReportFiles
from .outputs.sink import Sink
from .record.facts import Job
from .record.stats import Stats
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
            if loop.watcher and (refusal := loop.boundary.run(WHOLE, loop.watcher.refusal)):
                raise ValueError(refusal)
            for complaint in (loop.watcher and loop.boundary.run(WHOLE, loop.watcher.complaints)) or ():
                warnings.warn(complaint, stacklevel=1)
        except BaseException:
            loop.detach()
            raise
        self._running = True
        return self

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, trace: TracebackType | None
    ) -> None:
        loop = self._loop
        self._running = False
        try:
            if kind is None:
                loop.boundary.run(WHOLE, loop.end_last_step)
            if loop.watcher:
                loop.boundary.run(WHOLE, partial(loop.watcher.finish, failed=kind is not None, cause=error))
        finally:
            loop.boundary.run(WHOLE, loop.detach)


class _Loop:
    """Divides a loop into steps by its optimizers' updates."""

    def __init__(self, optimizers: list[Optimizer]) -> None:
        self.boundary = Boundary()
        self.watcher: Watcher | None = None
        self._ranks: Ranks | None = None
        self._step_hooks: StepHooks | None = None
        self._sharded = False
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
            self._ranks = Ranks(device, topology.replicas, may_skip_steps=topology.shards is None)
        # The others count on this rank from here on, so it follows the steps even if the watcher cannot start.
        self._step_hooks = StepHooks(self, self.boundary, in_compiled_code=True)
        leads = self._ranks is None or self._ranks.rank == 0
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
            ranks=self._ranks,
            replicas=topology.replicas,
            shards=topology.shards,
            lacks_wrapper=topology.lacks_wrapper,
        )
        self.watcher = watcher = Watcher(run, options, sinks, self.boundary)
        watcher.attach()
        watcher.begin(0)

    def before_update(self, optimizer: Optimizer) -> None:
        if id(optimizer.param_groups) in self._stepped:
            self._next_step()
        if self._sharded and any(optimizer.param_groups is known.param_groups for known in self._optimizers):
            self._agree()
            if self.watcher:
                self.watcher.before_clipping(optimizer)
        if self.watcher:
            self.boundary.run(WHOLE, self.watcher.before_update, optimizer)

    def after_update(self, optimizer: Optimizer) -> None:
        if self.watcher:
            self.boundary.run(WHOLE, self.watcher.after_update, optimizer)
        # Wrappers such as SAM share their groups with the optimizer that really steps.
        declared = {id(known.param_groups) for known in self._optimizers}
        self._stepped |= declared & {id(optimizer.param_groups)}
        if self._stepped >= declared:
            self._next_step()

    def update_failed(self, optimizer: Optimizer) -> None:
        if self.watcher:
            self.watcher.update_failed(optimizer)

    def update_in_backward(self, optimizer: Optimizer) -> None:
        if self.watcher:
            self.watcher.update_in_backward(optimizer)

    def detach(self) -> None:
        """This makes no collective, and may be called again."""
        for attached in (self._passes, self._step_hooks):
            if attached:
                attached.remove()
        self._step_hooks = None
        if self.watcher:
            self.watcher.close(failed=True)
        if self._ranks:
            self._ranks.stop_syncing()

    def end_last_step(self) -> None:
        if self._stepped or self._step == 0:
            self._end_step()
        elif self.watcher:
            self.watcher.cancel_step()

    def _end_step(self) -> None:
        self._agree()
        if self.watcher:
            self.watcher.step_ends()

    def _agree(self) -> None:
        if self.watcher:
            self.watcher.exchange.agree()
        elif self._ranks:
            self._ranks.opt_out()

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
