"""A place in the user's code."""

from __future__ import annotations

from typing import NamedTuple

from ..findings import Location


class Where(NamedTuple):
    """The innermost line outside the frameworks, and the innermost outside all installed packages."""

    location: Location | None = None
    user_location: Location | None = None
    via: str = ""
    """The function of torch or Lightning that was called at `location`, if it is written in Python."""


NOWHERE = Where()
