"""Runs the loop from plan to findings. It knows torch, and not Lightning."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from enum import Enum, auto
from functools import partial
from itertools import compress
from typing import Any, NoReturn

import numpy as np
from torch import Tensor
from torch.optim import Optimizer

from ..checks import build_checks, checks_of
from ..core.boundary import INTERNAL_ERROR, WHOLE, Boundary
from ..core.facts import Fact
from ..core.params import Params
from ..core.plan import ORDINARY, SKIPPED
from ..core.record import MOST_DROPPED, Outcome, RankMismatches, StepRecord
from ..distributed.ranks import Agreement, NotMeasured
from ..findings import STRICT_STOP, Finding, GradWatchError
from ..observe.observer import Observer
from ..observe.run import Run
from ..observe.state import CurrentStep, Feedback, LiveModel, Measurements
from ..options.schema import Options
from ..outputs.sink import Sink
from .checking import CheckRunner
from .entry import Entry
from .exchange import Exchange
from .failing_step import FailingSteps
from .ignore import unmatched
from .ledger import Ledger
from .planner import Planner
from .publisher import Publisher
from .stopwatch import Stopwatch

_MEASURING, _LOGGING, _FOLLOWING_UP = "measuring", "logging", "following up a non-finite gradient"
_TIMING = "timing the watcher"


class _Life(Enum):
    """Whether a watcher still works."""

    WATCHING = auto()
    BROKEN = auto()
    """It measures nothing more, but still meets the other ranks and reports."""
    FINISHED = auto()


class Watcher:
    """Hears the events of a training loop. A part that fails is reported through the boundary, and the rest goes on."""

    def __init__(self, run: Run, options: Options, sinks: Sequence[Sink], boundary: Boundary) -> None:
        self.run, self.options, self._boundary = run, options, boundary
        params = Params()
        self.planner = Planner(options, run.first_step, run.log_every, fixed=run.shards is not None)
        checks = build_checks(checks_of(options.jobs), params, options.patience_of)
        self.ledger = Ledger(checks, options, params, self.planner)
        self.measured = Measurements(earlier_steps=-run.first_step)
        self.live = LiveModel(run, options, params, self.measured.timeline)
        self.current = CurrentStep(run.first_step)
        feedback = Feedback(
            self.ledger.finished_with, self.ledger.flagged, self.planner.request, self._guarded, boundary
        )
        self.observer = Observer(self.live, self.current, self.measured, feedback)
        self._stopwatch = Stopwatch(options, self.planner, self.live.devices, run.first_step)
        self.publisher = Publisher(self.live, self.measured, self.ledger, boundary, sinks, self._stopwatch.cost)
        self.before_last_report: Callable[[], None] = lambda: None
        self._checks, self._failing_steps = CheckRunner(self.ledger, boundary), FailingSteps(self.live, self.current)
        self._exchange = Exchange(run.ranks, params, self.ledger, boundary) if run.ranks else None
        self._tracing = self.observer.tracing
        self._life, self._step, self._plan = _Life.WATCHING, run.first_step, SKIPPED
        self._paused_for_update = self._starts_epoch = self._ends_epoch = False
        for part, finding in boundary.failures.items():
            self._part_failed(part, finding)
        boundary.step, boundary.on_failure = lambda: self._step, self._part_failed

    @property
    def finished(self) -> bool:
        return self._life is _Life.FINISHED

    def complaints(self) -> list[str]:
        """About the entries of `ignore` and `frozen` that match nothing."""
        return unmatched(self.options, self.live.registry.all_names)

    def agree(self) -> None:
        """Settle with the other ranks on which steps all of them look closely."""
        assert self.run.ranks
        options, planner, run = self.options, self.planner, self.run
        stops = repr((options.checks, sorted(options.stop_at.items()), [rule.text for rule in options.ignore_rules]))
        own = Agreement(run.layout, run.first_step, planner.interval, planner.every, bool(options.checks), stops)
        if terms := self.run.ranks.agree(own):
            planner.set_intervals(terms.log_every_n_steps, terms.check_every_n_steps)

    def begin(
        self, step: int, *, ends_step: bool = True, ends_epoch: bool = False, ends_fit: bool = False, batch: Any = None
    ) -> None:
        """A batch starts. With accumulation, several batches make one step."""
        self._starts_epoch |= self._ends_epoch
        self._step, self._ends_epoch, last_plan = step, ends_epoch, self._plan
        self._plan = self.planner.plan(step, ends_epoch=ends_epoch, ends_fit=ends_fit and ends_step)
        if self._plan is last_plan is ORDINARY and not self._stopwatch.wants_ordinary_step:
            self.current.number = step  # most steps, on which every call counts
        else:
            self._guarded(self._stopwatch.batch_starts, step, self._plan, ends_fit)
            self._guarded(self.observer.batch_starts, step, self._plan, ends_step, batch, resumes=False)

    def before_backward(self, loss: Tensor) -> None:
        if self._plan.check and (record := self._guarded(self.observer.before_backward, loss)):
            self._interrupt(record)

    def after_backward(self) -> None:
        if self._plan.audit:
            self._guarded(self.observer.after_backward)

    def note_loss(self, loss: Tensor) -> None:
        """A batch has ended with this loss, which has no graph."""
        self.measured.losses.unread.append((self._step, loss))

    def before_clipping(self, optimizer: Optimizer) -> None:
        if self._plan.check:
            self._guarded(self.observer.before_clipping, optimizer)

    def add_up_gradients(self, optimizer: Optimizer) -> None:
        """Under sharding, all ranks call this before the update on each step on which they meet."""
        if record := self._measure_together(self.observer.before_sharded_update, optimizer):
            self._interrupt(record, optimizer)

    def before_update(self, optimizer: Optimizer) -> None:
        if self._tracing and self._tracing.tracer:
            self._paused_for_update |= self.pause_trace()
        if not self.run.shards and (record := self._guarded(self.observer.before_update, optimizer)):
            self._interrupt(record, optimizer)

    def after_update(self, optimizer: Optimizer, *, failed: bool = False) -> None:
        """An update that `failed` has raised, and the training has gone on."""
        if not self.run.shards:
            self._guarded(self.observer.update_failed if failed else self.observer.after_update, optimizer)
        if self._paused_for_update:
            self._paused_for_update = False
            self.resume_trace()

    def ignore_update(self) -> None:
        """An update takes place that is no part of the run, and that will be undone."""
        if self._tracing:
            self._tracing.close()
        for reader in self.live.optimizers.readers:
            self._guarded(self.observer.update_failed, reader.optimizer)

    def registered(self, module: Any, name: str, value: Any) -> None:
        """Some module has been given a parameter or a submodule."""
        if not self.run.shards:
            self._guarded(self.live.registry.registered, module, name, value)

    def end(self, *, meets: bool = False) -> None:
        """The last batch of a step is over. If the ranks meet now, all of them are here."""
        if self._stopwatch.running:
            self._timed(self._end, meets)
            self._boundary.run(_TIMING, self._stopwatch.step_ends, self._ends_epoch)
        else:
            self._end(meets)

    def _end(self, meets: bool) -> None:
        if self._life is _Life.FINISHED:
            return
        plan, tracing = self._plan, self._tracing
        if meets and self.run.shards:
            record = self._measure_together(self.observer.step_ends)
        else:
            record = self._guarded(self.observer.step_ends) if plan.check else None
        if tracing and (tracing.tracer or tracing.lingering):
            tracing.close()
        if record and self._starts_epoch:
            record = replace(record, starts_epoch=True)
        self._starts_epoch = False
        fatal = self._meet(record) if meets else self._judge_alone(record) if record or self.ledger.changed else []
        if plan.log or self._ends_epoch or record or self.ledger.changed:
            self._publish(record, log=plan.log, ends_epoch=self._ends_epoch)
        if fatal:
            self._stop(fatal)
        if tracing and self.planner.traces(self._step + 1):
            self._guarded(tracing.open)

    def meet(self) -> None:
        """The ranks meet in the middle of a step, as they do when an epoch ends there."""
        if self.run.shards:
            self._measure_together(bool)
        if fatal := self._meet(None):
            self._stop(fatal)

    def epoch_starts(self) -> None:
        if resume := self.observer.resume:
            self._guarded(resume.compare)

    def validation_batch_starts(self) -> None:
        self.pause_trace()
        self._guarded(self.observer.validation_batch_starts)

    def validation_batch_ends(self) -> None:
        self._guarded(self.observer.validation_batch_ends)

    def cancel_step(self) -> None:
        """The step that has begun will not take place."""
        self._step = self.current.number = self._step - 1

    def pause_trace(self) -> bool:
        """Keep what follows out of a trace that is being taken. Returns whether one was."""
        tracer = self._tracing.tracer if self._tracing else None
        return tracer is not None and tracer.pause()

    def resume_trace(self) -> None:
        if self._tracing and self._tracing.tracer:
            self._tracing.tracer.resume()

    def conclude(self) -> None:
        """Pass the last judgements on a fit that has ended well. All ranks are here."""
        if self.finished:
            return
        if self._tracing:
            self._tracing.close()
        record = self._guarded(self.observer.last_record)
        if fatal := self._meet(record) if self._together else self._judge_alone(record):
            self._stop(fatal, failed=False)

    def explain_failure(self) -> None:
        """An exception is on its way out. It may be one whose cause can be named."""
        if record := self._guarded(self.observer.on_exception):
            self._judge(record, urgent=True)

    def close(self, *, failed: bool) -> None:
        """Take everything off the run, and flush the outputs. It makes no collective. Only the first call counts."""
        if self.finished:
            return
        self._life = _Life.FINISHED
        self._boundary.run(_LOGGING, self._complete_the_history)
        self._boundary.run(WHOLE, self.observer.close)
        if self.run.ranks:
            self.run.ranks.leave()
        self._boundary.run("keeping the results", self.before_last_report)
        self._boundary.run(_LOGGING, self._report_for_the_last_time, failed)
        self._boundary.step, self._boundary.on_failure = partial(int, self._step), None

    @property
    def _together(self) -> bool:
        return self.run.ranks is not None and self.run.ranks.together

    def _judge(self, record: StepRecord, *, urgent: bool = False) -> None:
        self.publisher.incomplete |= any(Fact.GRADIENTS in setup.facts for setup in record.hidden)
        self.publisher.hidden.update(fact for setup in record.hidden for fact in setup.facts)
        known = len(self.ledger.entries)
        self._checks.judge(record, urgent=urgent)
        if len(self.ledger.entries) > known and not urgent and self._tracing and self._tracing.can_replay:
            self._boundary.run(
                "the replay", self._checks.add_lines, record, self.ledger.entries[known:], self._tracing.replay
            )

    def _judge_alone(self, record: StepRecord | None) -> list[Finding]:
        """Returns what stops the run. Ranks that are together stop only when they meet."""
        if record:
            self._judge(record)
        return self.ledger.fatal() if self.ledger.changed and not self._together else []

    def _meet(self, record: StepRecord | None) -> list[Finding]:
        assert self._exchange
        compares = record and not record.final and self._plan.compare
        checksums = self._guarded(self.observer.checksums) if compares else None

        def judge(mismatch: RankMismatches | None) -> None:
            if record:
                self._judge(replace(record, mismatch=mismatch))

        fatal = self._exchange.meet(checksums, judge)
        return (self.ledger.fatal() or fatal) if fatal or not self._together else []

    def _interrupt(self, record: StepRecord, optimizer: Optimizer | None = None) -> None:
        running, earlier, known = self.pause_trace(), self.ledger.fatal(), len(self.ledger.entries)
        self._judge(record, urgent=True)
        if event := record.nonfinite:
            # The finding on the gradient itself comes after any that it follows from.
            own = next((e for e in reversed(self.ledger.entries[known:]) if e.finding.check != INTERNAL_ERROR), None)
            self._boundary.run(_FOLLOWING_UP, self._failing_steps.follow_up, event, own, self._on_every_rank(record))
        self._boundary.run(_LOGGING, self.publisher.history.note, record)
        if event and event.outcome is Outcome.DROPPED and event.skipped >= MOST_DROPPED:
            faults = [entry.finding for entry in self.ledger.open_faults()]
            if self._exchange and self._on_every_rank(record):
                self._exchange.take_unsent()
            self._stop(
                faults, reason=f"{event.skipped} steps in a row had a non-finite gradient, so skipping cannot help"
            )
        fatal = self.ledger.fatal()
        if fatal and (not self._together or record.graphless_loss):
            self._stop(fatal)
        if fatal != earlier and optimizer and self._exchange:
            if self._stops_every_rank(record):
                self._exchange.take_unsent()  # rank 0 has the same before it
                self._stop(fatal)
            # The others learn of it when the ranks meet. Until then this rank only keeps its weights intact.
            for param in (param for group in optimizer.param_groups for param in group["params"]):
                param.grad = None
        self._publish(None, log=False, ends_epoch=False)
        if running:
            self.resume_trace()

    def _on_every_rank(self, record: StepRecord) -> bool:
        """Whether all ranks have this non-finite gradient before them."""
        replicas, event = self.run.replicas, record.nonfinite
        if not (self._together and self._exchange and event):
            return False
        tensors = compress(self.live.registry.tensors, event.params)
        reduced = replicas is None or any(id(tensor) in replicas.reduced for tensor in tensors)
        return reduced and self._plan.shared and not self._exchange.a_rank_failed

    def _stops_every_rank(self, record: StepRecord) -> bool:
        """Whether they will all stop on it without being told."""
        ranks = self.run.ranks
        alike = ranks is not None and (ranks.stop_alike or ranks.terms is None)  # a plain loop agrees after one step
        return alike and self._on_every_rank(record)

    def _stop(self, fatal: list[Finding], *, failed: bool = True, reason: str = STRICT_STOP) -> NoReturn:
        together = self._together
        self._boundary.run(_LOGGING, lambda: self.measured.note_losses(self.measured.losses.read()))
        self.close(failed=failed)
        if together and self.run.ranks:
            self.run.ranks.let_rank_zero_finish()
        raise GradWatchError(fatal, reason)

    def _publish(self, record: StepRecord | None, *, log: bool, ends_epoch: bool) -> None:
        if record:
            self._boundary.run(_LOGGING, self.publisher.history.note, record)
        self._boundary.run(_LOGGING, self._report, log, ends_epoch)

    def _report(self, log: bool, ends_epoch: bool) -> None:
        ranks, publish = self.run.ranks, partial(self.publisher.publish, self._step, log=log, ends_epoch=ends_epoch)
        if not (ranks and self._exchange):
            publish()
        elif ranks.together:
            self._exchange.note_changes()
            publish()
        else:
            headlines = self._exchange.news_for_nobody_else()
            publish(cannot_reach_rank_zero=bool(headlines and ranks.rank and ranks.should_print(headlines)))
            if headlines and ranks.rank == 0:
                ranks.should_print(headlines)

    def _complete_the_history(self) -> None:
        """The run may have ended between two records. A device that has failed or hangs must not be waited for."""
        for reader in self.live.optimizers.readers:
            reader.history.fold()
        if self.measured.losses.are_on_the_host:
            self.measured.note_losses(self.measured.losses.read())

    def _report_for_the_last_time(self, failed: bool) -> None:
        unheard = bool(self._exchange and self._exchange.news_for_nobody_else())
        self.publisher.incomplete |= self._exchange is not None and self._exchange.a_rank_failed
        self.publisher.finish(self._step, failed=failed, cannot_reach_rank_zero=unheard)

    def _measure_together(self, event: Callable[..., Any], *args: Any) -> Any:
        assert self.run.ranks
        return self.run.ranks.measure_together(partial(self._guarded, event, *args))

    def _guarded(self, event: Callable[..., Any], *args: Any, resumes: bool = True) -> Any:
        """Take a measurement, out of the tracer's sight."""
        if self._life is not _Life.WATCHING:
            return None
        tracer, running = self._tracing.tracer if self._tracing else None, False
        try:
            if self.live.devices.capture_probes and self.live.devices.are_capturing():
                self._plan, self._stopwatch.running = SKIPPED, False
                self.observer.gradients.note_graph_capture()
                return None
            running = tracer is not None and tracer.pause()
            if self._stopwatch.running:
                event = partial(self._timed, event)
            if not self._plan.audit:
                return event(*args)
            with np.errstate(all="ignore"):
                return event(*args)
        except NotMeasured:
            return None
        except Exception as error:
            self._boundary.fail(_MEASURING, error)
            return None
        finally:
            if running and tracer and resumes:
                self._boundary.run(WHOLE, tracer.resume)

    def _timed(self, event: Callable[..., Any], *args: Any) -> Any:
        entered = not self.live.devices.are_capturing() and self._boundary.run(_TIMING, self._stopwatch.enter)
        try:
            return event(*args)
        finally:
            if entered:
                self._boundary.run(_TIMING, self._stopwatch.leave)

    def _part_failed(self, part: str, finding: Finding | None) -> bool:
        self.publisher.incomplete = True
        if finding:
            self.ledger.add(Entry(finding))
        if part in (WHOLE, _MEASURING):  # what has been measured so far may be inconsistent
            self._life = _Life.FINISHED if self.finished else _Life.BROKEN
            self.observer.close()
        return part != _LOGGING
