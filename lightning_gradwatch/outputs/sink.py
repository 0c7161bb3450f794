"""What every output is."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from ..findings import Finding
from .status import Status


class Sink:
    """An output overrides the events that it cares for. One that raises gives a warning, and is tried again later."""

    name = "an output"
    draws = False
    """The output shows the picture of the gradient flow."""
    report = ""
    """Where the output has written the HTML report."""

    def scalars(self, values: Mapping[str, float], status: Status) -> None:
        """There are numbers to log at `status.step`."""

    def findings(self, news: Sequence[Finding], status: Status) -> None:
        """The findings have changed. `news` holds those that are new, worst first."""

    def pictures(self, status: Status) -> None:
        """It is time for what is slow to draw."""

    def finish(self, status: Status) -> None:
        """The run is over."""
