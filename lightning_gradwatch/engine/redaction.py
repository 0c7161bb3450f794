"""Takes paths and source code out of the state that goes into a checkpoint, as checkpoints get published."""

from __future__ import annotations

import linecache
import os
import re
import sys
from collections.abc import Mapping
from types import ModuleType
from typing import Any

from ..findings import Location
from ..naming import text_digest

_PROSE = ("message", "cause", "help", "text", "behind")
_FOLDERS = re.compile(r"(?<![\w.)\]/])(?:\w+://|[A-Za-z]:\\|\\\\|/)(?=\S)(?:[^/\\\n;`]*[/\\])+")
"""What comes before the last name of an absolute path or a URL."""


def redacted(state: Any, key: str = "") -> Any:
    """A copy in which each location has a relative path and a digest of its line, and no text has a folder."""
    if _is_location(state):
        path = Location(state["path"], 0).short.removesuffix(":0")
        path = os.path.basename(path) if os.path.isabs(path) else path
        return {**state, "path": path, "source": "", "digest": state.get("digest") or text_digest(state["source"])}
    if isinstance(state, dict):
        return {name: redacted(value, name) for name, value in state.items()}
    if isinstance(state, list):
        return [redacted(value) for value in state]
    return _FOLDERS.sub("", state) if key in _PROSE and isinstance(state, str) else state


def with_sources(state: Any) -> Any:
    """A copy in which each redacted location has its path and source again, if a loaded file still has that line."""
    if _is_location(state):
        place = {name: value for name, value in state.items() if name != "digest"}
        return {**place, **_find_line(state["path"], state["digest"])} if "digest" in state else place
    if isinstance(state, Mapping):
        return {name: with_sources(value) for name, value in state.items()}
    return [with_sources(value) for value in state] if isinstance(state, list) else state


def _is_location(value: Any) -> bool:
    return isinstance(value, dict) and isinstance(value.get("path"), str) and isinstance(value.get("source"), str)


def _find_line(path: str, digest: str) -> dict[str, str]:
    modules = (module for module in list(sys.modules.values()) if type(module) is ModuleType)
    loaded = [*(vars(module).get("__file__") for module in modules), *linecache.cache]
    for file in loaded:
        if isinstance(file, str) and (os.sep + file).endswith(os.sep + path):
            linecache.checkcache(file)
            for source in map(str.strip, linecache.getlines(file)):
                if text_digest(source) == digest:
                    return {"path": file, "source": source}
    return {}
