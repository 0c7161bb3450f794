"""Quotes source code."""

from __future__ import annotations

import ast
import linecache
import sys
from functools import lru_cache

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


def calls_at(place: Location) -> list[ast.Call]:
    """Return the syntax of the calls that span a line, or nothing if the source cannot be had."""
    try:
        tree = _parsed("".join(linecache.getlines(place.path)))
    except SyntaxError:  # the file is being edited
        return []
    calls = (node for node in ast.walk(tree) if isinstance(node, ast.Call))
    return [call for call in calls if call.lineno <= place.line <= (call.end_lineno or call.lineno)]


_parsed = lru_cache(maxsize=8)(ast.parse)
