"""What happens to a bug of ours, and how GradWatch warns: the training always goes on."""

from __future__ import annotations

import logging
import os
import sys
import threading
import traceback
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any, TypeVar

from .findings import Finding, GradWatchError, Severity, printable, without_password

_filters_lock = threading.RLock()


def warn(text: str) -> None:
    """Warn about the watcher's own trouble, which must not end the run even where warnings are errors."""
    text = "\n".join(map(printable, without_password(text).split("\n")))
    try:
        warnings.warn(text, stacklevel=1)
    except Warning:
        with suppress(OSError, ValueError):
            print(text, file=sys.stderr)


@contextmanager
def no_warnings() -> Iterator[None]:
    """The filters belong to the process, so two threads that restored them in the wrong order would mute it."""
    with _filters_lock, warnings.catch_warnings():
        warnings.simplefilter("ignore")
        yield


T = TypeVar("T")
INTERNAL_ERROR = "internal_error"
WHOLE = "GradWatch"
"""The part that is named when the failure cannot be narrowed down. The watcher is then off."""

_log = logging.getLogger("lightning_gradwatch")


class _Guard:
    """A class is several times faster than `contextmanager`, and every hook enters one."""

    __slots__ = ("_boundary", "_part")

    def __init__(self, boundary: Boundary, part: str) -> None:
        self._boundary = boundary
        self._part = part

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> bool:
        if not isinstance(error, Exception) or isinstance(error, GradWatchError):
            return False
        self._boundary.fail(self._part, error)
        return True


class Boundary:
    """Everything that torch or Lightning calls runs under `guard`, or hands its exception to `fail`."""

    def __init__(self) -> None:
        self.failures: dict[str, Finding] = {}
        """The first failure of each part."""
        self.step: Callable[[], int] = int
        self.on_failure: Callable[[str, Finding | None], bool] | None = None
        """Called on each internal error, with its finding the first time. Returns True if it reports the error."""

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(Boundary()), "failures": self.failures}

    def guard(self, part: str) -> _Guard:
        """Return a context manager that turns an exception of ours into a failure of `part`."""
        return _Guard(self, part)

    def run(self, part: str, action: Callable[..., T], *args: Any) -> T | None:
        """Call a function under `guard`. Returns None if it fails."""
        with _Guard(self, part):
            return action(*args)
        return None

    def fail(self, part: str, error: Exception) -> None:
        _log.debug("%s failed", part, exc_info=error)
        finding = None
        if part not in self.failures:
            finding = self.failures[part] = _internal_error(part, error, self.step())
        try:
            published = self.on_failure is not None and self.on_failure(part, finding)
        except Exception as further:
            _log.debug("reporting a failure failed", exc_info=further)
            published = False
        if finding and not published:
            warn(str(finding))


def _internal_error(part: str, error: BaseException, step: int) -> Finding:
    frames = traceback.extract_tb(error.__traceback__)
    trail = " < ".join(f"{os.path.basename(frame.filename)}:{frame.lineno}" for frame in frames[:-5:-1])
    return Finding(
        check=INTERNAL_ERROR,
        severity=Severity.WARNING,
        params=(),
        step=step,
        message=f"{part} failed, so a fault may go unreported",
        cause=f"a bug in GradWatch: {type(error).__name__}: {error} ({trail})",
        help="training is not affected; please report this text",
    )
