"""Reads the options that a team shares, from `GRADWATCH_<OPTION>` variables and from `[tool.gradwatch]`."""

from __future__ import annotations

import difflib
import json
import os
import re
import sys
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

from ..core.facts import Job
from ..core.notices import warn
from ..core.options import Setting
from ..core.switches import SWITCHES
from .options import DEFAULTS, PATTERN_OPTIONS, parse_options

if sys.version_info >= (3, 11):
    import tomllib
else:
    import tomli as tomllib

_PREFIX = "GRADWATCH_"
_WORDS = ("warning", "error", "replay", "always", "total", "layer", "parameter")
_OUR_TABLE = re.compile(r"""^[\s\[]*(["']?tool["']?\s*\.\s*["']?gradwatch(?![\w-])|gradwatch\s*(\.|=\s*\{))""", re.M)
"""The start of a line that opens the table or sets a key in it."""
_NEARLY_OUR_TABLE = re.compile(r"(tool\.)?(lightning[-_])?grad[-_]?watch", re.IGNORECASE)


def shared_settings() -> Iterator[tuple[str, Setting]]:
    """Each option with its checked value, those of the environment first."""
    for name, setting in (*_from_environment(), *_from_project_file()):
        try:
            parse_options(Job, **{name: setting.value})
        except (TypeError, ValueError) as error:
            is_quoted = isinstance(setting.value, str) and setting.value.lower() in ("true", "false")
            hint = f"write {name} = {setting.value.lower()}, without quotes: " if is_quoted else ""
            raise ValueError(f"{setting.source}: {hint}{error}") from None
        yield name, setting


def _from_environment() -> Iterator[tuple[str, Setting]]:
    variables = {_PREFIX + name.upper(): name for name in DEFAULTS}
    for variable, text in os.environ.items():
        if not variable.startswith(_PREFIX) or not text.strip():
            continue
        if name := variables.get(variable):
            yield name, Setting(_from_text(name, text.strip(), variable), variable)
            continue
        choices = f"the variables are: {', '.join(variables)}"
        if meant := _closest(variable.removeprefix(_PREFIX).lower(), cutoff=0.8):
            raise ValueError(f"{variable} is not an option (did you mean {_PREFIX}{meant.upper()}?); {choices}")
        # A script may have a variable of its own, such as GRADWATCH_ENABLED.
        warn(f"GradWatch ignores {variable}, which is not an option; {choices}")


def _from_text(name: str, text: str, variable: str) -> Any:
    word = text.lower()
    if name in ("patience", "log_every_n_steps", "check_every_n_steps"):
        return int(text) if re.fullmatch(r"[+-]?\d+(_\d+)*", text) else text
    if name not in PATTERN_OPTIONS and word in SWITCHES:
        return SWITCHES[word]
    if name in ("strict", "explain", "detail") and word in _WORDS:
        return word
    if name not in ("strict", *PATTERN_OPTIONS):
        return text
    if not text.startswith("["):
        return [entry.strip() for entry in text.split(",") if entry.strip()]
    try:
        return json.loads(text)
    except ValueError:
        raise ValueError(f'{variable} must be a list such as a,b or ["a", "b"], got {text!r}') from None


def _from_project_file() -> Iterator[tuple[str, Setting]]:
    if (path := _nearest_project_file()) is None:
        return
    source = f"[tool.gradwatch] in {path}"
    table = _table_in(path)
    if not isinstance(table, dict):
        raise ValueError(f"{source} must be a table of options, got {table!r}")
    for key, value in table.items():
        name = key.replace("-", "_")
        if name not in DEFAULTS:
            hint = f" (did you mean {meant!r}?)" if (meant := _closest(name.lower())) else ""
            raise ValueError(f"{source} has the unknown option {key!r}{hint}; the options are: {', '.join(DEFAULTS)}")
        if name != key and name in table:
            raise ValueError(f"{source} has both {key!r} and {name!r}, which are one option")
        is_folder = name == "report" and isinstance(value, str) and value and "://" not in value
        yield name, Setting(str(path.parent / os.path.expanduser(value)) if is_folder else value, source)


def _nearest_project_file() -> Path | None:
    with suppress(OSError):  # the working directory may be gone
        for folder in (Path.cwd(), *Path.cwd().parents):
            if os.path.isfile(path := folder / "pyproject.toml") and os.access(path, os.R_OK):
                return path
    return None


def _table_in(path: Path) -> Any:
    content = b"\n".join(path.read_bytes().splitlines())
    try:
        document = tomllib.loads(content.decode("utf-8-sig"))
    except ValueError as error:
        # Whatever its encoding is, these bytes show whether the file has anything to say to us.
        if not _OUR_TABLE.search(content.replace(b"\0", b"").decode("ascii", "ignore")):
            return {}
        problem = "is not saved as UTF-8" if isinstance(error, UnicodeError) else "is not valid TOML"
        raise ValueError(f"{path} has a [tool.gradwatch] table, but {problem}: {error}") from None
    tools = document["tool"] if isinstance(document.get("tool"), dict) else {}
    for table in (*document, *(f"tool.{name}" for name in tools if name != "gradwatch")):
        if _NEARLY_OUR_TABLE.fullmatch(table):
            warn(f"GradWatch ignores [{table}] in {path}: its table is [tool.gradwatch]")
    return tools.get("gradwatch", {})


def _closest(name: str, cutoff: float = 0.6) -> str:
    return next(iter(difflib.get_close_matches(name, DEFAULTS, n=1, cutoff=cutoff)), "")
