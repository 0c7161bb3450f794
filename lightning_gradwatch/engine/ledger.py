"""Turns suspicions into findings. It alone knows about patience, grouping, `ignore` and strictness."""

from __future__ import annotations

import math
from collections.abc import Iterable
from dataclasses import dataclass, field, replace

import numpy as np

from ..checks.base import Check
from ..core.arrays import Ints
from ..core.catalogue import LEVELS
from ..core.naming import count
from ..core.params import ParamTable
from ..core.record import StepRecord
from ..core.suspicion import SHORT_FIT, Confidence, Need, Suspicion
from ..findings import Finding, Severity
from .options import Options
from .planner import Planner
from .wording import Wording

_NOTE_AFTER = 4
_MOST_NOTES = 2
"""For each check. Notes are for the curious, and must not bury a fault."""


@dataclass(eq=False)
class Entry:
    finding: Finding
    kind: str = ""
    slots: Ints = field(default_factory=lambda: np.zeros(0, np.int64))
    """The parameters that it still flags."""
    superseded: bool = False
    """A note that has since become a fault."""
    dormant_since: int | None = None
    """It comes from a checkpoint, and has not been seen since this step."""
    home_rank: int | None = None
    """The rank that reported it, if that is another."""

    @property
    def is_open(self) -> bool:
        return self.finding.resolved_at is None and not self.superseded

    @property
    def is_fault(self) -> bool:
        return self.finding.severity is not Severity.NOTE

    @property
    def weight(self) -> int:
        return len(self.slots) or len(self.finding.params) or 1


