"""Counts the steps for which a suspicion has held, where its check has no count for each parameter."""

from __future__ import annotations

from ..core.memory import Memory, Sighting
from ..core.naming import fingerprint
from ..core.suspicion import Suspicion


class Waiting:
    """The suspicions of one check that are not ripe yet. Their clocks are in its memory, so checkpoints keep them."""

    def __init__(self, memory: Memory) -> None:
        self._clocks = memory.sightings["waiting"]
        self._latest: dict[str, Suspicion] = {}
        self._heard: set[str] = set()

    @property
    def has_clocks(self) -> bool:
        return bool(self._clocks)

    def age(self, suspicion: Suspicion, step: int) -> int:
        """Note that it has been raised again. Returns how many steps ago it first was."""
        place = suspicion.cause.where.location
        line = (place.function, place.source) if place else None  # lines move when a script is edited
        key = fingerprint(
            repr((suspicion.cause.kind, line, suspicion.confidence.name, suspicion.after, suspicion.names))
        )
        self._latest[key] = suspicion
        self._heard.add(key)
        return step - self._clocks.setdefault(key, Sighting(first=step)).first

    def step_ends(self, *, silence_counts: bool) -> None:
        """If the check would have seen them, the suspicions that it did not raise again are over."""
        for key in self._clocks.keys() - self._heard if silence_counts else ():
            del self._clocks[key]
            self._latest.pop(key, None)
        self._heard = set()

    def undecided(self) -> list[Suspicion]:
        """As they were last raised. When the fit ends there is no later look to wait for."""
        return list(self._latest.values())
