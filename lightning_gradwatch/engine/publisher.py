"""Decides what is published when."""

from __future__ import annotations

import math
import time
import uuid
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import torch

from ..errors import Boundary
from ..findings import Severity, without_secrets, worst_first
from ..ledger.check import turned_off
from ..ledger.entry import State
from ..ledger.ledger import Ledger
from ..observe.state import LiveModel, Measurements
from ..options.schema import Options, Setting
from ..outputs.scalars import CLIP_FRACTION, EPOCH_KEYS, LARGEST_NORM, EpochSummary, Statistics, optimizer_key
from ..outputs.sink import Delivery, Sink
from ..outputs.status import Cost, Status, Verdict
from ..record.facts import NEED_THE_TRACER, Job
from ..record.history import MAX_OPTIMIZERS
from .history import HistoryKeeper
from .recipe import describe_optimizers, shapes_of

_DESCRIBING = "describing the setup"
_SECONDS_BETWEEN_PICTURES = 600.0
_SECONDS_BETWEEN_PICTURES_OF_FAULTS = 30.0


class Publisher:
    """Turns the ledger and the statistics into events for the outputs."""

    def __init__(
        self,
        live: LiveModel,
        measured: Measurements,
        ledger: Ledger,
        boundary: Boundary,
        sinks: Sequence[Sink],
        cost: Callable[[], Cost | None],
    ) -> None:
        self._options = options = live.options
        self._live = live
        self._measured = measured
        self._ledger = ledger
        self._boundary = boundary
        self._delivery = Delivery(sinks)
        self._cost = cost
        self.incomplete = self.interrupted = False
        self.hidden = set(live.run.unseen)
        """The facts that the setup has kept out of sight."""
        self._statistics = Statistics(options.detail, self._live.params) if Job.STATISTICS in options.jobs else None
        self._epoch = EpochSummary() if self._statistics else None
        self._optimizers = self._boundary.run(_DESCRIBING, lambda: describe_optimizers(self._live.run.optimizers()))
        self._settings = _shown(options)
        self._recipe: dict[str, Any] | None = None
        self.history = HistoryKeeper(live, self._epoch)
        self._flags: dict[str, float] = {}
        self._run_id = uuid.uuid4().hex
        self._last_log = -1
        self._started = time.monotonic()
        self._last_picture = -math.inf
        self._fault_to_draw = False

    def verdict(self, step: int, outcome: str) -> Verdict:
        self.history.take_rows()
        return self._status(step, outcome, cannot_reach_rank_zero=False).verdict

    def epoch_starts(self, epoch: int) -> None:
        self._delivery.epoch_starts(epoch)

    def publish(self, step: int, *, log: bool, ends_epoch: bool, cannot_reach_rank_zero: bool = False) -> None:
        status = self._status(step, "running", cannot_reach_rank_zero)
        self._send(status, log=log, ends_epoch=ends_epoch)
        now = time.monotonic()
        overdue = log and now - max(self._started, self._last_picture) > _SECONDS_BETWEEN_PICTURES
        if overdue or (self._fault_to_draw and now - self._last_picture > _SECONDS_BETWEEN_PICTURES_OF_FAULTS):
            self._delivery.pictures(status)
            self._fault_to_draw = False
            self._last_picture = time.monotonic()

    def finish(self, step: int, *, failed: bool, cannot_reach_rank_zero: bool) -> None:
        status = self._status(step, "failed" if failed else "finished", cannot_reach_rank_zero)
        self._send(status, log=self._last_log != step, ends_epoch=True)
        self._delivery.pictures(status)
        self._delivery.finish(status)

    def finish_again(self, sinks: Sequence[Sink], options: Options, step: int, *, failed: bool) -> None:
        """Report to other outputs, after experiments have added their findings. The fit's cost no longer says much."""
        self._delivery, self._cost = Delivery(sinks), lambda: None
        self._settings = _shown(options)
        self.finish(step, failed=failed, cannot_reach_rank_zero=False)

    def _send(self, status: Status, *, log: bool, ends_epoch: bool) -> None:
        ledger = self._ledger
        self._delivery.catch_up(status)
        self._send_scalars(status, log=log, ends_epoch=ends_epoch)
        if ledger.changed:
            news = worst_first(entry.finding for entry in ledger.news)
            ledger.news = []
            ledger.changed = set()
            self._fault_to_draw |= any(finding.severity is not Severity.NOTE for finding in news)
            self._delivery.findings(news, status)

    def _send_scalars(self, status: Status, *, log: bool, ends_epoch: bool) -> None:
        self.history.take_rows()
        values: dict[str, float] = {}
        if log and self._statistics:
            values = self._statistics_to_log(self._statistics, status)
            status = replace(status, histograms=self._measured.histograms)
            self._measured.histograms = {}
        if self._options.checks and (flags := self._flag_values(status)) and (log or flags != self._flags):
            values.update(flags)
            self._flags = flags
        if ends_epoch and self._epoch:
            values.update(self._epoch.conclude())
        if log:
            self._last_log = status.step
        if values:
            self._delivery.scalars(values, status)

    def _statistics_to_log(self, statistics: Statistics, status: Status) -> dict[str, float]:
        history, stats = self.history, self._measured.stats
        values = statistics.values(stats) if stats.taken_at > self._last_log else {}
        if (ratio := values.get("gradwatch/update_ratio")) is not None:
            self._measured.timeline.update_ratios.add(status.step, ratio)
        stopped_on_an_ordinary_step = stats.taken_at != status.step and status.outcome != "running"
        if stopped_on_an_ordinary_step:
            values = {"gradwatch/grad_norm": history.last_norm} if history.last_norm is not None else {}
        values.update((optimizer_key(label), norm) for label, norm in history.latest_norms.items())
        history.latest_norms.clear()
        return {**values, **history.unlogged.conclude()}

    def _flag_values(self, status: Status) -> dict[str, float]:
        return {
            "gradwatch/errors": len(status.open(Severity.ERROR)),
            "gradwatch/warnings": len(status.open(Severity.WARNING)),
            **({"gradwatch/skipped_steps": self._live.skipper.steps} if self._live.skipper else {}),
            **{f"gradwatch/flags/{check}": flagged for check, flagged in self._ledger.flags().items()},
        }

    def _all_keys(self) -> list[str]:
        labels = self.history.labels()[:MAX_OPTIMIZERS]
        by_optimizer = map(optimizer_key, labels if len(labels) > 1 else ())
        between_rows = [LARGEST_NORM, CLIP_FRACTION] if self._live.clipping.clips else [LARGEST_NORM]
        return [*self._statistics.keys(), *between_rows, *by_optimizer, *EPOCH_KEYS] if self._statistics else []

    def _describe(self) -> dict[str, Any]:
        """The loop's settings are read after the first step, as a callback may set them when the epoch starts."""
        if self._recipe is None:
            run, found = self._live.run, [reader.optimizer for reader in self._live.optimizers.readers]
            self._recipe = {
                "first_step": run.first_step,
                "optimizers": self._optimizers or self._boundary.run(_DESCRIBING, describe_optimizers, found) or [],
                "ranks": run.ranks.size if run.ranks else 1,
                **(self._boundary.run(_DESCRIBING, run.recipe) or {}),
                "torch": str(torch.__version__),
            }
        return self._recipe

    def _status(self, step: int, outcome: str, cannot_reach_rank_zero: bool) -> Status:
        hidden = self.hidden if self._options.explain else self.hidden | NEED_THE_TRACER
        had_no_step = bool(self._options.checks) and not self._measured.timeline.norms.bins
        return Status(
            self._run_id,
            step,
            self._measured.watched_steps(step),
            worst_first(entry.finding for entry in self._ledger.entries if entry.state is not State.SUPERSEDED),
            [(entry.finding, entry.state.value) for entry in self._ledger.entries],
            self._options.checks,
            self._live.params,
            self._measured.stats,
            self._measured.timeline,
            self._all_keys,
            settings=self._settings,
            recipe=self._describe(),
            shapes=partial(shapes_of, self._live),
            cost=self._cost,
            kept_score=self._live.run.kept_score,
            loss=self._measured.loss,
            skipped_steps=self._live.skipper.steps if self._live.skipper else 0,
            unchecked=turned_off(map(type, self._ledger.checks.values()), hidden),
            doubts=self._ledger.doubts(),
            outcome=outcome,
            interrupted=outcome == "failed" and self.interrupted,
            incomplete=self.incomplete or (outcome == "failed" and had_no_step),
            cannot_reach_rank_zero=cannot_reach_rank_zero,
            step_offset=self._live.run.step_offset(),
        )


def _shown(options: Options) -> dict[str, Setting]:
    report = without_secrets(options.report) if isinstance(options.report, str) else options.report
    return {**options.settings, "report": Setting(report, options.sources["report"])}
