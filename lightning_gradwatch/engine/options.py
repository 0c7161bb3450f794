"""Validates the user's arguments, and merges those of several callbacks into the settings of one watcher."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial, reduce
from numbers import Integral
from typing import Any

from ..checks import ALL_NAMES, CHECKS, checks_of
from ..core.boundary import INTERNAL_ERROR
from ..core.facts import Fact, Job
from ..core.options import ARGUMENT, DEFAULT, Options, Setting
from ..core.patterns import Pattern
from ..findings import Severity
from .ignore import parse_ignore, unknown_check

DEFAULTS: Mapping[str, Any] = {
    "strict": False,
    "ignore": (),
    "frozen": (),
    "patience": 100,
    "log_every_n_steps": None,
    "check_every_n_steps": 1,
    "detail": "layer",
    "histograms": False,
    "explain": True,
    "report": True,
    "verbose": True,
    "skip_nonfinite": False,
    "capture": False,
}
PATTERN_OPTIONS = ("ignore", "frozen")
SEVERITIES = ("error", "warning")
"""The values of `strict` that are no check's name."""


def parse_options(jobs: Iterable[Job], /, **arguments: Any) -> Options:
    """It reads no shared options. An argument of None stands for the default."""
    if unknown := [name for name in arguments if name not in DEFAULTS]:
        raise TypeError(f"got an unexpected keyword argument {unknown[0]!r}; the options are: {', '.join(DEFAULTS)}")
    jobs, passed = frozenset(jobs), {name: value for name, value in arguments.items() if value is not None}
    scope, given = checks_in_scope(jobs), {**DEFAULTS, **passed}
    values = {name: _VALIDATORS[name](name, value) for name, value in given.items()}
    if (values["skip_nonfinite"] or values["capture"]) and Job.HEALTH not in jobs:
        raise ValueError("skip_nonfinite and capture need the gradient checks: use GradWatch or GradHealthMonitor")
    if values["skip_nonfinite"] and (every := values["check_every_n_steps"]) > 1:
        raise ValueError(f"skip_nonfinite must see every update, so check_every_n_steps must be 1, got {every}")
    from_arguments = {name for name in passed if name not in PATTERN_OPTIONS or values[name]}
    return Options(
        *_work(jobs),
        stop_at=_stop_at(values["strict"], scope),
        ignore=tuple(parse_ignore(text, scope) for text in values["ignore"]),
        frozen=tuple(map(Pattern, values["frozen"])),
        patience=dict.fromkeys(scope, values["patience"]),
        **{name: value for name, value in values.items() if name not in ("strict", "patience", *PATTERN_OPTIONS)},
        settings={
            name: Setting(value, ARGUMENT if name in from_arguments else DEFAULT) for name, value in values.items()
        },
        own_patterns=frozenset([*values["ignore"], *values["frozen"]]),
    )


def merge_options(parts: Sequence[Options]) -> Options:
    """Each part keeps its say over its own checks; where all share one thing, the most thorough wish wins."""

    def wishes(name: str) -> list[Any]:
        """What is passed to one part wins over the shared value that the others have taken."""
        settings = [part.settings[name] for part in parts]
        is_passed = any(setting.source == ARGUMENT for setting in settings)
        return [setting.value for setting in settings if not is_passed or setting.source in (ARGUMENT, DEFAULT)]

    stats = next((part for part in parts if Job.STATISTICS in part.jobs), parts[0])
    common: dict[str, Any] = {
        "log_every_n_steps": min(filter(None, wishes("log_every_n_steps")), default=None),
        "check_every_n_steps": min(wishes("check_every_n_steps")),
        "detail": stats.detail,
        "histograms": stats.histograms,
        "explain": max(wishes("explain"), key=(False, True, "replay", "always").index),
        "report": next((report for report in wishes("report") if isinstance(report, str)), all(wishes("report"))),
        **{name: any(wishes(name)) for name in ("verbose", "skip_nonfinite", "capture")},
    }
    if common["skip_nonfinite"]:  # it must see every update
        common["check_every_n_steps"] = 1
    return Options(
        *_work(frozenset(job for part in parts for job in part.jobs)),
        stop_at={check: severity for part in parts for check, severity in part.stop_at.items()},
        ignore=tuple(rule for part in parts for rule in part.ignore),
        frozen=tuple(pattern for part in parts for pattern in part.frozen),
        patience={check: steps for part in parts for check, steps in part.patience.items()},
        **common,
        runs_eagerly=any(part.runs_eagerly for part in parts),
        is_trial=any(part.is_trial for part in parts),
        settings={name: _merged_setting(name, parts, common) for name in DEFAULTS},
        own_patterns=frozenset().union(*(part.own_patterns for part in parts)),
    )


