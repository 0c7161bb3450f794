"""`gradwatch compare`: how one run differs from another. Causes come before their symptoms."""

from __future__ import annotations

from collections.abc import Iterator

from ..core.naming import listing
from .layer_changes import layer_changes
from .model_changes import model_changes
from .outcome_changes import ending_changes, finding_changes, loss_change
from .reports import Report
from .setup_changes import setup_changes

_MOST_LINES, _MOST_NAMES, _NO_LIMIT = 8, 4, 10**9
"""For each kind of difference, and in each line."""


def compare(a: Report, b: Report, *, everything: bool = False) -> tuple[list[str], bool]:
    """The lines to print, and whether the runs differ."""
    most_lines, most_names = (_NO_LIMIT, _NO_LIMIT) if everything else (_MOST_LINES, _MOST_NAMES)
    layers, shared_steps = layer_changes(a, b, most_names)
    lines = []
    for found in (
        model_changes(a, b, most_names),
        setup_changes(a, b),
        finding_changes(a, b),
        ending_changes(a, b),
        layers,
        loss_change(a, b),
    ):
        changes = list(found)
        lines += changes[:most_lines]
        if len(changes) > most_lines:
            lines.append(f"... and {len(changes) - most_lines} more of this kind; --all lists them")
    about = [f"{side}: {run.path} {run.ending}: {run.verdict}" for side, run in (("A", a), ("B", b))]
    remarks = [*_limits(a, b, shared_steps), *(_circumstances(a, b) if lines else ())]
    return [*(lines or ["No difference."]), "", *about, *remarks], bool(lines)


def _limits(a: Report, b: Report, shared_steps: bool) -> Iterator[str]:
    """What could not be compared, so that "No difference" says no more than it knows."""
    for side, run, other in (("A", a, b), ("B", b, a)):
        if checks := list(dict.fromkeys(fault.check for fault in other.faults if not run.ran(fault.check))):
            yield f"Not compared: the findings of {listing(checks)}, which {side} did not check."
        if run.model is None:
            yield f"Not compared: the model, settings and layers, as {side} is from GradWatch {run.package_version}."
    if not shared_steps and a.model is not None and b.model is not None:
        yield "Not compared: the layers, as the runs have no measured step in common."


def _circumstances(a: Report, b: Report) -> Iterator[str]:
    """They are no difference in the training, but may explain one."""
    for name in ("torch", "lightning"):
        if name in a.setup and name in b.setup and a.setup[name] != b.setup[name]:
            yield f"Also: {name} {a.setup[name]} -> {b.setup[name]}"
    if a.package_version != b.package_version:
        yield f"Also: GradWatch {a.package_version} -> {b.package_version}"
    for name in ("ignore", "frozen", "patience", "explain", "skip_nonfinite"):
        if name in a.options and name in b.options and a.options[name] != b.options[name]:
            yield f"Also: GradWatch's {name} {a.options[name]} -> {b.options[name]}"
