"""The state of a run at one moment, as the outputs see it."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import cached_property

from ..core.naming import count
from ..core.params import Params
from ..core.stats_table import StatsTable
from ..findings import Finding, Severity
from ..measure.histograms import Histogram
from . import picture
from .timeline import Timeline


@dataclass
class Status:
    """All that an output may read."""

    step: int
    watched_steps: int
    findings: list[Finding]
    """Worst first."""
    history: list[Finding]
    """In order, with the notes that have since become faults."""
    checks: tuple[str, ...]
    table: Params
    figures: StatsTable
    timeline: Timeline
    all_keys: Callable[[], list[str]]
    """Every key that the run may log."""
    histograms: Mapping[str, Histogram] = field(default_factory=dict)
    outcome: str = "running"
    """Or "finished" or "failed"."""
    report: str = ""
    """Where the HTML report has been written."""
    lacks_picture: bool = False
    """An output wanted one, and matplotlib is missing."""
    incomplete: bool = False
    """Some of the run could not be checked."""
    cannot_reach_rank_zero: bool = False
    """The new findings cannot reach rank 0."""

    def open(self, severity: Severity) -> list[Finding]:
        return [finding for finding in self.findings if finding.severity is severity and finding.resolved_at is None]

    @property
    def level(self) -> str:
        if self.open(Severity.ERROR):
            return "error"
        return "warning" if self.open(Severity.WARNING) or self.incomplete else "healthy"

    @property
    def verdict(self) -> str:
        """Such as "1 error and 2 warnings in 100 steps"."""
        faults = [count(len(found), s.value) for s in (Severity.ERROR, Severity.WARNING) if (found := self.open(s))]
        resolved = sum(f.resolved_at is not None and f.severity is not Severity.NOTE for f in self.findings)
        all_clear = "no faults" if self.checks else "statistics taken"
        state = " and ".join(faults) or ("incomplete checks" if self.incomplete else all_clear)
        return f"{state} in {count(self.watched_steps, 'step')}" + (f", {resolved} resolved" if resolved else "")

    @cached_property
    def flagged(self) -> dict[str, list[str]]:
        """The checks that flag each parameter."""
        flagged: dict[str, list[str]] = {}
        for finding in (*self.open(Severity.ERROR), *self.open(Severity.WARNING)):
            for name in finding.params:
                flagged.setdefault(name, []).append(finding.check)
        return flagged

    @cached_property
    def flow_picture(self) -> picture.Picture | None:
        self.lacks_picture = not picture.can_draw()
        return picture.gradient_flow(self.timeline, self.table, self.flagged)