def _merged_setting(name: str, parts: Sequence[Options], common: Mapping[str, Any]) -> Setting:
    """Where the parts go their own ways, the value maps the jobs of each to what holds for it."""
    settings = [part.settings[name] for part in parts]
    chosen = [setting for setting in settings if setting.source != DEFAULT] or settings[:1]
    if name in common:
        return next((one for one in chosen if one.value == common[name]), Setting(common[name], DEFAULT))
    if name in PATTERN_OPTIONS:
        return reduce(Setting.joined, chosen)
    if all(setting.value == chosen[0].value for setting in settings):
        return chosen[0]
    by_job = {job.value: part.settings[name].value for part in parts for job in part.jobs}
    return Setting(by_job, "; ".join(dict.fromkeys(setting.source for setting in chosen)))


def checks_in_scope(jobs: frozenset[Job]) -> list[str]:
    return [*(check.name for check in CHECKS if check.job is None or check.job in jobs), INTERNAL_ERROR]


def _work(jobs: frozenset[Job]) -> tuple[frozenset[Job], tuple[str, ...], frozenset[Fact]]:
    """The jobs, their checks, and the facts that have to be collected for them."""
    checks = checks_of(jobs)
    facts = {Fact.GRADIENTS}.union(*(check.needs | check.uses for check in checks))
    if Job.STATISTICS in jobs:
        facts |= {Fact.STATISTICS, Fact.WEIGHT_CHANGES}  # the latter for the size of each update
    return jobs, tuple(check.name for check in checks if check.job), frozenset(facts)


def positive(name: str, value: Any) -> int:
    if isinstance(value, bool) or not isinstance(value, Integral):
        raise TypeError(f"{name} must be a whole number of 1 or more, got {value!r}")
    if int(value) < 1:
        raise ValueError(f"{name} must be 1 or more, got {value!r}")
    return int(value)


def _choice(name: str, value: Any, choices: Sequence[Any]) -> Any:
    alike = [choice for choice in choices if isinstance(value, type(choice))]
    if value not in alike:
        error = ValueError if alike else TypeError
        raise error(f"{name} must be one of {', '.join(map(repr, choices))}, got {value!r}")
    return value


def _strings(name: str, value: Any) -> list[str]:
    items = list(value) if isinstance(value, Iterable) and not isinstance(value, (str, bytes, Mapping)) else [value]
    for item in items:
        if not isinstance(item, str):
            raise TypeError(f"{name} must be a string or a sequence of strings, got {type(item).__name__} {item!r:.80}")
        if not item:
            raise ValueError(f"{name} must not hold an empty string, got {value!r}")
    return items


def _strict(name: str, value: Any) -> bool | str | list[str]:
    if isinstance(value, bool) or (isinstance(value, str) and value in SEVERITIES):
        return value
    if not isinstance(value, Iterable):
        raise TypeError(f"strict must be True, False, 'warning' or check names, got {value!r}")
    names = _strings(name, value)
    if unknown := [check for check in names if check not in ALL_NAMES]:
        raise ValueError(f"strict must be True, False, 'warning' or check names, got {unknown_check(unknown[0])}")
    return names


def _stop_at(strict: bool | str | list[str], scope: Sequence[str]) -> dict[str, Severity]:
    if not isinstance(strict, list):
        severity = Severity.WARNING if strict == "warning" else Severity.ERROR
        return {check.name: severity for check in CHECKS if strict and check.job and check.name in scope}
    if foreign := [name for name in strict if name not in scope]:
        raise ValueError(f"strict names {foreign[0]!r}, which this callback does not run; it runs: {', '.join(scope)}")
    notes_only = {check.name for check in CHECKS if check.severity is Severity.NOTE}
    return {name: Severity.NOTE if name in notes_only else Severity.WARNING for name in strict}


def _report(name: str, report: Any) -> bool | str:
    if isinstance(report, bool):
        return report
    if not isinstance(report, (str, os.PathLike)):
        raise TypeError(f"{name} must be True, False or a folder, got {report!r}")
    if not os.fspath(report):
        raise ValueError(f"{name} must be True, False or a folder, got an empty path")
    return str(os.fspath(report))


_VALIDATORS: dict[str, Callable[[str, Any], Any]] = {
    "strict": _strict,
    **dict.fromkeys(PATTERN_OPTIONS, _strings),
    **dict.fromkeys(("patience", "check_every_n_steps"), positive),
    "log_every_n_steps": lambda name, value: None if value is None else positive(name, value),
    "detail": partial(_choice, choices=("total", "layer", "parameter")),
    "explain": partial(_choice, choices=(True, False, "replay", "always")),
    "report": _report,
    **dict.fromkeys(("histograms", "verbose", "skip_nonfinite", "capture"), partial(_choice, choices=(True, False))),
}
