"""The state of a run at one moment, as the outputs see it, and the verdict on it."""

from __future__ import annotations

import base64
import io
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import numpy.typing as npt
from numpy.lib.stride_tricks import sliding_window_view

from ..findings import Finding, Severity
from ..measure.histograms import Histogram
from ..naming import count, format_number
from ..options.schema import Setting
from ..record.arrays import Mask
from ..record.history import LossHistory, Point, Timeline
from ..record.params import Params
from ..record.stats import StatsTable
from . import curves
from .layer_map import layer_map

if TYPE_CHECKING:
    from PIL.Image import Image

_NOTICEABLE_SHARE, _NOTICEABLE_SECONDS = 0.05, 10.0
"""In a run that loses less time, the share is mostly that of the first traces and the last report."""


@dataclass(frozen=True)
class Cost:
    """The watcher's part in the time of the whole fit so far."""

    seconds: float
    """That time."""
    steps: int
    parts: Mapping[str, float]
    """The share of each part of the watcher."""
    remedy: str
    """The change of option that would save most."""

    @property
    def share(self) -> float:
        return sum(self.parts.values())

    @property
    def is_noticeable(self) -> bool:
        return self.share > _NOTICEABLE_SHARE and self.share * self.seconds > _NOTICEABLE_SECONDS

    def __str__(self) -> str:
        parts = ", ".join(f"{part} {share:.1%}" for part, share in self.parts.items() if share >= 0.0005)
        return f"watching took {self.share:.1%} of the run's time" + (f" ({parts})" if parts else "")


class Verdict(NamedTuple):
    """The colour is "red", "amber", "green" or "grey"."""

    colour: str
    text: str
    """Such as "1 error and 2 warnings in 100 steps"."""
    note: Finding | None = None
    """The note that has made it grey."""


NOT_WATCHED = Verdict("grey", "no step has been watched")
_MAX_SHOWN_KEYS = 2
_RECENT_ENOUGH = 0.8
"""A loss that was last seen before this share of the run is not its end."""


