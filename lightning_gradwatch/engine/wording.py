"""Turns a suspicion into the text of a finding."""

from __future__ import annotations

import os
import re
from collections.abc import Sequence

import numpy as np

from ..core.arrays import Ints
from ..core.naming import NameTree, count, listing
from ..core.params import Params
from ..core.suspicion import Suspicion
from ..findings import Finding, Location, Severity

_BLANK = re.compile(r"\{(?:subject|([\w' ]*)\|([\w' ]*))\}")
_MOST_HINTS = 4
_LONGEST_REPEATED_SUBJECT = 40
_NEARLY_ALL = 0.9
"""Above this share of the trained parameters, a list of names tells the reader nothing."""


class Wording:
    """Fills the templates of a suspicion with the shortest true name for its subject."""

    def __init__(self, params: Params) -> None:
        self._params = params
        self._tree, self._version = NameTree(()), -1

    def finding(self, check: str, severity: Severity, step: int, suspicion: Suspicion, aside: str) -> Finding:
        params, cause, slots = self._params, suspicion.cause, suspicion.slots
        names = [params.names[slot] for slot in slots.tolist()] or list(suspicion.names)
        if len(slots) and not params.is_buffer[slots].any():
            subjects = self._cover(names)
        else:
            subjects = list(dict.fromkeys(name.partition("[")[0] for name in names))

        many, in_full = len(subjects) > 1 or ".*." in "".join(subjects), listing(subjects)
        if len(subjects) > 3 and len(slots) > _NEARLY_ALL * params.learning.sum():
            in_full = "most parameters" if len(slots) < params.learning.sum() else "all trained parameters"
        in_short = "these parameters" if many and len(in_full) > _LONGEST_REPEATED_SUBJECT else in_full

        def fill(template: str, subject: str = in_short) -> str:
            return _BLANK.sub(lambda blank: subject if blank[1] is None else blank[2 if many else 1], template)

        facts = [*self._extent(slots), *filter(None, [aside])]
        message = fill(suspicion.symptom, in_full) + (f" ({', '.join(facts)})" if facts else "")
        place = cause.where.user_location or cause.where.location
        if subjects and len(subjects) <= _MOST_HINTS:
            accept = [f"{check}:{subject}" for subject in subjects]
        else:
            accept = [f"{check}:{os.path.basename(place.path)}:{place.line}" if place and _is_file(place) else check]
        return Finding(
            *(check, severity, tuple(names), step, message, fill(cause.text), fill(cause.help)),
            *(cause.where.location, cause.where.user_location),
            accept=tuple(accept) if severity is not Severity.NOTE else (),
        )

    def _cover(self, names: Sequence[str]) -> list[str]:
        params = self._params
        if self._version != params.version:
            self._version = params.version
            self._tree = NameTree(params.names[slot] for slot in np.flatnonzero(params.exists & ~params.is_buffer))
        return self._tree.cover(names)

    def _extent(self, slots: Ints) -> list[str]:
        params = self._params
        if not len(slots) or params.is_buffer[slots].any():
            return []
        share = params.size[slots].sum() / max(1, params.size[params.exists & ~params.is_buffer].sum())
        percent = "under 1%" if share < 0.01 else "over 99%" if 0.99 < share < 1 else f"{share:.0%}"
        return [count(len(slots), "parameter"), f"{percent} of the model"]


def _is_file(place: Location) -> bool:
    return place.path.endswith((".py", ".ipynb"))