class Ledger:
    def __init__(self, options: Options, table: ParamTable, planner: Planner) -> None:
        self.entries: list[Entry] = []
        self.news: list[Entry] = []
        """Opened since the last publication."""
        self.changed: set[Entry] = set()
        self._options, self._table, self._planner = options, table, planner
        self._wording = Wording(table)
        self._version = -1

    @property
    def findings(self) -> list[Finding]:
        return [entry.finding for entry in self.entries]

    def patience(self, check: str) -> int:
        """In steps that are measured."""
        return math.ceil(self._options.patience[check] / self._planner.every)

    def flags(self) -> dict[str, int]:
        flags = dict.fromkeys(self._options.checks, 0)
        for entry in self.entries:
            if entry.is_open and entry.is_fault and entry.finding.check in flags:
                flags[entry.finding.check] += entry.weight
        return flags

    def fatal(self) -> list[Finding]:
        """The findings on which strict mode stops."""
        live = (entry.finding for entry in self.entries if entry.is_open and entry.dormant_since is None)
        return list(filter(self._options.stops_on, live))

    def add(self, entry: Entry) -> None:
        if not any(rule.covers_all(entry.finding.check) for rule in self._options.ignore):
            self.entries.append(entry)
            self.news.append(entry)
            self.changed.add(entry)

    def follow_names(self) -> None:
        """Apply `ignore` to the parameters that the model has now."""
        table = self._table
        if self._version == table.version:
            return
        self._version = table.version
        for rule in self._options.ignore:
            matched = np.array([bool(rule.pattern and rule.pattern.matches(names)) for names in table.aliases], bool)
            for check in rule.checks:
                table.column(f"accepted_{check}", False)[matched | rule.covers_all(check)] = True
                self._settle(check)

    def hear(self, check: Check, record: StepRecord, suspicions: Iterable[Suspicion], *, urgent: bool) -> None:
        heard = {self._weigh(check.name, record, suspicion) for suspicion in suspicions}
        for entry in [] if urgent else self.entries:
            if entry.finding.check == check.name and entry.is_open and entry.home_rank is None and entry not in heard:
                self._reconsider(check, record, entry)

    def _weigh(self, check: str, record: StepRecord, suspicion: Suspicion) -> Entry | None:
        table, rules, where = self._table, self._options.ignore, suspicion.cause.where
        if suspicion.amends:
            self._amend(check, record, suspicion)
            return None
        fresh = ~table.settled(check)[suspicion.slots]
        names = tuple(name for name in suspicion.names if not any(rule.covers(check, [name]) for rule in rules))
        if (len(fresh) and not fresh.any()) or (suspicion.names and not names):
            return None
        slots, suspicion = suspicion.slots[fresh], replace(suspicion, names=names)
        if any(rule.covers_all(check, (where.location, where.user_location)) for rule in rules):
            table.column(f"accepted_{check}", False)[slots] = True
            self._settle(check)
            return None
        self._planner.request_for(suspicion, record.step)
        if suspicion.confidence is Confidence.PENDING:
            return None
        if suspicion.confidence is Confidence.HARMLESS:
            return self._enter(check, Severity.NOTE, record, suspicion, slots)
        if suspicion.confidence is Confidence.PROVEN:
            return self._enter(check, LEVELS[check], record, suspicion, slots)
        assert suspicion.lasted is not None
        return self._wait_out(check, record, suspicion, slots, suspicion.lasted[fresh])

    def _wait_out(
        self, check: str, record: StepRecord, suspicion: Suspicion, slots: Ints, lasted: Ints
    ) -> Entry | None:
        limit, every = self.patience(check), self._planner.every
        if record.final:
            limit = 0 if suspicion.never_any else min(limit, math.ceil(SHORT_FIT / every))
        ripe, entry = lasted >= limit, None
        if (noted := ~ripe & (lasted >= _NOTE_AFTER)).any():
            entry = self._enter(check, Severity.NOTE, record, suspicion, slots[noted], "so far")
        if ripe.any():
            steps = min(int(lasted[ripe].min()) * every, record.batches)
            self._enter(check, LEVELS[check], record, suspicion, slots[ripe], f"for {count(steps, 'step')}")
        if not ripe.all():
            left = np.where(lasted < _NOTE_AFTER, min(limit, _NOTE_AFTER), limit) - lasted
            self._planner.request(Need.REVIEW, record.step + int(left[~ripe].min()) * every)
        return entry

    def _enter(
        self, check: str, severity: Severity, record: StepRecord, suspicion: Suspicion, slots: Ints, aside: str = ""
    ) -> Entry | None:
        kind, location = suspicion.cause.kind, suspicion.cause.where.location
        alike = [entry for entry in self.entries if (entry.finding.check, entry.finding.severity) == (check, severity)]
        entry = self._earlier_entry(
            [entry for entry in alike if self._is_same(entry, suspicion, slots)], suspicion, slots
        )
        if entry is None:
            explained = (
                c.finding.location for c in self.entries if c.is_open and c.is_fault and c.finding.check != check
            )
            if check == "detached_loss" and location and location in explained:
                return None
            if severity is Severity.NOTE and len(alike) >= _MOST_NOTES:
                return None
            entry = Entry(self._wording.finding(check, severity, record.step, suspicion, slots, aside), kind, slots)
            self.add(entry)
        elif not entry.is_open or entry.dormant_since is not None or not _holds_all(entry, suspicion, slots):
            self._extend(entry, suspicion, slots, aside)
        if entry.is_fault:
            self._supersede_notes(entry)
            self._settle(check)
        return entry

    def _earlier_entry(self, same: list[Entry], suspicion: Suspicion, slots: Ints) -> Entry | None:
        """The case that a suspicion joins. A fault that has ended reopens only for what it has named before."""
        names = {*(self._table.names[slot] for slot in slots.tolist()), *suspicion.names}
        if joined := next((entry for entry in same if entry.is_open or not entry.is_fault), None):
            return joined
        if not names <= {name for entry in same for name in entry.finding.params}:
            return None
        return max(same, key=lambda entry: len(names.intersection(entry.finding.params)), default=None)

    def _is_same(self, entry: Entry, suspicion: Suspicion, slots: Ints) -> bool:
        if entry.home_rank is not None:
            return False
        # Lines move when a script is edited between a checkpoint and its resumption, and a trace may not be had yet.
        if entry.dormant_since is not None and len(slots):
            return bool(np.isin(slots, entry.slots).any())
        found, known = suspicion.cause.where.location, entry.finding.location
        if entry.dormant_since is not None and found and known:
            return (found.function, found.source) == (known.function, known.source)
        return entry.kind == suspicion.cause.kind and found == known

    def _extend(self, entry: Entry, suspicion: Suspicion, slots: Ints, aside: str) -> None:
        old = entry.finding
        entry.slots = np.union1d(entry.slots, slots) if entry.is_open else slots
        named = set(old.params)
        entry.finding = replace(old, resolved_at=None)
        if not named.issuperset(suspicion.names):
            suspicion = replace(suspicion, names=tuple(dict.fromkeys([*old.params, *suspicion.names])))
            entry.finding = self._wording.finding(old.check, old.severity, old.step, suspicion, slots, aside)
        elif any(self._table.names[slot] not in named for slot in slots.tolist()):
            every = np.union1d(entry.slots, [slot for slot, name in enumerate(self._table.names) if name in named])
            entry.finding = self._wording.finding(
                old.check, old.severity, old.step, suspicion, every.astype(int), aside
            )
        entry.superseded, entry.dormant_since = False, None
        self.changed.add(entry)

    def _amend(self, check: str, record: StepRecord, suspicion: Suspicion) -> None:
        for entry in self.entries:
            old = entry.finding
            if (
                old.check == check
                and entry.is_open
                and not old.location
                and np.isin(entry.slots, suspicion.slots).any()
            ):
                self._planner.request_for(suspicion, record.step)
                if suspicion.cause.where.location:
                    entry.finding = self._wording.finding(check, old.severity, old.step, suspicion, entry.slots, "")
                    self.changed.add(entry)

    def _supersede_notes(self, fault: Entry) -> None:
        for note in self.entries:
            if note.is_open and not note.is_fault and note.finding.check == fault.finding.check and len(note.slots):
                note.slots = np.setdiff1d(note.slots, fault.slots)
                note.superseded = not len(note.slots)

    def _reconsider(self, check: Check, record: StepRecord, entry: Entry) -> None:
        if len(entry.slots):
            left = entry.slots[~(check.recovered(record, entry.kind) | ~self._table.exists)[entry.slots]]
            if len(left) != len(entry.slots):
                self.changed.add(entry)
            entry.slots, over = left, not len(left)
        else:
            over = check.rests_on_traces and bool(record.trace and record.trace.passes) and entry.dormant_since is None
        if entry.dormant_since is not None and check.name in LEVELS:
            over |= record.step - entry.dormant_since > self._options.patience[check.name] + SHORT_FIT
        if over:
            entry.finding = replace(entry.finding, resolved_at=record.step)
            self.changed.add(entry)
        if entry in self.changed:
            self._settle(check.name)

    def _settle(self, check: str) -> None:
        settled = self._table.settled(check)
        settled[:] = self._table.column(f"accepted_{check}", False)
        for entry in self.entries:
            if entry.finding.check == check and entry.is_open and entry.is_fault and entry.dormant_since is None:
                settled[entry.slots] = True


def _holds_all(entry: Entry, suspicion: Suspicion, slots: Ints) -> bool:
    return bool(np.isin(slots, entry.slots).all()) and set(suspicion.names) <= set(entry.finding.params)
