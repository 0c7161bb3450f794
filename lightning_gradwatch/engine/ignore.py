"""Reads the entries of `ignore`, and finds the patterns that match nothing."""

from __future__ import annotations

import difflib
import re
from collections.abc import Callable, Iterable, Sequence

from ..checks import ALL_NAMES, CHECKS
from ..core.patterns import Ignore, Pattern
from ..options.schema import Options

_PLACE = re.compile(r"(?P<file>.+\.(?:py|ipynb)):(?P<line>\d+)")


def parse_ignore(text: str, scope: Iterable[str]) -> Ignore:
    checks, rest = frozenset(scope), text
    head, colon, tail = text.partition(":")
    if head in ALL_NAMES:
        checks, rest = checks & {head}, tail
        if colon and not tail:
            raise ValueError(f"ignore entry {text!r} needs a name or `file.py:line` after the colon")
    elif colon and head.isidentifier() and len(head) > 1:  # one letter is a Windows drive
        raise ValueError(f"ignore entry {text!r} names {unknown_check(head)}")
    if place := _PLACE.fullmatch(rest):
        return Ignore(text, checks, file=place["file"].replace("\\", "/"), line=int(place["line"]))
    return Ignore(text, checks, Pattern(rest) if rest else None)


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


def unmatched(options: Options, names: Callable[[], Sequence[str]]) -> list[str]:
    """A complaint for each pattern among the arguments that matches none of the model's names."""
    elsewhere = {check.name for check in CHECKS if check.names_lie_outside_the_model}
    rules = [rule for rule in options.ignore_rules if not (rule.checks and rule.checks <= elsewhere)]
    wanted = [("ignore", rule.text, rule.pattern) for rule in rules if rule.pattern]
    wanted += [("frozen", pattern.text, pattern) for pattern in options.frozen_patterns]
    wanted = [entry for entry in dict.fromkeys(wanted) if entry[1] in options.own_patterns]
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
