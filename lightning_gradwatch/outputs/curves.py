"""Chooses the charts of the loss, the validation results, the gradient norm, the learning rate and the update ratio."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from ..findings import Finding, Severity
from ..record.history import Curve, Timeline
from ..record.norms import Spike
from .charts import Axis, Line, line_of, step_axis, value_axis

_MAX_VALIDATION_PANELS, _MARKED_SPIKES, _MAX_ONSETS, _MAX_LINES = 2, 3, 6, 6
_CHECKS_IN_A_LABEL = 5


class Panel(NamedTuple):
    """What one chart shows."""

    title: str
    curves: Mapping[str, Curve]
    from_zero: bool = True
    logarithmic_above: float = 100.0
    """The ratio of its highest value to its lowest."""
    kept_step: int | None = None
    clip_norm: float = 0.0
    spikes: Sequence[Spike] = ()
    shows_nonfinite: bool = True


class Chart(NamedTuple):
    """A panel that has been laid out. Without a finite value it has no `y`."""

    panel: Panel
    x: Axis
    y: Axis | None
    lines: list[Line]
    nonfinite_steps: list[int]


class Onset(NamedTuple):
    """The step on which some faults began."""

    step: int
    checks: str
    severity: Severity


def charts(timeline: Timeline, kept_step: int | None, marked: Sequence[Onset]) -> list[Chart]:
    if not timeline.norms.bins:
        return []
    panels = _panels(timeline, kept_step)
    points = [point for panel in panels for curve in panel.curves.values() for point in curve.bins.values()]
    steps = [step for point in points for step in (point.first_step, point.last_step)]
    steps += [onset.step for onset in marked]
    x = step_axis(min(steps), max(steps))
    return [_laid_out(panel, x) for panel in panels]


def onsets(findings: Sequence[Finding]) -> list[Onset]:
    """`findings` is worst first, and so the worst are kept."""
    by_step: dict[int, list[Finding]] = {}
    for finding in findings:
        if finding.severity is not Severity.NOTE:
            began = finding.step if finding.since is None else finding.since
            by_step.setdefault(began, []).append(finding)
    marked = []
    for step, found in list(by_step.items())[:_MAX_ONSETS]:
        checks = dict.fromkeys(f.check + ("" if f.resolved_at is None else " (resolved)") for f in found)
        marked.append(Onset(step, ", ".join(list(checks)[:_CHECKS_IN_A_LABEL]), found[0].severity))
    return sorted(marked)


def _panels(timeline: Timeline, kept_step: int | None) -> list[Panel]:
    history = timeline.validation
    validation_loss = history.curves.get(history.loss_key)
    losses = {"training": timeline.loss, "validation": validation_loss} if validation_loss else {"": timeline.loss}
    # The monitored values come first, and then what else validation has logged.
    keys = dict.fromkeys([*history.monitored, *history.curves])
    shown = [key for key in keys if key in history.curves and key != history.loss_key][:_MAX_VALIDATION_PANELS]
    return [
        Panel("Loss", losses, from_zero=False, kept_step=kept_step),
        Panel(
            "Gradient norm",
            _by_optimizer(timeline.norms_by_optimizer) or {"": timeline.norms},
            logarithmic_above=20.0,  # one spike must not flatten the rest
            clip_norm=timeline.clipping.norm,
            spikes=timeline.spikes[:_MARKED_SPIKES],
        ),
        *(Panel(key, {"": history.curves[key]}, from_zero=False, kept_step=kept_step) for key in shown),
        # A logarithmic axis would hide a zero, and a rate that cannot be read is stored as NaN.
        Panel("Learning rate", _by_optimizer(timeline.rates), logarithmic_above=math.inf, shows_nonfinite=False),
        Panel("Update / weight norm", {"": timeline.update_ratios}),
    ]


def _by_optimizer(curves: Mapping[str, Curve]) -> dict[str, Curve]:
    return {label.replace("_", ": ", 1) if len(curves) > 1 else "": curve for label, curve in curves.items()}


def _laid_out(panel: Panel, x: Axis) -> Chart:
    by_label = {label: curve.points() for label, curve in list(panel.curves.items())[:_MAX_LINES]}
    points = [point for own in by_label.values() for point in own]
    nonfinite_steps = [point.last_step for point in points if point.nonfinite and panel.shows_nonfinite]
    values = [value for point in points if point.count for value in (point.low, point.high)]
    if not values:
        return Chart(panel, x, None, [], nonfinite_steps)
    values += filter(None, [panel.clip_norm, *(spike.norm for spike in panel.spikes)])
    y = value_axis(min(values), max(values), from_zero=panel.from_zero, logarithmic_above=panel.logarithmic_above)
    return Chart(panel, x, y, [line_of(label, own, x, y) for label, own in by_label.items()], nonfinite_steps)
