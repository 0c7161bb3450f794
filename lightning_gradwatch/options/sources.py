"""Reads the options that a team shares, from `GRADWATCH_<OPTION>` variables and from `[tool.gradwatch]`."""

from __future__ import annotations

import difflib
import os
import re
import sys
from contextlib import suppress
from pathlib import Path
from typing import Any

from ..errors import warn
from .schema import OPTIONS, Setting

if sys.version_info >= (3, 11):
    import tomllib
else:
    import tomli as tomllib

_PREFIX = "GRADWATCH_"
_NEARLY_OUR_TABLE = re.compile(r"(tool\.)?(lightning[-_])?grad[-_]?watch", re.IGNORECASE)


def from_environment() -> dict[str, Setting]:
    variables, settings = {_PREFIX + name.upper(): name for name in OPTIONS}, {}
    choices = f"the variables are: {', '.join(variables)}"
    for variable, text in os.environ.items():
        if not variable.startswith(_PREFIX) or not text.strip():
            continue
        if name := variables.get(variable):
            try:
                settings[name] = Setting(OPTIONS[name].from_text(text.strip()), variable)
            except ValueError as error:
                raise ValueError(f"{variable}: {error}") from None
        elif meant := _closest(variable.removeprefix(_PREFIX).lower(), cutoff=0.8):
            raise ValueError(f"{variable} is not an option (did you mean {_PREFIX}{meant.upper()}?); {choices}")
        else:  # a script may have a variable of its own, such as GRADWATCH_ENABLED
            warn(f"GradWatch ignores {variable}, which is not an option; {choices}")
    return settings


def from_project_file() -> dict[str, Setting]:
    if (path := _nearest_project_file()) is None:
        return {}
    source = f"[tool.gradwatch] in {path}"
    table = _table_in(path)
    settings = {}
    if not isinstance(table, dict):
        raise ValueError(f"{source} must be a table of options, got {table!r}")
    for key, value in table.items():
        name = key.replace("-", "_")
        if name not in OPTIONS:
            hint = f" (did you mean {meant!r}?)" if (meant := _closest(name.lower())) else ""
            raise ValueError(f"{source} has the unknown option {key!r}{hint}; the options are: {', '.join(OPTIONS)}")
        if name != key and name in table:
            raise ValueError(f"{source} has both {key!r} and {name!r}, which are one option")
        is_folder = name == "report" and isinstance(value, str) and value and "://" not in value
        settings[name] = Setting(str(path.parent / os.path.expanduser(value)) if is_folder else value, source)
    return settings


def _nearest_project_file() -> Path | None:
    with suppress(OSError):  # the working directory may be gone
        for folder in (Path.cwd(), *Path.cwd().parents):
            if os.path.isfile(path := folder / "pyproject.toml") and os.access(path, os.R_OK):
                return path
    return None


def _table_in(path: Path) -> Any:
    try:
        document = tomllib.loads(path.read_text(encoding="utf-8-sig"))
    except ValueError as error:  # the file may have nothing to do with GradWatch, so this must not end the run
        warn(f"GradWatch takes no options from {path}, which is not valid TOML in UTF-8: {error}")
        return {}
    tools = document["tool"] if isinstance(document.get("tool"), dict) else {}
    for table in (*document, *(f"tool.{name}" for name in tools if name != "gradwatch")):
        if _NEARLY_OUR_TABLE.fullmatch(table):
            warn(f"GradWatch ignores [{table}] in {path}: its table is [tool.gradwatch]")
    return tools.get("gradwatch", {})


def _closest(name: str, cutoff: float = 0.6) -> str:
    return next(iter(difflib.get_close_matches(name, OPTIONS, n=1, cutoff=cutoff)), "")
