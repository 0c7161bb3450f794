"""Sends the scalars to any Lightning logger, and writes the findings as Markdown for those that show text."""

from __future__ import annotations

import locale
import textwrap
from collections.abc import Mapping
from functools import lru_cache
from typing import Any

from ..findings import printable
from ..naming import text_digest
from ..options.schema import Options
from .sink import Sink
from .status import Status


def summary(status: Status) -> str:
    wrap = textwrap.TextWrapper(130, subsequent_indent=" " * 8, break_long_words=False, break_on_hyphens=False).wrap
    parts = [f"## GradWatch: {status.summary}"]
    for finding in status.findings:
        resolved = "" if finding.resolved_at is None else f", resolved at {finding.resolved_at}"
        # The block is indented, because backticks in a finding would close a fenced one.
        block = "\n".join("    " + part for line in str(finding).splitlines() for part in wrap(line))
        parts += [f"#### {finding.severity} `{finding.check}` at step {finding.step}{resolved}", block]
    return "\n\n".join(parts)


class LoggerSink(Sink):
    """Writes to any logger, through the methods that all of them have."""

    def __init__(self, logger: Any, options: Options) -> None:
        self.logger = logger
        self.options = options
        self.name = type(logger).__name__

    def scalars(self, values: Mapping[str, float], status: Status) -> None:
        self.logger.log_metrics(dict(values), step=status.step)

    def finish(self, status: Status) -> None:
        self.logger.save()


class CsvSink(LoggerSink):
    """Declares all columns in its first row, because each new one makes the logger rewrite its file."""

    _declared = False

    def scalars(self, values: Mapping[str, float], status: Status) -> None:
        row = values if self._declared else {**dict.fromkeys(status.all_keys()), **values}
        self.logger.log_metrics({_writable(key): value for key, value in row.items()}, step=status.step)
        self._declared = True


@lru_cache(maxsize=1 << 14)
def _writable(key: str) -> str:
    """Escape what the locale cannot encode. The logger writes later, outside our guard, where an error ends the run."""
    encoding = locale.getpreferredencoding(False)
    return printable(key).encode(encoding, "backslashreplace").decode(encoding)


class CometSink(LoggerSink):
    """Comet cuts a name of over 100 characters to its first 89, which would merge the layers of a deep model."""

    def scalars(self, values: Mapping[str, float], status: Status) -> None:
        super().scalars({_within(100, key): value for key, value in values.items()}, status)


def _within(length: int, key: str) -> str:
    if len(key) <= length:
        return key
    start = f"{key.rpartition('/')[0]}/{text_digest(key)}~"
    return start + key[len(start) - length :]
