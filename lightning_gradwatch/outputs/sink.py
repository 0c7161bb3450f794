"""The base class of the outputs, and the delivery to them, which survives an output that fails."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from ..errors import warn
from ..findings import Finding
from .status import Status


class Sink:
    """An output overrides the events that it cares for. One that raises gives a warning, and is tried again later."""

    name = "an output"
    report = ""
    """Where the output has written the HTML report."""

    def epoch_starts(self, epoch: int) -> None:
        """The Trainer starts the epoch with this number."""

    def scalars(self, values: Mapping[str, float], status: Status) -> None:
        """There are numbers to log at `status.step`."""

    def findings(self, news: Sequence[Finding], status: Status) -> None:
        """The findings have changed. `news` holds those that are new, worst first."""

    def pictures(self, status: Status) -> None:
        """Write what is slow to draw."""

    def finish(self, status: Status) -> None:
        """The run is over."""


_LONGEST_PAUSE = 32
"""An output is left alone for at most this many publications, as a write to a dead server is slow to fail."""
_MAX_UNSENT_ROWS = 32


@dataclass
class _Outlet:
    """An output, and what it has yet to be given."""

    sink: Sink
    failures: int = 0
    pause: int = 0
    rows: deque[tuple[Mapping[str, float], int]] = field(default_factory=lambda: deque(maxlen=_MAX_UNSENT_ROWS))
    news: list[Finding] | None = None
    pictures: bool = False


class Delivery:
    """After a failure an output is tried again with a growing pause, and always when the run ends."""

    def __init__(self, sinks: Sequence[Sink]) -> None:
        self._outlets = [_Outlet(sink) for sink in sinks]
        self._complaints: set[str] = set()

    def epoch_starts(self, epoch: int) -> None:
        for outlet in self._outlets:
            if not outlet.pause:
                self._try(outlet, outlet.sink.epoch_starts, epoch)

    def catch_up(self, status: Status) -> None:
        """A publication begins."""
        for outlet in self._outlets:
            if outlet.failures:
                outlet.pause = max(0, outlet.pause - 1)
                self._send(outlet, status)

    def scalars(self, values: Mapping[str, float], status: Status) -> None:
        for outlet in self._outlets:
            outlet.rows.append((values, status.step))
            self._send(outlet, status)

    def findings(self, news: Sequence[Finding], status: Status) -> None:
        for outlet in self._outlets:
            outlet.news = [*(outlet.news or ()), *news]
            self._send(outlet, status)

    def pictures(self, status: Status) -> None:
        for outlet in self._outlets:
            outlet.pictures = True
            self._send(outlet, status)

    def finish(self, status: Status) -> None:
        report = next((outlet.sink.report for outlet in self._outlets if outlet.sink.report), "")
        for outlet in self._outlets:
            self._try(outlet, outlet.sink.finish, replace(status, report=report))
        self._outlets = []

    def _send(self, outlet: _Outlet, status: Status) -> None:
        if outlet.pause and status.outcome == "running":
            return
        sink, failures = outlet.sink, outlet.failures
        while outlet.rows:
            values, step = outlet.rows[0]
            then = status if step == status.step else replace(status, step=step, histograms={})
            if not self._try(outlet, sink.scalars, values, then):
                break
            outlet.rows.popleft()
        if outlet.news is not None and self._try(outlet, sink.findings, outlet.news, status):
            outlet.news = None
        if outlet.pictures and self._try(outlet, sink.pictures, status):
            outlet.pictures = False
        if outlet.failures == failures:
            outlet.failures = 0
        else:
            outlet.failures = failures + 1  # however many events it had waiting
            outlet.pause = min(2 ** min(failures, 16), _LONGEST_PAUSE)

    def _try(self, outlet: _Outlet, event: Callable[..., None], *args: Any) -> bool:
        try:
            event(*args)
        except Exception as error:
            outlet.failures += 1
            if (name := outlet.sink.name) not in self._complaints:
                self._complaints.add(name)
                warn(f"GradWatch cannot write to {name}, and goes on without: {type(error).__name__}: {error}")
            return False
        return True
