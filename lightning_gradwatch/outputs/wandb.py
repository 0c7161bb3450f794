"""Adds a table, a summary, alerts, the picture and histograms to a W&B run."""

from __future__ import annotations

import io
from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any

from ..compat.loggers import wandb_axis, wandb_key
from ..findings import Finding, Severity
from ..options.schema import Options
from .loggers import LoggerSink
from .scalars import is_summary
from .status import Status
from .wandb_rows import WandbRows

_COLUMNS = ["severity", "check", "step", "resolved_at", "message", "location", "source", "cause", "help", "params"]
_MOSTLY_ZERO = ("gradwatch/flags/", "gradwatch/nonfinite/", "gradwatch/epoch/nonfinite_steps")
"""Each is hidden until it first is not zero."""
_MOST_ALERTS = 10
_LONGEST_TITLE = 63
_SECONDS_BETWEEN_LIKE_ALERTS = 300


class WandbSink(LoggerSink):
    """For `WandbLogger`."""

    draws = True

    def __init__(self, logger: Any, options: Options) -> None:
        super().__init__(logger, options)
        self._alerts = 0
        self._is_hidden: dict[str, bool] = {}

    @cached_property
    def _rows(self) -> WandbRows:
        return WandbRows(self.logger)

    def scalars(self, values: Mapping[str, float], status: Status) -> None:
        import wandb

        extras: dict[str, Any] = {}
        for name, histogram in status.histograms.items():
            extras[f"gradwatch/{name}"] = wandb.Histogram(np_histogram=(histogram.counts, histogram.edges))
            extras[f"gradwatch/nonfinite/{name}"] = histogram.nonfinite
        # Histograms were asked for, so they keep their panels.
        for key, value in {**values, **{key: n for key, n in extras.items() if isinstance(n, int)}}.items():
            if not is_summary(key) or (key.startswith(_MOSTLY_ZERO) and self._is_hidden.get(key, True)):
                self._define(key, hidden=not (is_summary(key) and value))
        shown = {key: value for key, value in values.items() if is_summary(key) and not self._is_hidden.get(key)}
        self._rows.add({**values, **extras}, status.step, in_summary=shown)

    def findings(self, news: Sequence[Finding], status: Status) -> None:
        import wandb

        table = wandb.Table(columns=[*_COLUMNS], data=[_row(finding) for finding in status.findings])
        self._rows.add_media("gradwatch/findings", table)
        self._summarise(status)
        for finding in news:
            if finding.severity is Severity.ERROR and self._alerts < _MOST_ALERTS:
                self._alerts += 1
                title = f"GradWatch {finding.check}: {finding.message}"[:_LONGEST_TITLE]
                self.logger.experiment.alert(title, str(finding)[:4096], "ERROR", _SECONDS_BETWEEN_LIKE_ALERTS)

    def pictures(self, status: Status) -> None:
        if picture := status.flow_picture:
            import wandb
            from PIL import Image

            image = wandb.Image(Image.open(io.BytesIO(picture.png)), caption=status.verdict)
            self._rows.add_media("gradwatch/gradient_flow", image)

    def finish(self, status: Status) -> None:
        self._summarise(status)

    def _define(self, key: str, *, hidden: bool) -> None:
        """Keep a key out of the default panels and the summary, or let it in. It is logged either way.

        Each is named in full: W&B picks at random among the patterns that match, and Lightning's matches all.
        """
        if self._is_hidden.get(key) == hidden or (not hidden and key not in self._is_hidden):
            self._is_hidden[key] = hidden
            return
        self._is_hidden[key] = hidden
        name, axis = wandb_key(self.logger, key), wandb_axis(self.logger)
        if "*" in name:  # W&B would take it for a pattern
            return
        # For the summary, a dot leads into a nested dictionary unless it is escaped.
        for spelling in dict.fromkeys([name, name.replace(".", "\\.")]):
            summary = "none" if hidden else None
            self.logger.experiment.define_metric(spelling, axis, hidden=hidden, summary=summary, overwrite=True)

    def _summarise(self, status: Status) -> None:
        if status.checks:
            counts = {f"gradwatch/{severity}s": len(status.open(severity)) for severity in Severity}
            self.logger.experiment.summary.update({**counts, "gradwatch/verdict": status.summary})


def _row(finding: Finding) -> list[Any]:
    place = finding.user_location or finding.location
    return [
        *(finding.severity.value, finding.check, finding.step, finding.resolved_at, finding.message),
        *((place.short, place.source) if place else ("", "")),
        *(finding.cause, finding.help, ", ".join(finding.params)),
    ]
