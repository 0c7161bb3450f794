"""Writes the reports to any fsspec folder, so that a reader never sees half a file."""

from __future__ import annotations

import uuid
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress

from fsspec.core import url_to_fs

from ..findings import Finding
from . import html_report, json_report
from .sink import Sink
from .status import Status


class _ReportFile(Sink):
    """Writes a draft, and renames it."""

    def __init__(self, folder: str | Callable[[], str]) -> None:
        """Working out a logger's folder may need its server, so that waits for the first write."""
        self._folder = folder
        self.name = folder if isinstance(folder, str) else "the folder of the reports"

    @property
    def folder(self) -> str:
        if not isinstance(self._folder, str):
            self.name = self._folder = self._folder()
        return self._folder

    def write(self, name: str, text: str) -> None:
        files, folder = url_to_fs(self.folder)
        files.makedirs(folder, exist_ok=True)
        draft = f"{folder}/.{name}.{uuid.uuid4().hex}"
        try:
            files.pipe_file(draft, text.encode(errors="backslashreplace"))
            files.mv(draft, f"{folder}/{name}")
        except BaseException:
            with suppress(OSError):
                files.rm_file(draft)
            raise


class JsonReport(_ReportFile):
    """Rewrites `report.json` whenever the findings change."""

    _written = False

    def scalars(self, values: Mapping[str, float], status: Status) -> None:
        if not self._written:  # so that a bad folder shows at once, and no older run's report stays in its place
            self.finish(status)

    def findings(self, news: Sequence[Finding], status: Status) -> None:
        self.finish(status)

    def finish(self, status: Status) -> None:
        self.write("report.json", json_report.render(status))
        self._written = True


class HtmlReport(_ReportFile):
    """Rewrites `report.html` whenever pictures are drawn."""

    def pictures(self, status: Status) -> None:
        self.write("report.html", html_report.render(status))
        status.report = f"{self.folder}/report.html"
