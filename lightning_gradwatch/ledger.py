"""Turns suspicions into findings. It alone knows about patience, grouping, `ignore` and strictness."""

from __future__ import annotations

import math
from collections.abc import Iterable
from dataclasses import dataclass, field, replace

import numpy as np

from .catalogue import LEVELS
from .checks.base import Check
from .findings import Finding, Severity
from .measure.blocks import Ints
from .measure.table import ParamTable
from .naming import count
from .options import Options
from .record import StepRecord
from .schedule import Schedule
from .suspicion import SHORT_FIT, Need, Standing, Suspicion
from .wording import Wording

_NOTE_AFTER = 4
_MOST_NOTES = 2
"""For each check. Notes are for the curious, and must not bury a fault."""


@dataclass(eq=False)
class Case:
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
    def __init__(self, options: Options, table: ParamTable, schedule: Schedule) -> None:
        self.cases: list[Case] = []
        self.news: list[Case] = []
        """Opened since the last publication."""
        self.changed: set[Case] = set()
        self._options, self._table, self._schedule = options, table, schedule
        self._wording = Wording(table)
        self._version = -1

    @property
    def findings(self) -> list[Finding]:
        return [case.finding for case in self.cases]

    def patience(self, check: str) -> int:
        """In steps that are measured."""
        return math.ceil(self._options.patience[check] / self._schedule.every)

    def flags(self) -> dict[str, int]:
        flags = dict.fromkeys(self._options.checks, 0)
        for case in self.cases:
            if case.is_open and case.is_fault and case.finding.check in flags:
                flags[case.finding.check] += case.weight
        return flags

    def fatal(self) -> list[Finding]:
        """The findings on which strict mode stops."""
        live = (case.finding for case in self.cases if case.is_open and case.dormant_since is None)
        return list(filter(self._options.stops_on, live))

    def add(self, case: Case) -> None:
        if not any(rule.covers_all(case.finding.check) for rule in self._options.ignore):
            self.cases.append(case)
            self.news.append(case)
            self.changed.add(case)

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
        for case in [] if urgent else self.cases:
            if case.finding.check == check.name and case.is_open and case.home_rank is None and case not in heard:
                self._reconsider(check, record, case)

    def _weigh(self, check: str, record: StepRecord, suspicion: Suspicion) -> Case | None:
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
        self._schedule.request_for(suspicion, record.step)
        if suspicion.standing is Standing.PENDING:
            return None
        if suspicion.standing is Standing.HARMLESS:
            return self._enter(check, Severity.NOTE, record, suspicion, slots)
        if suspicion.standing is Standing.PROVEN:
            return self._enter(check, LEVELS[check], record, suspicion, slots)
        assert suspicion.lasted is not None
        return self._wait_out(check, record, suspicion, slots, suspicion.lasted[fresh])

    def _wait_out(self, check: str, record: StepRecord, suspicion: Suspicion, slots: Ints, lasted: Ints) -> Case | None:
        limit, every = self.patience(check), self._schedule.every
        if record.final:
            limit = 0 if suspicion.never_any else min(limit, math.ceil(SHORT_FIT / every))
        ripe, case = lasted >= limit, None
        if (noted := ~ripe & (lasted >= _NOTE_AFTER)).any():
            case = self._enter(check, Severity.NOTE, record, suspicion, slots[noted], "so far")
        if ripe.any():
            steps = min(int(lasted[ripe].min()) * every, record.batches)
            self._enter(check, LEVELS[check], record, suspicion, slots[ripe], f"for {count(steps, 'step')}")
        if not ripe.all():
            left = np.where(lasted < _NOTE_AFTER, min(limit, _NOTE_AFTER), limit) - lasted
            self._schedule.request(Need.REVIEW, record.step + int(left[~ripe].min()) * every)
        return case

    def _enter(
        self, check: str, severity: Severity, record: StepRecord, suspicion: Suspicion, slots: Ints, aside: str = ""
    ) -> Case | None:
        kind, location = suspicion.cause.kind, suspicion.cause.where.location
        alike = [case for case in self.cases if (case.finding.check, case.finding.severity) == (check, severity)]
        case = self._earlier_case([case for case in alike if self._is_same(case, suspicion, slots)], suspicion, slots)
        if case is None:
            explained = (
                c.finding.location for c in self.cases if c.is_open and c.is_fault and c.finding.check != check
            )
            if check == "detached_loss" and location and location in explained:
                return None
            if severity is Severity.NOTE and len(alike) >= _MOST_NOTES:
                return None
            case = Case(self._wording.finding(check, severity, record.step, suspicion, slots, aside), kind, slots)
            self.add(case)
        elif not case.is_open or case.dormant_since is not None or not _holds_all(case, suspicion, slots):
            self._extend(case, suspicion, slots, aside)
        if case.is_fault:
            self._supersede_notes(case)
            self._settle(check)
        return case

    def _earlier_case(self, same: list[Case], suspicion: Suspicion, slots: Ints) -> Case | None:
        """The case that a suspicion joins. A fault that has ended reopens only for what it has named before."""
        names = {*(self._table.names[slot] for slot in slots.tolist()), *suspicion.names}
        if joined := next((case for case in same if case.is_open or not case.is_fault), None):
            return joined
        if not names <= {name for case in same for name in case.finding.params}:
            return None
        return max(same, key=lambda case: len(names.intersection(case.finding.params)), default=None)

    def _is_same(self, case: Case, suspicion: Suspicion, slots: Ints) -> bool:
        if case.home_rank is not None:
            return False
        # Lines move when a script is edited between a checkpoint and its resumption, and a trace may not be had yet.
        if case.dormant_since is not None and len(slots):
            return bool(np.isin(slots, case.slots).any())
        found, known = suspicion.cause.where.location, case.finding.location
        if case.dormant_since is not None and found and known:
            return (found.function, found.source) == (known.function, known.source)
        return case.kind == suspicion.cause.kind and found == known

    def _extend(self, case: Case, suspicion: Suspicion, slots: Ints, aside: str) -> None:
        old = case.finding
        case.slots = np.union1d(case.slots, slots) if case.is_open else slots
        named = set(old.params)
        case.finding = replace(old, resolved_at=None)
        if not named.issuperset(suspicion.names):
            suspicion = replace(suspicion, names=tuple(dict.fromkeys([*old.params, *suspicion.names])))
            case.finding = self._wording.finding(old.check, old.severity, old.step, suspicion, slots, aside)
        elif any(self._table.names[slot] not in named for slot in slots.tolist()):
            every = np.union1d(case.slots, [slot for slot, name in enumerate(self._table.names) if name in named])
            case.finding = self._wording.finding(old.check, old.severity, old.step, suspicion, every.astype(int), aside)
        case.superseded, case.dormant_since = False, None
        self.changed.add(case)

    def _amend(self, check: str, record: StepRecord, suspicion: Suspicion) -> None:
        for case in self.cases:
            old = case.finding
            if old.check == check and case.is_open and not old.location and np.isin(case.slots, suspicion.slots).any():
                self._schedule.request_for(suspicion, record.step)
                if suspicion.cause.where.location:
                    case.finding = self._wording.finding(check, old.severity, old.step, suspicion, case.slots, "")
                    self.changed.add(case)

    def _supersede_notes(self, fault: Case) -> None:
        for note in self.cases:
            if note.is_open and not note.is_fault and note.finding.check == fault.finding.check and len(note.slots):
                note.slots = np.setdiff1d(note.slots, fault.slots)
                note.superseded = not len(note.slots)

    def _reconsider(self, check: Check, record: StepRecord, case: Case) -> None:
        if len(case.slots):
            left = case.slots[~(check.recovered(record, case.kind) | ~self._table.exists)[case.slots]]
            if len(left) != len(case.slots):
                self.changed.add(case)
            case.slots, over = left, not len(left)
        else:
            over = check.rests_on_traces and bool(record.trace and record.trace.passes) and case.dormant_since is None
        if case.dormant_since is not None and check.name in LEVELS:
            over |= record.step - case.dormant_since > self._options.patience[check.name] + SHORT_FIT
        if over:
            case.finding = replace(case.finding, resolved_at=record.step)
            self.changed.add(case)
        if case in self.changed:
            self._settle(check.name)

    def _settle(self, check: str) -> None:
        settled = self._table.settled(check)
        settled[:] = self._table.column(f"accepted_{check}", False)
        for case in self.cases:
            if case.finding.check == check and case.is_open and case.is_fault and case.dormant_since is None:
                settled[case.slots] = True


def _holds_all(case: Case, suspicion: Suspicion, slots: Ints) -> bool:
    return bool(np.isin(slots, case.slots).all()) and set(suspicion.names) <= set(case.finding.params)
