"""Sorts the scalars into TensorBoard's sections, and adds text, the picture and histograms. Serves tensorboardX too."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from functools import lru_cache
from typing import Any

import numpy as np

from ..compat.loggers import only_forwards_to_torchs_writer, write_as_one_event
from ..findings import Finding
from ..options.schema import Options
from . import loggers
from .loggers import LoggerSink
from .status import Status

_SERIES = re.compile(r"gradwatch/(layers|params|optimizers|nonfinite)/(\w+)/")
_FLAGS = "gradwatch/flags/"


class TensorBoardSink(LoggerSink):
    """Writes to a `TensorBoardLogger`."""

    def __init__(self, logger: Any, options: Options) -> None:
        super().__init__(logger, options)
        self._has_written = False
        self._raised: set[str] = set()
        self._last_zero: dict[str, int] = {}
        """The latest step of each flag that has never been raised, and so has no card."""

    def scalars(self, values: Mapping[str, float], status: Status) -> None:
        if not self._has_written:
            self.findings([], status)
            self._has_written = True
        row = self._without_idle_flags(values, status.logged_step)
        for name, histogram in status.histograms.items():
            row[f"gradwatch/nonfinite/{name}"] = histogram.nonfinite
            if total := int(histogram.counts.sum()):
                edges, counts = histogram.edges.tolist(), histogram.counts.tolist()
                figures = edges[0], edges[-1], total, histogram.total, histogram.squares
                write = self.logger.experiment.add_histogram_raw
                write(f"gradwatch/{name}", *figures, edges[1:], counts, status.logged_step)
        by_tag = {_tag_of(key): value for key, value in row.items()}
        if only_forwards_to_torchs_writer(self.logger):
            write_as_one_event(self.logger, by_tag, status.logged_step)
        else:
            super().scalars(by_tag, status)

    def _without_idle_flags(self, values: Mapping[str, float], step: int) -> dict[str, float]:
        """A flag is written from the step on which it is first raised, after its last zero."""
        row = dict(values)
        for key in values:
            if not key.startswith(_FLAGS) or key in self._raised:
                continue
            if not values[key]:
                self._last_zero[key] = step
                del row[key]
                continue
            if key in self._last_zero:
                self.logger.log_metrics({key: 0}, step=self._last_zero[key])
            self._raised.add(key)
        return row

    def findings(self, news: Sequence[Finding], status: Status) -> None:
        if status.checks:
            self.logger.experiment.add_text("gradwatch/findings", loggers.summary(status), status.logged_step)
        self.logger.experiment.flush()

    def pictures(self, status: Status) -> None:
        if status.flow_picture:
            pixels = np.array(status.flow_picture)
            self.logger.experiment.add_image("gradwatch/gradient_flow", pixels, status.logged_step, dataformats="HWC")

    def finish(self, status: Status) -> None:
        self.findings([], status)


@lru_cache(maxsize=1 << 14)
def _tag_of(key: str) -> str:
    """TensorBoard makes a section of each first part of a tag, so each statistic's series get one of their own."""
    return _SERIES.sub(r"gradwatch_\1_\2/", key, count=1)
