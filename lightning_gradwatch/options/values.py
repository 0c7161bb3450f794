"""Validates the value of one option, and reads one from the text of an environment variable."""

from __future__ import annotations

import json
import os
from collections.abc import Iterable, Mapping, Sequence
from numbers import Integral
from typing import Any

SWITCHES = {**dict.fromkeys(("1", "true", "on", "yes"), True), **dict.fromkeys(("0", "false", "off", "no"), False)}


SEVERITIES = ("error", "warning")
"""The values of `strict` that are no check's name."""


def positive(name: str, value: Any) -> int:
    if isinstance(value, bool) or not isinstance(value, Integral):
        raise TypeError(f"{name} must be a whole number of 1 or more, got {value!r}")
    if int(value) < 1:
        raise ValueError(f"{name} must be 1 or more, got {value!r}")
    return int(value)


def choice(name: str, value: Any, choices: Sequence[Any]) -> Any:
    alike = [choice for choice in choices if isinstance(value, type(choice))]
    if value not in alike:
        error = ValueError if alike else TypeError
        raise error(f"{name} must be one of {', '.join(map(repr, choices))}, got {value!r}")
    return value


def strings(name: str, value: Any) -> list[str]:
    items = list(value) if isinstance(value, Iterable) and not isinstance(value, (str, bytes, Mapping)) else [value]
    for item in items:
        if not isinstance(item, str):
            raise TypeError(f"{name} must be a string or a sequence of strings, got {type(item).__name__} {item!r:.80}")
        if not item:
            raise ValueError(f"{name} must not hold an empty string, got {value!r}")
    return items


def strictness(name: str, value: Any) -> bool | str | list[str]:
    if isinstance(value, bool) or (isinstance(value, str) and value in SEVERITIES):
        return value
    if not isinstance(value, Iterable):
        raise TypeError(f"{name} must be True, False, 'warning' or check names, got {value!r}")
    return strings(name, value)


def folder(name: str, report: Any) -> bool | str:
    if isinstance(report, bool):
        return report
    if not isinstance(report, (str, os.PathLike)):
        raise TypeError(f"{name} must be True, False or a folder, got {report!r}")
    if not os.fspath(report):
        raise ValueError(f"{name} must be True, False or a folder, got an empty path")
    return str(os.fspath(report))


def word_from_text(text: str) -> bool | str:
    return SWITCHES.get(text.lower(), text.lower())


def folder_from_text(text: str) -> bool | str:
    return SWITCHES.get(text.lower(), text)


def number_from_text(text: str) -> int | str:
    try:
        return int(text)
    except ValueError:
        return text  # `positive` says what is wrong with it


def list_from_text(text: str) -> Any:
    if not text.startswith("["):
        return [entry.strip() for entry in text.split(",") if entry.strip()]
    try:
        return json.loads(text)
    except ValueError:
        raise ValueError(f'it must be a list such as a,b or ["a", "b"], got {text!r}') from None


def strictness_from_text(text: str) -> Any:
    return word_from_text(text) if text.lower() in (*SWITCHES, *SEVERITIES) else list_from_text(text)
