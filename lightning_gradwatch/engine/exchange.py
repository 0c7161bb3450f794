"""What the ranks say when they meet: checksums of their weights, new findings, and whether to stop."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field, replace

import numpy as np

from ..core.boundary import Boundary
from ..core.params import Params
from ..core.record import Checksums, RankMismatches
from ..distributed.ranks import Ranks
from ..findings import Finding
from .entry import Entry, State
from .ledger import Ledger

_PART = "sharing with the other ranks"
_SAME_NORM = 1e-4
"""Averaged gradients are the same on all ranks, so their norms differ by rounding at most."""


@dataclass
class _Message:
    """One rank's contribution to one round of a meeting."""

    checksums: Checksums | None = None
    news: list[tuple[int, Finding, str, State]] = field(default_factory=list)
    fatal: list[Finding] = field(default_factory=list)
    failed: bool = False


class Exchange:
    """Keeps the ledgers of all ranks in step."""

    def __init__(self, ranks: Ranks, params: Params, ledger: Ledger, boundary: Boundary) -> None:
        self.a_rank_failed = False
        self._ranks, self._params, self._ledger, self._boundary = ranks, params, ledger, boundary
        self._copies: dict[tuple[int, int], Entry] = {}
        self._unsent: set[Entry] = set()
        self._sent: dict[Entry, tuple[Finding, State]] = {}
        self._ledger_changed = False

    def note_changes(self) -> None:
        """Call it before the ledger's changes are published and forgotten."""
        self._ledger_changed |= bool(self._ledger.changed)
        self._unsent.update(entry for entry in self._ledger.changed if entry.home_rank is None)

    def take_unsent(self) -> list[Entry]:
        """The changed findings that no other rank has heard of."""
        self.note_changes()
        unsent, self._unsent = self._unsent, set()
        entries = [c for c in self._ledger.entries if c in unsent and self._sent.get(c) != (c.finding, c.state)]
        self._sent.update((entry, (entry.finding, entry.state)) for entry in entries)
        return entries

    def news_for_nobody_else(self) -> list[str]:
        """Once the ranks have parted, what rank 0 has not heard is left to the rank that found it."""
        ledger, unsent = self._ledger, self.take_unsent()
        if self._ranks.rank:
            ledger.news = [entry for entry in unsent if entry.is_open]
            ledger.changed.update(ledger.news)
        return [entry.finding.headline for entry in ledger.news]

    def meet(self, checksums: Checksums | None, judge: Callable[[RankMismatches | None], None]) -> list[Finding]:
        """Returns the findings that stop all ranks. `judge` is called once, with what differs between them."""
        fatal: list[Finding] = []
        waiting = checksums is not None
        if not waiting:
            judge(None)

        def say() -> _Message | None:
            if fatal:
                return None
            return _Message(checksums) if waiting else self._boundary.run(_PART, self._message)

        def hear(messages: list[_Message | None]) -> None:
            nonlocal waiting
            given = [message for message in messages if message]
            fatal.extend(next((message.fatal for message in given if message.fatal), []))
            self.a_rank_failed |= any(message.failed for message in given)
            self._boundary.run(_PART, self._adopt_news, messages)
            if waiting:
                waiting = False
                judge(self._boundary.run(_PART, self._differing, given))

        self._ranks.converse(say, hear)
        if waiting:  # the ranks have parted
            judge(None)
        return fatal

    def _message(self) -> _Message | None:
        failed = bool(self._boundary.failures) and not self.a_rank_failed
        if not (self._ledger.changed or self._ledger_changed or failed):
            return None
        entries = self.take_unsent()
        self._ledger_changed = False
        news = [(self._ledger.entries.index(entry), entry.finding, entry.kind, entry.state) for entry in entries]
        fatal = self._ledger.fatal()
        return _Message(None, news, fatal, failed) if news or fatal or failed else None

    def _differing(self, messages: list[_Message]) -> RankMismatches | None:
        """What is not the same on all ranks that gave checksums."""
        first, *others = [message.checksums for message in messages if message.checksums is not None]
        weights, gradients = set(), set()
        for theirs in others:
            for name in first.keys() & theirs.keys():
                (checksum, norm), (their_checksum, their_norm) = first[name], theirs[name]
                if checksum != their_checksum:
                    weights.add(name)
                if abs(norm - their_norm) > _SAME_NORM * norm:
                    gradients.add(name)
        masks = (np.array([name in odd for name in self._params.names], bool) for odd in (weights, gradients))
        return RankMismatches(*masks) if others else None

    def _adopt_news(self, messages: list[_Message | None]) -> None:
        for rank, message in enumerate(messages):
            for position, finding, kind, state in message.news if message and rank != self._ranks.rank else ():
                self._adopt(rank, position, Entry(finding, kind, state=state, home_rank=rank))

    def _adopt(self, rank: int, position: int, theirs: Entry) -> None:
        ledger = self._ledger
        if copy := self._copies.get((rank, position)):
            message = copy.finding.message if theirs.finding.params == copy.finding.params else theirs.finding.message
            copy.finding, copy.state = replace(theirs.finding, message=message), theirs.state
            ledger.changed.add(copy)
        elif (same := next((entry for entry in ledger.entries if _same_cause(entry, theirs)), None)) is None:
            theirs.finding = replace(theirs.finding, message=f"{theirs.finding.message} on rank {rank}")
            self._copies[rank, position] = theirs
            ledger.add(theirs)
        elif same.is_from_checkpoint and theirs.is_open:  # from the checkpoint, and seen again on that rank
            same.state = State.OPEN if same.is_open else same.state
            same.is_from_checkpoint = False
            same.home_rank = rank
            self._copies[rank, position] = same
            ledger.changed.add(same)


def _same_cause(ours: Entry, theirs: Entry) -> bool:
    first, second = ours.finding, theirs.finding
    if (first.check, first.severity) != (second.check, second.severity) or (theirs.is_open and not ours.is_open):
        return False
    if not second.params:
        return (first.location, first.cause) == (second.location, second.cause)
    same_line = first.location is not None and (ours.kind, first.location) == (theirs.kind, second.location)
    return same_line or set(second.params) <= set(first.params)
