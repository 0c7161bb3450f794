"""Carries a run's results back from a process that `ddp_spawn` or `ddp_fork` started, as Lightning does not."""

from __future__ import annotations

import json
import os
import tempfile
import uuid
import weakref
from pathlib import Path
from typing import Any


class SpawnResultFile:
    """A private temporary file, which exists only between a child's last step and its parent's first look."""

    def __init__(self) -> None:
        self._path = Path(tempfile.gettempdir(), f"gradwatch-{uuid.uuid4().hex}.json")
        self._owner = os.getpid()
        weakref.finalize(self, _discard, self._path, self._owner)

    def __setstate__(self, state: dict[str, Any]) -> None:
        if state["_owner"] == os.getpid():  # a copy in the same process is for another run
            SpawnResultFile.__init__(self)
        else:
            vars(self).update(state)

    def post(self, content: dict[str, Any]) -> None:
        with tempfile.NamedTemporaryFile("w", dir=self._path.parent, delete=False) as file:
            json.dump(content, file)
        os.replace(file.name, self._path)

    def collect(self) -> dict[str, Any] | None:
        try:
            content: dict[str, Any] = json.loads(self._path.read_text())
        except FileNotFoundError:
            return None
        self._path.unlink()
        return content


def _discard(path: Path, owner: int) -> None:
    if os.getpid() == owner:
        path.unlink(missing_ok=True)