@dataclass(frozen=True)
class Status:
    """All that an output may read."""

    run_id: str
    """Tells this fit's report from those of other runs in the same folder."""
    step: int
    watched_steps: int
    findings: list[Finding]
    """Worst first."""
    history: list[tuple[Finding, str]]
    """Every finding in order, with its state."""
    checks: tuple[str, ...]
    table: Params
    figures: StatsTable
    timeline: Timeline
    all_keys: Callable[[], list[str]]
    """Every key that the run may log."""
    settings: Mapping[str, Setting]
    recipe: Mapping[str, Any]
    """The optimizers and the settings of the loop."""
    shapes: Callable[[], list[list[int]]]
    """Returns the shape of each slot."""
    cost: Callable[[], Cost | None]
    """Returns the cost, or None until enough steps have been timed."""
    kept_score: Callable[[], tuple[str, float] | None]
    """Returns the monitored key and its value for the best checkpoint that has been saved."""
    loss: LossHistory
    skipped_steps: int
    unchecked: Sequence[str]
    """The checks that cannot see this setup."""
    doubts: Sequence[Finding]
    """The notes that turn the verdict grey."""
    outcome: str
    """The outcome is "running", "finished" or "failed"."""
    interrupted: bool
    """What made it fail was Ctrl-C or SIGTERM."""
    incomplete: bool
    """Some of the run could not be checked."""
    cannot_reach_rank_zero: bool
    """The new findings cannot reach rank 0."""
    histograms: Mapping[str, Histogram] = field(default_factory=dict)
    report: str = ""
    """Where the HTML report has been written."""
    step_offset: int = 0
    """How far the loop's own count of steps is ahead of `step`."""

    @property
    def logged_step(self) -> int:
        """The step at which the loop itself logs what happened on `step`."""
        return self.step + self.step_offset

    def open(self, severity: Severity) -> list[Finding]:
        return [finding for finding in self.findings if finding.severity is severity and finding.resolved_at is None]

    @cached_property
    def verdict(self) -> Verdict:
        """Sums the run up in a colour and a sentence. Green means that it was checked, and that it learned."""
        steps = count(self.watched_steps, "step")
        faults = [count(len(found), s.value) for s in (Severity.ERROR, Severity.WARNING) if (found := self.open(s))]
        resolved = sum(f.resolved_at is not None and f.severity is not Severity.NOTE for f in self.findings)
        text = f"{' and '.join(faults) or ('no open faults' if resolved else 'no faults found')} in {steps}"
        text += f", {resolved} resolved" if resolved else ""
        if faults:
            return Verdict("red" if self.open(Severity.ERROR) else "amber", text)
        if not self.checks:
            return Verdict("grey", f"statistics taken in {steps}")
        if obstacle := _obstacle(self):
            notes = sorted(self.open(Severity.NOTE), key=lambda note: not note.params)
            return Verdict("grey", f"could not judge {steps}: {obstacle}", notes[0] if notes else None)
        if self.doubts and (self.outcome != "failed" or self.interrupted):
            return Verdict("grey", f"{text}, but {self.doubts[0].message}", self.doubts[0])
        doubt = _doubt(self)
        return Verdict("grey", f"{text}, but {doubt}") if doubt else Verdict("green", text)

    @property
    def summary(self) -> str:
        """The verdict, and what it rests on."""
        counts, losses = self.parameter_counts, self.losses
        facts = [f"{counts['trained']:,} of {count(counts['total'], 'tensor')} trained"]
        if losses:
            facts.append(f"loss {format_number(losses[0])} to {format_number(losses[1])}")
        validation = self.timeline.validation
        shown = [key for key in validation.main_keys() if key in validation.latest][:_MAX_SHOWN_KEYS]
        facts += [f"{key} {format_number(validation.latest[key])}" for key in shown]
        parts = [f"{self.verdict.text} ({', '.join(facts)})"]
        if (note := self.verdict.note) and note not in self.doubts:
            parts.append(note.headline)
        if counts["frozen"]:
            parts.append(f"{counts['frozen']:,} frozen")
        if self.skipped_steps:
            parts.append(f"{count(self.skipped_steps, 'step')} skipped")
        if self.not_checked:
            parts.append(f"not checked: {', '.join(self.not_checked)}")
        return "; ".join(parts)

    @cached_property
    def trained(self) -> Mask:
        """A parameter is trained if a gradient has gone into an update, and no fault says that it stood still."""
        table = self.table
        return table.real & ((table.had_nonzero & (table.has_moved | (self.flags == ""))) | table.updated_externally)

    @property
    def parameter_counts(self) -> dict[str, int]:
        real, trained = self.table.real, self.trained
        frozen = real & ~self.table.trainable & ~trained
        return {"total": int(real.sum()), "trained": int(trained.sum()), "frozen": int(frozen.sum())}

    @property
    def losses(self) -> tuple[float, float] | None:
        """At the start and at the end, unless the loop has kept the latest ones out of sight."""
        loss = self.loss
        if loss.ended_nonfinite:
            return loss.first, math.nan
        return (loss.first, loss.latest) if loss.recent and loss.seen_at >= _RECENT_ENOUGH * self.step - 1 else None

    @property
    def not_checked(self) -> list[str]:
        """Checks that the setup has turned off, and parameters that are trained out of sight or cannot be read."""
        out_of_sight = int((self.table.updated_externally & (self.table.steps == 0)).sum()) if self.checks else 0
        unreadable = int(self.table.unreadable.sum())
        tensors = {"that no observed optimizer updates": out_of_sight, "that cannot be read": unreadable}
        return [*self.unchecked, *(f"{count(number, 'tensor')} {why}" for why, number in tensors.items() if number)]

    @cached_property
    def flags(self) -> npt.NDArray[np.str_]:
        """For each slot, the checks that flag it, as one text."""
        flagged: dict[str, list[str]] = {}
        for finding in (*self.open(Severity.ERROR), *self.open(Severity.WARNING)):
            for name in finding.params:
                flagged.setdefault(name, []).append(finding.check)
        return np.array([", ".join(dict.fromkeys(flagged.get(name, ()))) for name in self.table.names], str)

    @cached_property
    def flow_picture(self) -> Image | None:
        from .layer_picture import paint  # the commands, and a run without a report, need no Pillow

        layers = layer_map(self.timeline.params, self.table, self.flags)
        return paint(layers) if layers else None

    @cached_property
    def flow_as_base64(self) -> str:
        png = io.BytesIO()
        if self.flow_picture:
            self.flow_picture.save(png, "png")
        return base64.b64encode(png.getvalue()).decode()

    @cached_property
    def onsets(self) -> list[curves.Onset]:
        return curves.onsets(self.findings)

    @cached_property
    def charts(self) -> list[curves.Chart]:
        return curves.charts(self.timeline, self.kept_step, self.onsets)

    @cached_property
    def kept_step(self) -> int | None:
        """The step after which the best checkpoint was saved, to within one bin of the history."""
        kept = self.kept_score()
        return self.timeline.validation.step_of(*kept) if kept else None


_LEAST_FALL, _LOST_AGAIN = 0.02, 0.2
"""The share of its start by which a loss must fall, and the share of that fall which it must not give back."""


def _obstacle(status: Status) -> str:
    table = status.table
    if status.incomplete:
        return "some of the run could not be checked"
    stood_still = (table.largest_update_rms >= 0).any() and not (table.has_moved | table.updated_externally).any()
    return "no weight has changed" if stood_still or not status.trained.any() else ""


def _doubt(status: Status) -> str:
    if status.outcome == "failed" and not status.interrupted:
        return "then the run failed"
    if status.losses is None:
        return "the loss was not seen"
    if status.loss.ended_nonfinite:
        return "the last loss was not finite"
    return _of_the_loss([point for point in status.timeline.loss.points() if point.count], status.loss.first)


def _of_the_loss(points: list[Point], first: float) -> str:
    """Compare the means of some neighbouring points, at the start, at their lowest and at the end."""
    means = np.array([point.mean for point in points])
    if not (width := max(len(means) // 10, min(5, len(means) // 2))):
        return "that is too short for the loss to fall"
    smooth = sliding_window_view(means, width).mean(1)
    noise = 2 * np.sqrt(np.mean(np.diff(means[-width - 1 :]) ** 2) / width) if width > 1 else 0.0
    # The first loss may be a low outlier. Then the start is where the loss stood once any first leap was over.
    after_the_opening = smooth[min(width, len(smooth) - 1)]
    start, end = min(smooth[0], max(first + noise, after_the_opening)), smooth[-1]
    lowest = int(smooth.argmin())
    best, step = smooth[lowest], points[lowest + width // 2].first_step
    if end - best > max(2 * noise, _LOST_AGAIN * (start - best), _LEAST_FALL * abs(start)):
        return f"the loss rose from {format_number(best)} at step {step} to {format_number(end)}"
    return "" if start - end > max(noise, _LEAST_FALL * abs(start)) else "the loss did not clearly fall"
