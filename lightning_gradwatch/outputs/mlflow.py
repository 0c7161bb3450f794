"""Gives MLflow keys that it accepts, and the findings and reports as artifacts."""

from __future__ import annotations

import re
import zlib
from collections.abc import Mapping, Sequence
from functools import lru_cache

from ..findings import Finding
from . import html_report, json_report, markdown
from .loggers import LoggerSink
from .status import Status

_LONGEST_KEY = 230


class MlflowSink(LoggerSink):
    """For `MLFlowLogger`."""

    def scalars(self, values: Mapping[str, float], status: Status) -> None:
        super().scalars({legal_key(key): value for key, value in values.items()}, status)

    def findings(self, news: Sequence[Finding], status: Status) -> None:
        self._store("findings.md", markdown.summary(status))
        if self.options.report:
            self._store("report.json", json_report.render(status))

    def pictures(self, status: Status) -> None:
        if self.options.report:
            self._store("report.html", html_report.render(status))

    def finish(self, status: Status) -> None:
        self.findings([], status)

    def _store(self, name: str, text: str) -> None:
        self.logger.experiment.log_text(self.logger.run_id, text, f"gradwatch/{name}")


@lru_cache(maxsize=4096)
def legal_key(key: str) -> str:
    """A key that has to be altered gets a checksum, so that two keys never become one."""
    legal = re.sub(r"[^a-zA-Z0-9_/. -]|(?<=/)[./]|/$", "_", key)[:_LONGEST_KEY]
    return key if legal == key else f"{legal}-{zlib.crc32(key.encode()):08x}"
