"""Text and warnings that leave this package, made safe for the terminal and for the run."""

from __future__ import annotations

import sys
import threading
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from ..findings import printable, without_password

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
