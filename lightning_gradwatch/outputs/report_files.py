"""Writes the reports into a folder that other runs may use too."""

from __future__ import annotations

import re
from collections.abc import Callable, Mapping, Sequence

from ..findings import Finding, without_secrets
from . import html_report, json_report
from .files import Folder, names_aside
from .sink import Sink
from .status import Status

REPORTS = ("report.json", "report.html")
_ANY_REPORT = re.compile(r"report(\.\d+)?\.json")
_BYTES_UP_TO_THE_ID = 256


class ReportFiles(Sink):
    """Rewrites `report.json` whenever the findings change, and both reports whenever pictures are drawn."""

    def __init__(self, path: str | Callable[[], str]) -> None:
        """Working out a logger's folder may need its server, so that waits for the first write."""
        self.name = path if isinstance(path, str) else "the folder of the reports"
        self._path = path
        self._file: str | None = None

    def scalars(self, values: Mapping[str, float], status: Status) -> None:
        if self._file is None:  # so that a bad folder shows at once, and no older run's report stays in its place
            self._write(status, page=False)

    def findings(self, news: Sequence[Finding], status: Status) -> None:
        self._write(status, page=False)

    def pictures(self, status: Status) -> None:
        self._write(status, page=True)

    def _write(self, status: Status, *, page: bool) -> None:
        if not isinstance(self._path, str):
            self.name = self._path = self._path()
        folder = Folder(self._path)
        with folder.locked():
            self._file = self._own_file(folder, status.run_id)
            if page:
                folder.write_text(name := self._file.replace(".json", ".html"), html_report.render(status))
                self.report = f"{without_secrets(self._path)}/{name}"
            folder.write_text(self._file, json_report.render(status))  # last, so that its cost includes the page's

    def _own_file(self, folder: Folder, run_id: str) -> str:
        """The newest run takes `report.json` and renames what is there. A run that is still going follows its file."""
        names = folder.names()
        if self._file:
            reports = sorted(filter(_ANY_REPORT.fullmatch, names), key=lambda name: name != self._file)
            for name in reports:
                if run_id.encode() in folder.read_start(name, _BYTES_UP_TO_THE_ID):
                    return name
        for name, new_name in names_aside(REPORTS, names.__contains__).items():
            folder.rename(name, new_name)
        return REPORTS[0]
