"""The alarms that have been read and judged, each with its reason."""

from dataclasses import dataclass
from fnmatch import fnmatchcase
from pathlib import Path

import tomllib

FILE = Path(__file__).resolve().with_name("known.toml")


@dataclass(frozen=True)
class Entry:
    check: str
    severity: str
    params: str | list
    reason: str
    diagnose: bool = False

    def covers(self, finding):
        """Every parameter must match, so that an alarm which spreads is new. One with no parameters needs "*"."""
        globs = [self.params] if isinstance(self.params, str) else self.params
        return (finding.check, finding.severity) == (self.check, self.severity) and all(
            any(fnmatchcase(name, glob) for glob in globs) for name in finding.params or [""]
        )

    def __str__(self):
        return f"{self.severity}[{self.check}] {self.params}"


def load(models):
    """The entries of each model. Raises ValueError if the file is malformed."""
    known = {}
    for name, entries in tomllib.loads(FILE.read_text(encoding="utf-8")).items():
        if name not in models:
            raise ValueError(f"there is no model {name!r}")
        try:
            known[name] = [Entry(**entry) for entry in entries]
        except TypeError:
            raise ValueError(f"{name} needs a list of entries with check, severity, params and reason") from None
    return known
