"""What a callback knows of its run: from the live watcher, a finished one, a checkpoint or a child process."""

from __future__ import annotations

import warnings
from collections.abc import Mapping, Sequence
from copy import deepcopy
from typing import Any

from .. import state
from ..findings import Finding
from ..measure.statistics import Stats
from ..watcher import Watcher
from .mailbox import Mailbox


class Results:
    def __init__(self) -> None:
        self._watcher: Watcher | None = None
        self._state: dict[str, Any] = {}
        self._saved: state.Saved | None = None
        self._stats: Mapping[str, Stats] = {}
        self._failure: list[Finding] = []
        self._mailbox = Mailbox()

    @property
    def findings(self) -> list[Finding]:
        if self._watcher:
            return self._watcher.ledger.findings
        self._collect()
        return self._failure or (self._saved.findings if self._saved else [])

    @property
    def stats(self) -> Mapping[str, Stats]:
        if self._watcher:
            return self._watcher.observer.gauges.figures
        self._collect()
        return self._stats

    def state(self) -> dict[str, Any]:
        if self._watcher:
            return state.dump(self._watcher)
        self._collect()
        return deepcopy(self._state)

    def load(self, content: dict[str, Any]) -> None:
        if self._watcher is None:  # a callback may load a checkpoint mid-fit, to roll the weights back
            self._saved = state.parse(content)
            self._state = content if self._saved else {}

    @staticmethod
    def attach(all_results: Sequence[Results], watcher: Watcher, *, resumed: bool) -> None:
        """Follow a new fit, which goes on from the saved state if it resumes a checkpoint or continues the last fit."""
        saved = next((results._saved for results in all_results if results._saved), None)
        if saved and (resumed or saved.step + 1 == watcher.run.first_step):
            state.restore(watcher, saved)
        for results in all_results:
            results._mailbox.collect()
            results._watcher, results._failure = watcher, []

    def could_not_start(self, finding: Finding) -> None:
        self._failure = [finding]
        warnings.warn(str(finding), stacklevel=1)

    def detach(self, *, post: bool) -> None:
        """Keep the numbers, and let go of the model."""
        vars(self).update(self.__getstate__())
        if post:
            self._mailbox.post({"state": self._state, "stats": {name: dict(self._stats[name]) for name in self._stats}})
            self._mailbox = Mailbox()

    def __getstate__(self) -> dict[str, Any]:
        content = self.state()
        saved = state.parse(content) if content else None
        return {**vars(self), "_watcher": None, "_state": content, "_saved": saved, "_stats": self.stats}

    def _collect(self) -> None:
        if letter := self._mailbox.collect():
            self.load(letter["state"])
            self._stats = {name: Stats(**values) for name, values in letter["stats"].items()}
