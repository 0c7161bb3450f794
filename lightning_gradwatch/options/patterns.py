"""The entries of `ignore` and `frozen`, and how they match names and lines."""

from __future__ import annotations

import re
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property

from ..findings import Location


@dataclass(frozen=True)
class Pattern:
    """Matches a name and all below it. Only `*` and `?` are special."""

    text: str

    @cached_property
    def _regex(self) -> re.Pattern[str]:
        body = re.escape(self.text.removesuffix(".")).replace(r"\*", ".*").replace(r"\?", ".")
        return re.compile(body + r"(?:[.\[].*)?", re.DOTALL)

    def matches(self, names: Iterable[str]) -> bool:
        return any(self._regex.fullmatch(name) for name in names)


@dataclass(frozen=True)
class Ignore:
    """One entry of `ignore`: some checks, narrowed to a name pattern or to a line."""

    text: str
    checks: frozenset[str]
    pattern: Pattern | None = None
    file: str | None = None
    line: int | None = None

    def covers_all(self, check: str, places: Iterable[Location | None] = ()) -> bool:
        """Whether it silences a finding of `check` at one of these places, whatever its parameters."""
        if check not in self.checks or self.pattern:
            return False
        return self.file is None or any(
            place.line == self.line and ("/" + place.path.replace("\\", "/")).endswith("/" + self.file.lstrip("/"))
            for place in places
            if place
        )

    def covers(self, check: str, names: Iterable[str]) -> bool:
        return check in self.checks and self.pattern is not None and self.pattern.matches(names)
