"""Quotes source code."""

from __future__ import annotations

import linecache
import sys

from ..findings import Location


def source_line(path: str, number: int) -> str:
    """The text that the line has now, as in a traceback, or an empty string."""
    linecache.checkcache(path)
    return linecache.getline(path, number).strip()


def cell_name(path: str) -> str:
    """What IPython's tracebacks call the cell that it keeps under this made-up path, or an empty string."""
    get_shell = getattr(sys.modules.get("IPython"), "get_ipython", None)
    name_of = getattr(getattr(get_shell and get_shell(), "compile", None), "format_code_name", None)
    return " ".join(name_of(path) or ()) if name_of else ""


def whole_statement(place: Location) -> str:
    """The line of a place, and those that follow until its brackets close."""
    text, number = place.source, place.line
    while text.count("(") > text.count(")") and (line := linecache.getline(place.path, number := number + 1)):
        text += " " + line.strip()
    return text
