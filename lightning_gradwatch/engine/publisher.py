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

from ..core.boundary import Boundary
from ..core.cost import Cost
from ..core.facts import Fact, Job
from ..core.notices import warn
from ..core.timeline import MOST_OPTIMIZERS
from ..findings import Severity, without_password, worst_first
from ..observe.recipe import describe_optimizers, shapes_of
from ..observe.state import LiveModel, Measurements
from ..outputs import picture
from ..outputs.delivery import Delivery
from ..outputs.scalars import EPOCH_KEYS, EpochSummary, Statistics, optimizer_key
from ..outputs.sink import Sink
from ..outputs.status import Status
from .entry import State
from .history import HistoryKeeper
from .ledger import Ledger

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
        self._draws = any(sink.draws for sink in sinks)
        self._cost = cost
        self.incomplete = self.interrupted = False
        self.hidden: set[Fact] = set()
        """The facts that the setup has kept out of sight."""
        self._statistics = Statistics(options.detail, self._live.params) if Job.STATISTICS in options.jobs else None
        self._epoch = EpochSummary() if self._statistics else None
        self._optimizers = self._boundary.run(_DESCRIBING, lambda: describe_optimizers(self._live.run.optimizers()))
        report = options.settings["report"]
        shown = without_password(options.report) if isinstance(options.report, str) else report.value
        self._settings = {**options.settings, "report": report._replace(value=shown)}
        self._recipe: dict[str, Any] | None = None
        self.history = HistoryKeeper(live.optimizers, measured.timeline, self._epoch)
        self._flags: dict[str, float] = {}
        self._run_id, self._last_log = uuid.uuid4().hex, -1
        self._started, self._last_picture = time.monotonic(), -math.inf
        self._fault_to_draw = False

    def publish(self, step: int, *, log: bool, ends_epoch: bool, cannot_reach_rank_zero: bool = False) -> None:
        status = self._status(step, cannot_reach_rank_zero=cannot_reach_rank_zero)
        self._delivery.catch_up(status)
        self._send_scalars(status, log=log, ends_epoch=ends_epoch)
        self._send_findings(status)
        now = time.monotonic()
        overdue = log and now - max(self._started, self._last_picture) > _SECONDS_BETWEEN_PICTURES
        if overdue or (self._fault_to_draw and now - self._last_picture > _SECONDS_BETWEEN_PICTURES_OF_FAULTS):
            self._delivery.pictures(status)
            self._fault_to_draw, self._last_picture = False, time.monotonic()

    def finish(self, step: int, *, failed: bool, cannot_reach_rank_zero: bool) -> None:
        status = self._status(step, cannot_reach_rank_zero=cannot_reach_rank_zero)
        had_no_step = bool(status.checks) and not self._measured.timeline.norms.bins
        status = replace(
            status,
            outcome="failed" if failed else "finished",
            incomplete=status.incomplete or (failed and had_no_step),
            interrupted=failed and self.interrupted,
        )
        self._delivery.catch_up(status)
        self._send_scalars(status, log=self._last_log != step, ends_epoch=True)
        self._send_findings(status)
        self._delivery.pictures(status)
        self._delivery.finish(status)
        if self._draws and self._options.verbose and not picture.can_draw():
            warn(f"GradWatch: {picture.HINT}")

    def _send_scalars(self, status: Status, *, log: bool, ends_epoch: bool) -> None:
        step = status.step
        history = self.history
        history.catch_up()
        values: dict[str, float] = {}
        if log and self._statistics:
            if self._measured.stats.taken_at > self._last_log:
                values = self._statistics.values(self._measured.stats)
                if (ratio := values.get("gradwatch/update_ratio")) is not None:
                    self._measured.timeline.update_ratios.add(step, ratio)
            stopped_on_an_ordinary_step = self._measured.stats.taken_at != step and status.outcome != "running"
            if stopped_on_an_ordinary_step:
                values = {"gradwatch/grad_norm": history.last_norm} if history.last_norm is not None else {}
            values.update((optimizer_key(label), norm) for label, norm in history.latest_norms.items())
            history.latest_norms.clear()
            status = replace(status, histograms=self._measured.histograms)
            self._measured.histograms = {}
        if self._options.checks and (flags := self._flag_values(status)) and (log or flags != self._flags):
            values.update(flags)
            self._flags = flags
        if ends_epoch and self._epoch:
            values.update(self._epoch.conclude())
        if log:
            self._last_log = step
        if values:
            self._delivery.scalars(values, status)

    def _send_findings(self, status: Status) -> None:
        ledger = self._ledger
        if ledger.changed:
            news = worst_first(entry.finding for entry in ledger.news)
            ledger.news, ledger.changed = [], set()
            self._fault_to_draw |= any(finding.severity is not Severity.NOTE for finding in news)
            self._delivery.findings(news, status)

    def _flag_values(self, status: Status) -> dict[str, float]:
        return {
            "gradwatch/errors": len(status.open(Severity.ERROR)),
            "gradwatch/warnings": len(status.open(Severity.WARNING)),
            **({"gradwatch/skipped_steps": self._live.skipper.steps} if self._live.skipper else {}),
            **{f"gradwatch/flags/{check}": flagged for check, flagged in self._ledger.flags().items()},
        }

    def _all_keys(self) -> list[str]:
        labels = self.history.labels()[:MOST_OPTIMIZERS]
        by_optimizer = map(optimizer_key, labels if len(labels) > 1 else ())
        return [*self._statistics.keys(), *by_optimizer, *EPOCH_KEYS] if self._statistics else []

    def _describe(self) -> dict[str, Any]:
        """The loop's settings are read after the first step, as a callback may set them when the epoch starts."""
        if self._recipe is None:
            run = self._live.run
            self._recipe = {
                "first_step": run.first_step,
                "optimizers": self._optimizers or [],
                "ranks": run.ranks.size if run.ranks else 1,
                **(self._boundary.run(_DESCRIBING, run.recipe) or {}),
                "torch": str(torch.__version__),
            }
        return self._recipe

    def _unchecked(self) -> list[str]:
        hidden = self.hidden if self._options.explain else self.hidden | {Fact.TRACE}
        # Only replicas can differ between ranks, and only a setup without any hides that.
        hidden = hidden - {Fact.RANK_DIFFERENCES}
        return [check.name for check in self._ledger.checks.values() if check.job and check.needs & hidden]

    def _status(self, step: int, *, cannot_reach_rank_zero: bool = False) -> Status:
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
            loss=self._measured.loss,
            skipped_steps=self._live.skipper.steps if self._live.skipper else 0,
            unchecked=self._unchecked(),
            incomplete=self.incomplete,
            cannot_reach_rank_zero=cannot_reach_rank_zero,
        )
