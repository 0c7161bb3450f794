"""Adds a table, a summary, alerts, the picture, the HTML report and histograms to a W&B run."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from ..compat.loggers import wandb_key
from ..findings import Finding, Severity
from ..options.schema import Options
from . import html_report
from .loggers import LoggerSink
from .scalars import LARGEST_NORM, is_summary
from .status import Status

_STATISTICS_AXIS, _EPOCH_AXIS, _FLAGS_AXIS = "gradwatch/step", "gradwatch/epoch/step", "gradwatch/flags/step"
_WITH_THE_FLAGS = ("gradwatch/flags/", "gradwatch/errors", "gradwatch/warnings", "gradwatch/skipped_steps")
_COLUMNS = ["severity", "check", "step", "resolved_at", "message", "location", "source", "cause", "help", "params"]
_MOSTLY_ZERO = ("gradwatch/flags/", "gradwatch/nonfinite/", "gradwatch/epoch/nonfinite_steps")
"""Each is hidden until it first is not zero."""
_MAX_ALERTS = 10
_LONGEST_TITLE = 63
_SECONDS_BETWEEN_LIKE_ALERTS = 300


class WandbSink(LoggerSink):
    """Writes to a `WandbLogger` without taking any of the run's steps.

    W&B counts each committed row as a step, and drops a row whose `step=` lies behind that count. So our values are
    logged with `commit=False`, and are stored with the run's next row, whoever commits it. They bring their own x-axis.
    """

    def __init__(self, logger: Any, options: Options) -> None:
        super().__init__(logger, options)
        self._alerts = 0
        self._is_hidden: dict[str, bool] = {}
        self._has_logged = False
        """Something has been logged since the last commit of our own."""
        self._waiting_norm = -1, 0.0
        """The run's step that our latest largest norm is stored with, and that norm."""

    def epoch_starts(self, epoch: int) -> None:
        """Commit a row for a module that logs too little to carry ours. Even `step=epoch` stays possible after it."""
        if not self._has_logged:
            return
        run = self.logger.experiment
        # A run that several processes share has no count of steps, and takes no `step=`.
        if run.settings.mode == "shared" or run.step < epoch:
            run.log({}, commit=True)
            self._has_logged = False

    def scalars(self, values: Mapping[str, float], status: Status) -> None:
        import wandb

        row: dict[str, Any] = dict(values)
        if LARGEST_NORM in row:
            row[LARGEST_NORM] = self._with_the_waiting_norm(row[LARGEST_NORM])
        for name, histogram in status.histograms.items():
            row[f"gradwatch/{name}"] = wandb.Histogram(np_histogram=(histogram.counts, histogram.edges))
            row[f"gradwatch/nonfinite/{name}"] = histogram.nonfinite
        for key, value in row.items():
            is_idle = key.startswith(_MOSTLY_ZERO) and not value and self._is_hidden.get(key, True)
            self._define(key, hidden=is_idle or not is_summary(key))
        self._log(row, status)

    def findings(self, news: Sequence[Finding], status: Status) -> None:
        import wandb

        table = wandb.Table(columns=[*_COLUMNS], data=[_row(finding) for finding in status.findings])
        self._add_to_the_next_row({"gradwatch/findings": table})
        self._summarise(status)
        for finding in news:
            if finding.severity is Severity.ERROR and self._alerts < _MAX_ALERTS:
                self._alerts += 1
                title = f"GradWatch {finding.check}: {finding.message}"[:_LONGEST_TITLE]
                self.logger.experiment.alert(title, str(finding)[:4096], "ERROR", _SECONDS_BETWEEN_LIKE_ALERTS)

    def pictures(self, status: Status) -> None:
        import wandb

        if self.options.report:
            self._add_to_the_next_row({"gradwatch/report": wandb.Html(html_report.render(status), inject=False)})
        if status.flow_picture:
            image = wandb.Image(status.flow_picture, caption=status.verdict.text)
            self._add_to_the_next_row({"gradwatch/gradient_flow": image})

    def finish(self, status: Status) -> None:
        self._summarise(status)

    def _with_the_waiting_norm(self, largest: float) -> float:
        """This row replaces one of ours that nobody has committed, and must not lose its spike."""
        run = self.logger.experiment
        if run.settings.mode == "shared":
            return largest
        step, (waiting_at, waiting) = run.step, self._waiting_norm
        self._waiting_norm = step, max(largest, waiting) if step == waiting_at else largest
        return self._waiting_norm[1]

    def _log(self, row: Mapping[str, Any], status: Status) -> None:
        axes = dict.fromkeys(map(_axis_of, row), status.logged_step)
        for axis in axes:
            self._define(axis, hidden=True)
        self._add_to_the_next_row({**row, **axes})

    def _add_to_the_next_row(self, row: Mapping[str, Any]) -> None:
        self.logger.experiment.log({wandb_key(self.logger, key): value for key, value in row.items()}, commit=False)
        self._has_logged = True

    def _define(self, key: str, *, hidden: bool) -> None:
        """Give a key its x-axis, and keep it out of the default panels and the summary or let it in.

        Each is named in full: W&B picks at random among the patterns that match, and Lightning's matches all.
        """
        if self._is_hidden.get(key) is hidden:
            return
        name = wandb_key(self.logger, key)
        axis = None if key == _axis_of(key) else wandb_key(self.logger, _axis_of(key))
        summary = "none" if hidden else None
        # W&B would take a star for a pattern. In the summary, a dot leads into a nested dictionary unless escaped.
        for spelling in dict.fromkeys([name, name.replace(".", "\\.")]) if "*" not in name else ():
            self.logger.experiment.define_metric(spelling, axis, hidden=hidden, summary=summary, overwrite=True)
        self._is_hidden[key] = hidden

    def _summarise(self, status: Status) -> None:
        if status.checks:
            counts = {f"gradwatch/{severity}s": len(status.open(severity)) for severity in Severity}
            verdict = {"gradwatch/verdict": status.summary, "gradwatch/colour": status.verdict.colour}
            self.logger.experiment.summary.update({**counts, **verdict})


def _axis_of(key: str) -> str:
    """Values of different steps may wait for the same row, so those that are logged at other times have their own."""
    if key.startswith("gradwatch/epoch/"):
        return _EPOCH_AXIS
    return _FLAGS_AXIS if key.startswith(_WITH_THE_FLAGS) else _STATISTICS_AXIS


def _row(finding: Finding) -> list[Any]:
    place = finding.user_location or finding.location
    where = {"location": place.short, "source": place.source} if place else {"location": "", "source": ""}
    cells = {**vars(finding), **where, "severity": finding.severity.value, "params": ", ".join(finding.params)}
    return [cells[column] for column in _COLUMNS]
