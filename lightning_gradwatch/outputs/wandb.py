"""Adds a table, a summary, alerts, the picture and histograms to a W&B run."""

from __future__ import annotations

import io
import pickle
import tempfile
from collections.abc import Callable, Mapping, Sequence
from functools import cached_property, partial
from typing import Any

from ..compat.loggers import wandb_axis, wandb_key
from ..errors import warn
from ..findings import Finding, Severity
from ..options.schema import Options
from .loggers import LoggerSink
from .scalars import is_summary
from .status import Status

# W&B counts every committed row as a step, and drops a row whose `step=` lies behind that count. So a row of ours is
# merged into the one that Lightning commits for the same step. Those that find none are written when the fit is over.

_MAX_BYTES_IN_MEMORY = 4 << 20


class _Preceded:
    """Takes the place of an object's method, and calls a function first. Pickles of the object get the plain method."""

    def __init__(self, owner: Any, name: str, first: Callable[..., None]) -> None:
        self._owner = owner
        self._name = name
        self._first = first
        self._method = getattr(owner, name)
        self._was_replaced = name in vars(owner)
        setattr(owner, name, self)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        try:
            self._first(*args, **kwargs)
        except Exception as error:
            warn(f"GradWatch cannot write to WandbLogger, and goes on without: {type(error).__name__}: {error}")
        return self._method(*args, **kwargs)

    def __reduce__(self) -> tuple[Any, ...]:
        return partial, (getattr(type(self._owner), self._name), self._owner)

    def remove(self) -> None:
        if vars(self._owner).get(self._name) is self:
            delattr(self._owner, self._name)
            if self._was_replaced:
                setattr(self._owner, self._name, self._method)


class WandbRows:
    """Listens to a `WandbLogger` from its first row until the logger is finalized or its run is finished."""

    def __init__(self, logger: Any) -> None:
        self._logger = logger
        self._run = logger.experiment
        self._step = -1
        self._row: dict[str, Any] = {}
        self._media: dict[str, Any] = {}
        self._latest: dict[str, float] = {}
        self._held = tempfile.SpooledTemporaryFile(_MAX_BYTES_IN_MEMORY)  # noqa: SIM115 (`flush` closes it)
        self._patches = [
            _Preceded(logger, "log_metrics", self._join),
            # Both come after the last hook in which the user could log.
            _Preceded(logger, "finalize", self.flush),
            _Preceded(self._run, "finish", self.flush),
        ]

    def add(self, values: Mapping[str, Any], step: int, *, in_summary: Mapping[str, float]) -> None:
        if step != self._step and self._row:
            pickle.dump({**self._row, wandb_axis(self._logger): self._step}, self._held)
            self._row = {}
        self._step = step
        self._row.update(self._named(values))
        self._latest.update(self._named(in_summary))

    def add_media(self, key: str, value: Any) -> None:
        """A table or a picture belongs to no step, so it goes with Lightning's next row."""
        self._media[wandb_key(self._logger, key)] = value

    def write(self, *, commit: bool) -> None:
        """Write what has been added as a row of its own."""
        if row := {**self._media, **self._row}:
            self._media, self._row = {}, {}
            self._run.log({**row, wandb_axis(self._logger): self._step}, commit=commit)

    def _named(self, values: Mapping[str, Any]) -> dict[str, Any]:
        return {wandb_key(self._logger, key): value for key, value in values.items()}

    def _join(self, metrics: Any, step: int | None = None) -> None:
        row = self._media
        self._media = {}
        if step == self._step:
            row = {**row, **self._row}
            self._row = {}
        if row:
            self._run.log(row, commit=False)

    def flush(self, *args: Any, **kwargs: Any) -> None:
        for patch in self._patches:
            patch.remove()
        with self._held:
            size = self._held.tell()
            self._held.seek(0)
            while self._held.tell() < size:
                self._run.log(pickle.load(self._held))
        # The last row is left open, which takes no step. W&B stores it with the next row, or when the run is finished.
        self.write(commit=False)
        self._run.summary.update(self._latest)  # the rows that were held back are not the latest


_COLUMNS = ["severity", "check", "step", "resolved_at", "message", "location", "source", "cause", "help", "params"]
_MOSTLY_ZERO = ("gradwatch/flags/", "gradwatch/nonfinite/", "gradwatch/epoch/nonfinite_steps")
"""Each is hidden until it first is not zero."""
_MAX_ALERTS = 10
_LONGEST_TITLE = 63
_SECONDS_BETWEEN_LIKE_ALERTS = 300


class WandbSink(LoggerSink):
    """Writes to a `WandbLogger`."""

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
        if self.logs_alone:
            self._rows.write(commit=True)

    def findings(self, news: Sequence[Finding], status: Status) -> None:
        import wandb

        table = wandb.Table(columns=[*_COLUMNS], data=[_row(finding) for finding in status.findings])
        self._rows.add_media("gradwatch/findings", table)
        self._summarise(status)
        for finding in news:
            if finding.severity is Severity.ERROR and self._alerts < _MAX_ALERTS:
                self._alerts += 1
                title = f"GradWatch {finding.check}: {finding.message}"[:_LONGEST_TITLE]
                self.logger.experiment.alert(title, str(finding)[:4096], "ERROR", _SECONDS_BETWEEN_LIKE_ALERTS)

    def pictures(self, status: Status) -> None:
        if png := status.flow_picture:
            import wandb
            from PIL import Image

            image = wandb.Image(Image.open(io.BytesIO(png)), caption=status.verdict.text)
            self._rows.add_media("gradwatch/gradient_flow", image)

    def finish(self, status: Status) -> None:
        self._summarise(status)
        if self.logs_alone:
            self._rows.flush()

    def _define(self, key: str, *, hidden: bool) -> None:
        """Keep a key out of the default panels and the summary, or let it in. It is logged either way.

        Each is named in full: W&B picks at random among the patterns that match, and Lightning's matches all.
        """
        was_hidden = self._is_hidden.get(key, False)
        self._is_hidden[key] = hidden
        if hidden == was_hidden:
            return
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
            verdict = {"gradwatch/verdict": status.summary, "gradwatch/colour": status.verdict.colour}
            self.logger.experiment.summary.update({**counts, **verdict})


def _row(finding: Finding) -> list[Any]:
    place = finding.user_location or finding.location
    where = {"location": place.short, "source": place.source} if place else {"location": "", "source": ""}
    cells = {**vars(finding), **where, "severity": finding.severity.value, "params": ", ".join(finding.params)}
    return [cells[column] for column in _COLUMNS]
