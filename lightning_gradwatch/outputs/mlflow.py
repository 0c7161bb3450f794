"""Gives MLflow keys that it accepts, and the findings and reports as artifacts."""

from __future__ import annotations

import re
import tempfile
import zlib
from collections.abc import Mapping, Sequence
from functools import lru_cache
from pathlib import Path

from ..findings import Finding
from . import html_report, json_report, loggers
from .files import names_aside
from .loggers import LoggerSink
from .report_files import REPORTS
from .status import Status

_LONGEST_KEY = 230


class MlflowSink(LoggerSink):
    """Writes to an `MLFlowLogger`."""

    _is_cleared = False

    def scalars(self, values: Mapping[str, float], status: Status) -> None:
        super().scalars({legal_key(key): value for key, value in values.items()}, status)

    def findings(self, news: Sequence[Finding], status: Status) -> None:
        self._store("findings.md", loggers.summary(status))
        if self.options.report:
            self._store("report.json", json_report.render(status))

    def pictures(self, status: Status) -> None:
        if self.options.report:
            self._store("report.html", html_report.render(status))

    def finish(self, status: Status) -> None:
        self.findings([], status)

    def _store(self, name: str, text: str) -> None:
        if not self._is_cleared:
            self._keep_earlier_reports()
            self._is_cleared = True
        self.logger.experiment.log_text(self.logger.run_id, text, f"gradwatch/{name}")

    def _keep_earlier_reports(self) -> None:
        """An artifact cannot be renamed, so it is copied before it is overwritten."""
        client, run = self.logger.experiment, self.logger.run_id
        stored = {Path(item.path).name for item in client.list_artifacts(run, "gradwatch")}
        for name, new_name in names_aside(("findings.md", *REPORTS), stored.__contains__).items():
            with tempfile.TemporaryDirectory() as folder:
                text = Path(client.download_artifacts(run, f"gradwatch/{name}", folder)).read_text(encoding="utf-8")
            client.log_text(run, text, f"gradwatch/{new_name}")


@lru_cache(maxsize=4096)
def legal_key(key: str) -> str:
    """A key that has to be altered gets a checksum, so that two keys never become one."""
    legal = re.sub(r"[^a-zA-Z0-9_/. -]|(?<=/)[./]|/$", "_", key)[:_LONGEST_KEY]
    return key if legal == key else f"{legal}-{zlib.crc32(key.encode()):08x}"
