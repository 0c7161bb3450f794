"""Text and warnings that leave this package, made safe for the terminal and for the run."""

from __future__ import annotations

import re
import sys
import threading
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, suppress

# Control characters other than the tab, line separators, overrides of the writing direction, and lone surrogates.
_UNPRINTABLE = re.compile("[\x00-\x08\x0a-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")
_filters_lock = threading.RLock()


def printable(line: str) -> str:
    """One line of text, with escapes in place of the characters that a terminal would obey."""
    return _UNPRINTABLE.sub(lambda found: found[0].encode("unicode_escape").decode(), line)


def warn(text: str) -> None:
    """Warn about the watcher's own trouble, which must not end the run even where warnings are errors."""
    text = "\n".join(map(printable, text.split("\n")))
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
