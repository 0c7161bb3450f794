"""Runs the loop from plan to findings. It knows torch, and not Lightning."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from torch import Tensor
from torch.optim import Optimizer

from .checks import CHECKS
from .exchange import Exchange
from .findings import GradWatchError
from .ledger import Case, Ledger
from .observe.base import Observer
from .observe.local import LocalObserver
from .observe.sharded import ShardedObserver
from .observe.tracing import Tracing
from .options import Options
from .outputs.publisher import Publisher
from .outputs.sink import Sink
from .patterns import unmatched
from .record import StepRecord
from .run import Run
from .schedule import ORDINARY, SKIPPED, Schedule
from .wording import internal_error

_TRACED_MICRO_BATCHES = 3


class Watcher:
    """No event raises anything but `GradWatchError`: a bug of ours turns a part off and becomes a finding."""

    def __init__(self, run: Run, options: Options, sinks: Sequence[Sink]) -> None:
        self.run, self.options = run, options
        self.schedule = Schedule(options, run.first_step, run.log_every, fixed=run.shards is not None)
        self.observer: Observer
        self._tracing: Tracing | None = None
        if run.shards and run.peers:
            self.observer = ShardedObserver(run, options, run.shards, run.peers)
        else:
            self.observer = LocalObserver(run, options, self.schedule, self._guarded)
            self._tracing = self.observer.tracing
        self.ledger = Ledger(options, self.observer.table, self.schedule)
        self.publisher = Publisher(options, self.observer, self.ledger, sinks)
        self.finished = False
        self._exchange = None
        if run.peers and run.replicas and options.checks:
            self._exchange = Exchange(run.peers, run.replicas, self.observer, self.ledger)
        wanted = (*options.checks, *["not_observed"] * bool(options.checks))
        self._checks = [kind(self.ledger.patience(kind.name)) for kind in CHECKS if kind.name in wanted]
        self._off = self._paused_for_update = self._starts_epoch = self._ends_epoch = False
        self._step, self._plan, self._micro_batches = run.first_step, SKIPPED, 0
        self._guarded(self.ledger.follow_names)
        try:
            for complaint in unmatched(options.ignore, options.frozen, self.observer.inventory.all_names):
                warnings.warn(complaint, stacklevel=1)
        except BaseException:  # warnings may be fatal
            self.observer.close()
            raise

    def begin(self, step: int, *, ends_step: bool = True, ends_epoch: bool = False, ends_fit: bool = False) -> None:
        """A batch starts. With accumulation, several batches make one step."""
        self._micro_batches = self._micro_batches + 1 if step == self._step else 1
        self._starts_epoch |= self._ends_epoch
        self._step, self._ends_epoch = step, ends_epoch
        last_plan = self._plan
        self._plan = self.schedule.plan(step, ends_epoch=ends_epoch, ends_fit=ends_fit and ends_step)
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

    def announce(self, optimizer: Optimizer) -> None:
        if self._plan.check and (record := self._guarded(self.observer.announce, optimizer)):
            self._interrupt(record)

    def before_update(self, optimizer: Optimizer) -> None:
        if self._tracing and self._tracing.tracer:
            self._paused_for_update |= self.pause()
        if record := self._guarded(self.observer.before_update, optimizer):
            self._interrupt(record)

    def after_update(self, optimizer: Optimizer) -> None:
        self._guarded(self.observer.after_update, optimizer)
        if self._paused_for_update:
            self._paused_for_update = False
            self.resume()

    def end(self) -> None:
        """The last batch of a step is over."""
        if self.finished:
            return
        plan, exchange, step = self._plan, self._exchange, self._step
        record: StepRecord | None = self._guarded(self.observer.end) if plan.check else None
        if self._tracing and self._tracing.tracer:
            self._tracing.abandon()
        if exchange and exchange.active:
            record = self._compare_ranks(exchange, record)
        if record:
            record.starts_epoch = self._starts_epoch
            self._judge(record, urgent=False)
        self._starts_epoch = False
        if exchange and exchange.active and plan.shared:
            exchange.share()
        if plan.log or self._ends_epoch or record or self.ledger.changed:
            self._publish(record)
        if self._tracing and not self._off and self.schedule.traces(step + 1):
            self._guarded(self._tracing.open)  # from here, so that it sees what happens between the batches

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

    def finish(self, *, failed: bool) -> None:
        """Pass the last judgements, take everything off the run, and flush the outputs. Only the first call counts."""
        if self.finished:
            return
        if failed and (record := self._guarded(self.observer.autopsy)):
            self._judge(record, urgent=True)
        if self._tracing:
            self._tracing.abandon()
        if not failed and (record := self._guarded(self.observer.new_record)):
            record.final = True
            self._judge(record, urgent=False)
        together = not failed and self._exchange is not None and self._exchange.active
        if together and self._exchange:
            self._exchange.share()
        fatal = [] if failed else self.ledger.fatal()
        self._shut_down(failed=failed, together=together and bool(fatal), stranded=not together)
        if fatal:
            raise GradWatchError(fatal)

    def _compare_ranks(self, exchange: Exchange, record: StepRecord | None) -> StepRecord | None:
        if record:
            exchange.make_sure_of_the_others(record)
        if exchange.active and self._plan.compare and "rank_mismatch" in self.options.checks:
            sums = self._guarded(self.observer.checksums)
            mismatch = exchange.compare(
                None if sums is None else dict(zip(self.observer.table.names, sums.tolist(), strict=False))
            )
            if record and not np.any(record.fatal_unused):  # DDP leaves that step's gradients unreduced
                record.mismatch = mismatch
        return record

    def _interrupt(self, record: StepRecord) -> None:
        running = self.pause()
        self._judge(record, urgent=True)
        self._output(self.publisher.note, record)
        event, replicas = record.nonfinite, self.run.replicas
        # Ranks share a non-finite gradient only if it was reduced. Otherwise they agree at the end of the step.
        together = False
        if event and replicas:
            tensors = (self.observer.inventory.tensors[slot] for slot in np.flatnonzero(event.params))
            together = self._plan.shared and any(id(tensor) in replicas.reduced for tensor in tensors)
        if self._exchange is None or together or record.graphless_loss:
            if fatal := self.ledger.fatal():
                self._shut_down(failed=True, together=together, stranded=not together)
                raise GradWatchError(fatal)
            if self._exchange is None:
                self._output(self.publisher.publish, self._step, log=False, ends_epoch=False)
        if running:
            self.resume()

    def _publish(self, record: StepRecord | None) -> None:
        if record:
            self._output(self.publisher.note, record)
        exchange = self._exchange
        if exchange and exchange.active and not self._plan.shared:  # news must wait until all ranks have heard it
            if self._ends_epoch:
                self._output(self.publisher.end_epoch, self._step)
            return
        stranded = exchange is not None and not exchange.active
        fatal = self.ledger.fatal() if self.ledger.changed else []
        self._output(
            self.publisher.publish, self._step, log=self._plan.log, ends_epoch=self._ends_epoch, stranded=stranded
        )
        if fatal:
            self._shut_down(failed=True, together=not stranded, stranded=stranded)
            raise GradWatchError(fatal)

    def _judge(self, record: StepRecord, *, urgent: bool) -> None:
        if self._tracing and self._tracing.error:
            self._report("the tracer", self._tracing.error)
            self._tracing.error = None
        self._guarded(self.ledger.follow_names)
        ruined = any(track.ruined for track in record.tracks)
        with np.errstate(all="ignore"):
            for check in [check for check in self._checks if check.survives_ruin or not ruined]:
                try:
                    suspicions = check.interrupt(record) if urgent else check.inspect(record)
                    self.ledger.hear(check, record, suspicions, urgent=urgent)
                except Exception as error:
                    self._checks.remove(check)
                    self._report(f"the check {check.name}", error)

    def _shut_down(self, *, failed: bool, together: bool, stranded: bool) -> None:
        self.finished = self._off = True
        self.observer.close()
        self._output(self.publisher.finish, self._step, failed=failed, stranded=stranded and self._exchange is not None)
        if together and self._exchange:
            self._exchange.wait_for_all()

    def _guarded(self, event: Callable[..., Any], *args: Any) -> Any:
        if self._off:
            return None
        tracer = self._tracing.tracer if self._tracing else None
        running = tracer is not None and tracer.pause()
        try:
            if not self._plan.audit:
                return event(*args)
            with np.errstate(all="ignore"):
                return event(*args)
        except Exception as error:
            self._off = True
            self.observer.close()
            self._report("measuring", error)
            return None
        finally:
            if running and tracer:
                tracer.resume()

    def _output(self, event: Callable[..., None], *args: Any, **kwargs: Any) -> None:
        try:
            event(*args, **kwargs)
        except Exception as error:
            if not any(case.finding.message.startswith("logging") for case in self.ledger.cases):
                self._report("logging", error)

    def _report(self, part: str, error: Exception) -> None:
        self.ledger.add(Case(internal_error(part, error, self._step)))
