"""Runs the loop from plan to findings. It knows torch, and not Lightning."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, NoReturn

import numpy as np
from torch import Tensor
from torch.optim import Optimizer

from ..checks import CHECKS
from ..checks.base import Check
from ..core.arrays import Mask
from ..core.boundary import WHOLE, Boundary
from ..core.patterns import unmatched
from ..core.plan import ORDINARY, SKIPPED
from ..core.record import StepRecord
from ..distributed.ranks import Agreement
from ..findings import Finding, GradWatchError
from ..observe.base import Observer
from ..observe.collectors.tracing import Tracing
from ..observe.local import LocalObserver
from ..observe.run import Run
from ..observe.sharded import ShardedObserver
from ..outputs.sink import Sink
from .exchange import Exchange
from .ledger import Entry, Ledger
from .options import Options
from .planner import Planner
from .publisher import Publisher

_TRACED_MICRO_BATCHES = 3
_MOST_FAILURES_OF_A_CHECK = 3
_MEASURING, _LOGGING = "measuring", "logging"


class Watcher:
    """Hears the events of a training loop. A part that fails is reported through the boundary, and the rest goes on."""

    def __init__(self, run: Run, options: Options, sinks: Sequence[Sink], boundary: Boundary) -> None:
        self.run, self.options, self._boundary = run, options, boundary
        self.planner = Planner(options, run.first_step, run.log_every, fixed=run.shards is not None)
        self.observer: Observer
        self._tracing: Tracing | None = None
        if run.shards:
            self.observer = ShardedObserver(run, options, run.shards)
        else:
            self.observer = LocalObserver(run, options, self.planner, self._guarded, boundary)
            self._tracing = self.observer.tracing
        self.ledger = Ledger(options, self.observer.table, self.planner)
        self.publisher = Publisher(options, self.observer, self.ledger, sinks)
        self.finished = False
        self.before_last_report: Callable[[], None] = lambda: None
        self._exchange = Exchange(run.ranks, self.observer, self.ledger, boundary) if run.ranks else None
        wanted = (*options.checks, *["not_observed"] * bool(options.checks))
        self._checks = [kind(self.ledger.patience(kind.name)) for kind in CHECKS if kind.name in wanted]
        self._failures: Counter[str] = Counter()
        self._off = self._paused_for_update = self._starts_epoch = self._ends_epoch = False
        self._step, self._plan, self._micro_batches = run.first_step, SKIPPED, 0
        self.ledger.follow_names()
        for part, finding in boundary.failures.items():
            self._part_failed(part, finding)
        boundary.step, boundary.on_failure = lambda: self._step, self._part_failed

    def complaints(self) -> list[str]:
        """About the entries of `ignore` and `frozen` that match nothing."""
        return unmatched(self.options.ignore, self.options.frozen, self.observer.registry.all_names)

    def agree(self) -> None:
        """Settle with the other ranks on which steps all of them look closely."""
        assert self.run.ranks
        options, planner = self.options, self.planner
        stops = repr((options.checks, sorted(options.stop_at.items()), [rule.text for rule in options.ignore]))
        own = Agreement(
            self.run.layout, self.run.first_step, planner.interval, planner.every, bool(options.checks), stops
        )
        if terms := self.run.ranks.agree(own):
            planner.set_intervals(terms.log_every_n_steps, terms.check_every_n_steps)

    def begin(self, step: int, *, ends_step: bool = True, ends_epoch: bool = False, ends_fit: bool = False) -> None:
        """A batch starts. With accumulation, several batches make one step."""
        self._micro_batches = self._micro_batches + 1 if step == self._step else 1
        self._starts_epoch |= self._ends_epoch
        self._step, self._ends_epoch = step, ends_epoch
        last_plan = self._plan
        self._plan = self.planner.plan(step, ends_epoch=ends_epoch, ends_fit=ends_fit and ends_step)
        if self._plan is last_plan is ORDINARY:  # most steps, on which every call counts
            self.observer.step = step
            return
        self._guarded(self.observer.begin, step, self._plan)
        if self._tracing and (tracer := self._tracing.tracer):
            if ends_step or self._micro_batches <= _TRACED_MICRO_BATCHES:
                tracer.resume()
            else:
                tracer.pause()

    def before_backward(self, loss: Tensor) -> None:
        if self._plan.check and (record := self._guarded(self.observer.before_backward, loss)):
            self._interrupt(record)

    def after_backward(self) -> None:
        if self._plan.audit:
            self._guarded(self.observer.after_backward)

    def before_clipping(self, optimizer: Optimizer) -> None:
        if self._plan.check:
            self._guarded(self.observer.before_clipping, optimizer)

    def add_up_gradients(self, optimizer: Optimizer) -> None:
        """Under sharding, all ranks call this before the update on each step on which they meet."""
        assert self.run.ranks
        total = self.run.ranks.add_up(self._guarded(self.observer.gradient_figures, optimizer))
        if total is not None and (record := self._guarded(self.observer.take_gradients, optimizer, total)):
            self._interrupt(record, optimizer)

    def before_update(self, optimizer: Optimizer) -> None:
        if self._tracing and self._tracing.tracer:
            self._paused_for_update |= self.pause()
        if record := self._guarded(self.observer.before_update, optimizer):
            self._interrupt(record, optimizer)

    def after_update(self, optimizer: Optimizer) -> None:
        self._guarded(self.observer.after_update, optimizer)
        self._resume_after_update()

    def update_failed(self, optimizer: Optimizer) -> None:
        """The optimizer's step raised, and the training has gone on."""
        self._guarded(self.observer.update_failed, optimizer)
        self._resume_after_update()

    def registered(self, module: Any, name: str, value: Any) -> None:
        """Some module has been given a parameter or a submodule."""
        self._guarded(self.observer.registered, module, name, value)

    def end(self, *, meets: bool = False) -> None:
        """The last batch of a step is over. If the ranks meet now, all of them are here."""
        if self.finished:
            return
        plan, step = self._plan, self._step
        if meets and self.run.shards and self.run.ranks:
            total = self.run.ranks.add_up(self._guarded(self.observer.weight_figures))
            self._guarded(self.observer.take_weights, total)
        record: StepRecord | None = self._guarded(self.observer.end) if plan.check else None
        if self._tracing and (self._tracing.tracer or self._tracing.lingering):
            self._tracing.abandon()
        if record:
            record.starts_epoch = self._starts_epoch
        self._starts_epoch = False
        fatal = self._meet(record) if meets else self._judge_alone(record)
        if plan.log or self._ends_epoch or record or self.ledger.changed:
            self._publish(record, log=plan.log, ends_epoch=self._ends_epoch)
        if fatal:
            self._stop(fatal)
        if self._tracing and not self._off and self.planner.traces(step + 1):
            self._guarded(self._tracing.open)  # from here, so that it sees the writes between the batches

    def meet(self) -> None:
        """The ranks meet in the middle of a step, as they do when an epoch ends there."""
        if self.run.shards and self.run.ranks:
            self.run.ranks.add_up(None)
        if fatal := self._meet(None):
            self._stop(fatal)

    def cancel_step(self) -> None:
        """The step that has begun will not take place."""
        self._step = self.observer.step = self._step - 1

    def pause(self) -> bool:
        """Keep what follows out of a trace that is being taken. Returns whether one was."""
        tracer = self._tracing.tracer if self._tracing else None
        return tracer is not None and tracer.pause()

    def resume(self) -> None:
        if self._tracing and self._tracing.tracer:
            self._tracing.tracer.resume()

    def conclude(self) -> None:
        """Pass the last judgements on a fit that has ended well. All ranks are here."""
        if self.finished:
            return
        if self._tracing:
            self._tracing.abandon()
        if record := self._guarded(self.observer.new_record):
            record.final = True
        if fatal := self._meet(record) if self._together else self._judge_alone(record):
            self._stop(fatal, failed=False)

    def explain_failure(self) -> None:
        """An exception is on its way out. It may be one whose cause can be named."""
        if not self.finished and (record := self._guarded(self.observer.on_exception)):
            self._judge(record, urgent=True)

    def close(self, *, failed: bool) -> None:
        """Take everything off the run, and flush the outputs. It makes no collective. Only the first call counts."""
        if self.finished:
            return
        self.finished = self._off = True
        self._boundary.run(WHOLE, self.observer.close)
        if self.run.ranks:
            self.run.ranks.leave()
        self._boundary.run("keeping the results", self.before_last_report)
        self._boundary.run(_LOGGING, self._report_for_the_last_time, failed)
        self._boundary.step, self._boundary.on_failure = partial(int, self._step), None

    @property
    def _together(self) -> bool:
        return self.run.ranks is not None and self.run.ranks.together

    def _resume_after_update(self) -> None:
        if self._paused_for_update:
            self._paused_for_update = False
            self.resume()

    def _judge_alone(self, record: StepRecord | None) -> list[Finding]:
        """Returns what stops the run. Ranks that are together stop only when they meet."""
        if record:
            self._judge(record, urgent=False)
        return self.ledger.fatal() if self.ledger.changed and not self._together else []

    def _meet(self, record: StepRecord | None) -> list[Finding]:
        assert self._exchange
        checksums = None
        if record and not record.final and self._plan.compare and "rank_mismatch" in self.options.checks:
            checksums = self._guarded(self.observer.checksums)

        def judge(mismatch: Mask | None) -> None:
            if record:
                record.mismatch = mismatch
                self._judge(record, urgent=False)

        fatal = self._exchange.meet(checksums, judge)
        return (self.ledger.fatal() or fatal) if fatal or not self._together else []

    def _interrupt(self, record: StepRecord, optimizer: Optimizer | None = None) -> None:
        running = self.pause()
        self._judge(record, urgent=True)
        self._boundary.run(_LOGGING, self.publisher.note, record)
        if fatal := self.ledger.fatal():
            if not self._together or record.graphless_loss:
                self._stop(fatal)
            if self._exchange and self._stops_every_rank(record, fatal):
                self._exchange.take_unsent()  # rank 0 has the same before it
                self._stop(fatal)
            if optimizer and any(finding.check == "nonfinite_grad" for finding in fatal):
                # The others learn of it when the ranks meet. Until then this rank only keeps its weights intact.
                for group in optimizer.param_groups:
                    for param in group["params"]:
                        param.grad = None
        self._publish(None, log=False, ends_epoch=False)
        if running:
            self.resume()

    def _stops_every_rank(self, record: StepRecord, fatal: list[Finding]) -> bool:
        """Whether all ranks have this non-finite gradient before them, and will stop on it without being told."""
        ranks, replicas, event = self.run.ranks, self.run.replicas, record.nonfinite
        if not (ranks and self._exchange and event and any(finding.check == "nonfinite_grad" for finding in fatal)):
            return False
        tensors = (self.observer.registry.tensors[slot] for slot in np.flatnonzero(event.params))
        reduced = replicas is None or any(id(tensor) in replicas.reduced for tensor in tensors)
        alike = ranks.stop_alike or ranks.terms is None  # a plain loop agrees only when its first step ends
        return reduced and self._plan.shared and alike and not self._exchange.a_rank_failed

    def _stop(self, fatal: list[Finding], *, failed: bool = True) -> NoReturn:
        together = self._together
        self.close(failed=failed)
        if together and self.run.ranks:
            self.run.ranks.let_rank_zero_finish()
        raise GradWatchError(fatal)

    def _publish(self, record: StepRecord | None, *, log: bool, ends_epoch: bool) -> None:
        if record:
            self._boundary.run(_LOGGING, self.publisher.note, record)
        self._boundary.run(_LOGGING, self._report, log, ends_epoch)

    def _report(self, log: bool, ends_epoch: bool) -> None:
        ranks, publish = self.run.ranks, partial(self.publisher.publish, self._step, log=log, ends_epoch=ends_epoch)
        if not (ranks and self._exchange):
            publish()
        elif ranks.together:
            self._exchange.note_changes()
            publish()
        else:
            headlines = self._news_for_nobody_else()
            publish(cannot_reach_rank_zero=bool(headlines and ranks.rank and ranks.should_print(headlines)))
            if headlines and ranks.rank == 0:
                ranks.should_print(headlines)

    def _report_for_the_last_time(self, failed: bool) -> None:
        cannot_reach_rank_zero = bool(self._exchange and self._news_for_nobody_else())
        self.publisher.incomplete |= self._exchange is not None and self._exchange.a_rank_failed
        self.publisher.finish(self._step, failed=failed, cannot_reach_rank_zero=cannot_reach_rank_zero)

    def _news_for_nobody_else(self) -> list[str]:
        """Once the ranks have parted, what rank 0 has not heard is left to the rank that found it."""
        assert self._exchange
        assert self.run.ranks
        unsent = self._exchange.take_unsent()
        if self.run.ranks.rank:
            self.ledger.news = [entry for entry in unsent if entry.is_open]
            self.ledger.changed.update(self.ledger.news)
        return [entry.finding.headline for entry in self.ledger.news]

    def _judge(self, record: StepRecord, *, urgent: bool) -> None:
        self._guarded(self.ledger.follow_names)
        self.publisher.incomplete |= record.blind
        weights_nonfinite = any(history.weights_nonfinite for history in record.histories)
        with np.errstate(all="ignore"):
            for check in [check for check in self._checks if check.runs_on_nonfinite_weights or not weights_nonfinite]:
                part = f"the check {check.name}"
                if self._boundary.run(part, self._hear, check, record, urgent):
                    continue
                # Reading a trace is the likeliest thing to fail, and a finding without a line is better than none.
                blind = replace(record, trace=None, untraceable="an internal error kept the line from being found")
                if record.trace is None or not self._boundary.run(part, self._hear, check, blind, urgent):
                    self._failures[check.name] += 1
                    if self._failures[check.name] >= _MOST_FAILURES_OF_A_CHECK:
                        self._checks.remove(check)

    def _hear(self, check: Check, record: StepRecord, urgent: bool) -> bool:
        self.ledger.hear(check, record, check.interrupt(record) if urgent else check.inspect(record), urgent=urgent)
        return True

    def _guarded(self, event: Callable[..., Any], *args: Any) -> Any:
        """Take a measurement, out of the tracer's sight."""
        if self._off:
            return None
        tracer = self._tracing.tracer if self._tracing else None
        running = False
        try:
            running = tracer is not None and tracer.pause()
            if not self._plan.audit:
                return event(*args)
            with np.errstate(all="ignore"):
                return event(*args)
        except Exception as error:
            self._boundary.fail(_MEASURING, error)
            return None
        finally:
            if running and tracer:
                self._boundary.run(WHOLE, tracer.resume)

    def _part_failed(self, part: str, finding: Finding | None) -> bool:
        self.publisher.incomplete = True
        if finding:
            self.ledger.add(Entry(finding))
        if part in (WHOLE, _MEASURING):  # what has been measured so far may be inconsistent
            self._off = True
            self.observer.close()
        return part != _LOGGING
