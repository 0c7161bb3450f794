"""The entries of `ignore` and `frozen`, and how they match names and lines."""

from __future__ import annotations

import difflib
import re
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property

from ..findings import Location
from .catalogue import ALL_NAMES

_PLACE = re.compile(r"(?P<file>.+\.(?:py|ipynb)):(?P<line>\d+)")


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

    @classmethod
    def parse(cls, text: str, scope: Iterable[str]) -> Ignore:
        checks, rest = frozenset(scope), text
        head, colon, tail = text.partition(":")
        if head in ALL_NAMES:
            checks, rest = checks & {head}, tail
            if colon and not tail:
                raise ValueError(f"ignore entry {text!r} needs a name or `file.py:line` after the colon")
        elif colon and head.isidentifier() and len(head) > 1:  # one letter is a Windows drive
            raise ValueError(f"ignore entry {text!r} names {unknown_check(head)}")
        if place := _PLACE.fullmatch(rest):
            return cls(text, checks, file=place["file"].replace("\\", "/"), line=int(place["line"]))
        return cls(text, checks, Pattern(rest) if rest else None)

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


def unknown_check(name: str) -> str:
    close = difflib.get_close_matches(name, ALL_NAMES, n=1)
    hint = f" (did you mean {close[0]!r}?)" if close else ""
    return f"the unknown check {name!r}{hint}; the checks are: {', '.join(ALL_NAMES)}"


def closest(text: str, names: Sequence[str]) -> list[str]:
    """The names, or names of enclosing modules, that are most like a pattern."""
    candidates = {name[: cut.start()] for name in names for cut in re.finditer(r"\.|$", name)}
    wanted = text.strip("*.")
    inside = sorted((name for name in candidates if name.endswith("." + wanted)), key=lambda name: (len(name), name))
    similar = difflib.get_close_matches(wanted, candidates, n=3) or difflib.get_close_matches(
        wanted, candidates, n=3, cutoff=0
    )
    return list(dict.fromkeys([*inside, *similar]))[:3]


def unmatched(ignore: Iterable[Ignore], frozen: Iterable[Pattern], names: Callable[[], Sequence[str]]) -> list[str]:
    """A complaint for each pattern that matches none of the model's names."""
    # What `unregistered` reports has no name in the model.
    wanted = [
        ("ignore", rule.text, rule.pattern) for rule in ignore if rule.pattern and rule.checks != {"unregistered"}
    ]
    wanted += [("frozen", pattern.text, pattern) for pattern in frozen]
    known = names() if wanted else []
    complaints = []
    for option, text, pattern in wanted:
        if not pattern.matches(known):
            checks = difflib.get_close_matches(text, ALL_NAMES, n=1) if option == "ignore" else []
            near = ", ".join(map(repr, [*checks, *closest(pattern.text, known)]))
            complaints.append(
                f"GradWatch: the {option} entry {text!r} matches nothing in the model; the closest are {near}"
            )
    return complaints
