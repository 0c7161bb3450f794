"""Sends the scalars to any Lightning logger."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from ..options import Options
from .sink import Sink
from .status import Status


class LoggerSink(Sink):
    def __init__(self, logger: Any, options: Options) -> None:
        self.logger, self.options = logger, options
        self.name = type(logger).__name__

    def scalars(self, values: Mapping[str, float], status: Status) -> None:
        self.logger.log_metrics(dict(values), step=status.step)

    def finish(self, status: Status) -> None:
        self.logger.save()


class CsvSink(LoggerSink):
    """Declares all columns in its first row, because each new one makes the logger rewrite its file."""

    _declared = False

    def scalars(self, values: Mapping[str, float], status: Status) -> None:
        blanks = {} if self._declared else dict.fromkeys(status.all_keys())
        self._declared = True
        self.logger.log_metrics({**blanks, **values}, step=status.step)
