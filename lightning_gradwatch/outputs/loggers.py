"""Sends the scalars to any Lightning logger."""

from __future__ import annotations

import locale
import textwrap
from collections.abc import Mapping
from functools import lru_cache
from typing import Any

from ..findings import printable
from ..options.schema import Options
from .sink import Sink
from .status import Status


def summary(status: Status) -> str:
    parts = [f"## GradWatch: {status.summary}"]
    for finding in status.findings:
        state = f"at step {finding.step}" + (
            "" if finding.resolved_at is None else f", resolved at {finding.resolved_at}"
        )
        # Indentation, unlike a fence, cannot be closed from inside.
        block = "\n".join("    " + line for line in _wrapped(str(finding)))
        parts += [f"#### {finding.severity} `{finding.check}` {state}", block]
    return "\n\n".join(parts)


def _wrapped(text: str) -> list[str]:
    wrap = textwrap.TextWrapper(130, subsequent_indent=" " * 8, break_long_words=False, break_on_hyphens=False).wrap
    return [part for line in text.splitlines() for part in wrap(line)]


class LoggerSink(Sink):
    """Writes to a logger of which only `log_metrics` is known."""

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
        self.logger.log_metrics(
            {_writable(key): value for key, value in {**blanks, **values}.items()}, step=status.step
        )
        self._declared = True


@lru_cache(maxsize=1 << 14)
def _writable(key: str) -> str:
    """The logger opens its file in the locale's encoding, and later, where a failure would end the run."""
    encoding = locale.getpreferredencoding(False)
    return printable(key).encode(encoding, "backslashreplace").decode(encoding)
