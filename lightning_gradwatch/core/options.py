"""The settings of one watcher."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

from ..findings import Finding, Severity
from .boundary import INTERNAL_ERROR
from .facts import Fact, Job
from .patterns import Ignore, Pattern

Detail = Literal["total", "layer", "parameter"]
Explain = bool | Literal["replay", "always"]
ARGUMENT, DEFAULT = "an argument", "the default"


class Setting(NamedTuple):
    """The value of one option, as the user would write it."""

    value: Any
    source: str
    """`ARGUMENT`, `DEFAULT`, the name of an environment variable, or the place in a file."""

    def joined(self, other: Setting) -> Setting:
        """For the options whose patterns add up."""
        lists = ([value] if isinstance(value, str) else value for value in (self.value, other.value))
        sources = dict.fromkeys([*self.source.split("; "), *other.source.split("; ")])
        return Setting(list(dict.fromkeys(pattern for patterns in lists for pattern in patterns)), "; ".join(sources))


@dataclass(frozen=True)
class Options:
    """The user's arguments, checked, and what follows from them."""

    jobs: frozenset[Job]
    checks: tuple[str, ...]
    """The names of the checks that have a flag."""
    facts: frozenset[Fact]
    stop_at: Mapping[str, Severity]
    """For each strict check, the lowest severity that raises."""
    ignore: tuple[Ignore, ...]
    frozen: tuple[Pattern, ...]
    patience: Mapping[str, int]
    """For each check of these jobs, its patience."""
    log_every_n_steps: int | None
    check_every_n_steps: int
    detail: Detail
    histograms: bool
    explain: Explain
    report: bool | str
    verbose: bool
    skip_nonfinite: bool = False
    capture: bool = False
    is_trial: bool = False
    """The fit is a test of a few steps, whose length says nothing about the real run's."""
    runs_eagerly: bool = False
    """Compiled code is being run uncompiled, and so can be traced."""
    settings: Mapping[str, Setting] = field(default_factory=dict)
    """The options in force, by name."""
    own_patterns: frozenset[str] = frozenset()
    """Those that were passed as arguments. A shared pattern may be meant for another model."""

    def shows(self, finding: Finding) -> bool:
        """Whether a finding is one of these jobs', and no internal error that is ignored."""
        ignored = finding.check == INTERNAL_ERROR and any(rule.covers_all(finding.check) for rule in self.ignore)
        return finding.check in self.patience and not ignored

    def stops_on(self, finding: Finding) -> bool:
        return finding.check in self.stop_at and finding.severity.rank >= self.stop_at[finding.check].rank
