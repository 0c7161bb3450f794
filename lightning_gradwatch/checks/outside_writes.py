"""The part of `unexpected_change` that judges writes made outside any optimizer's step."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np

from ..core.record import StepRecord
from ..core.suspicion import Cause, Confidence, Need, Suspicion
from ..core.trace import Source, Write
from .base import grouped, look_again, with_hint
from .streaks import EXCUSED, Verdict

_MOST_UNTRACED = 6
_SYMPTOM = "{subject} {is|are} changed outside the optimizer's step"
_KEEP_IT = "write to a copy instead; if the change is meant, register a buffer in place of a parameter"


@dataclass
class _Sightings:
    count: int = 0
    step: int = -1
    period: int = 1
    harmful: int = 0
    """How many of them took back an update or changed much of the weight."""
    verdict: Verdict | None = None


class OutsideWrites:
    def __init__(self) -> None:
        self._seen: dict[int, _Sightings] = {}

    def inspect(self, record: StepRecord) -> Iterator[Suspicion]:
        table, changes = record.params, record.changes
        written = changes.written.copy() if changes else table.nothing()
        if record.touched is not None:  # a version counter also moves when the values do not
            written |= record.touched & ~(changes.compared & changes.stepped if changes else table.nothing())
        if record.trace:
            written[[slot for slot, writes in record.trace.writes.items() if any(w.onto_itself for w in writes)]] = True
        if not written.any():
            return
        written &= table.exists & ~table.write_known & (~table.is_buffer | table.must_not_change)
        if record.batches <= 1:  # initialisation from the first batch
            written &= ~table.learning | table.must_not_change
        if changes:
            table.write_known |= changes.follows & ~table.learning & ~table.must_not_change
        written &= ~table.write_known
        table.write_known |= written & table.settled("unexpected_change")

        for (verdict, wait), slots in grouped(written & ~table.write_known, lambda slot: self._assess(record, slot)):
            if wait:
                need = Need.AUDIT if record.untraceable else Need.TRACE
                yield from look_again(slots, need)
                yield from look_again(slots, need, wait, at_epoch_end=record.starts_epoch)
            else:
                table.write_known[slots] = verdict.confidence is not Confidence.UNPROVEN
            lasted = np.full(len(slots), record.batches)
            yield Suspicion(slots, verdict.confidence, _SYMPTOM, verdict.cause, lasted)

    def _assess(self, record: StepRecord, slot: int) -> tuple[Verdict, int]:
        """The verdict so far, and in how many steps to look again, or 0 if it is final."""
        table, changes = record.params, record.changes
        seen = self._seen.setdefault(slot, _Sightings())
        seen.period = record.step - seen.step if seen.count else 1
        seen.count, seen.step = seen.count + 1, record.step
        if changes:
            drastic = changes.drift[slot] > max(0.3 * changes.weight[slot], 10 * changes.update[slot])
            seen.harmful += bool((changes.undone[slot] and not changes.pinned[slot]) or drastic)
        if writes := record.trace.writes.get(slot) if record.trace else None:
            seen.verdict = _judge(record, slot, writes, seen)
        elif seen.verdict is None:
            if record.untraceable or seen.count >= _MOST_UNTRACED:
                return _blind(record, slot, seen), seen.period * (seen.count < 3)
            if table.must_not_change[slot] and changes and changes.written[slot] and seen.period > 1:
                return _blind(record, slot, seen), 0
            once = not table.learning[slot] and changes is not None and bool(changes.written[slot])
            return _blind(record, slot, _Sightings(1)) if once else EXCUSED, seen.period
        if seen.count < seen.verdict.after:
            return replace(
                seen.verdict, confidence=Confidence.HARMLESS
            ) if record.starts_epoch else EXCUSED, seen.period
        return seen.verdict, 0


def _phase(record: StepRecord, slot: int) -> str:
    if record.changes is None or not record.changes.written[slot]:
        return "between two steps"
    if not record.changes.written_early[slot]:
        return "during the batch"
    return "between two epochs" if record.starts_epoch else "between two batches"


def _blind(record: StepRecord, slot: int, seen: _Sightings) -> Verdict:
    """Judge by the values alone."""
    table = record.params
    advice = with_hint("look for in-place operations, `.data` and `load_state_dict`", record)
    cause = Cause("written", f"something writes to {{subject}} {_phase(record, slot)}", advice)
    if table.must_not_change[slot] and record.changes and record.changes.written[slot]:
        return Verdict(Confidence.PROVEN, cause)
    if table.learning[slot]:
        return Verdict(Confidence.PROVEN, cause) if seen.harmful >= 2 else EXCUSED
    if table.trainable[slot] or record.changes is None or not record.changes.written[slot]:
        return EXCUSED
    return Verdict(Confidence.UNPROVEN if seen.count >= 3 and table.size[slot] > 1 else Confidence.HARMLESS, cause)


def _judge(record: StepRecord, slot: int, writes: list[Write], seen: _Sightings) -> Verdict:
    table, changes = record.params, record.changes
    own = [write for write in writes if write.op.where.location]
    phase = _phase(record, slot)

    def fault(
        write: Write, text: str, advice: str, confidence: Confidence = Confidence.PROVEN, after: int = 0
    ) -> Verdict:
        label = "an assignment to `.data`" if write.op.name == "data=" else write.op.label
        label = "`load_state_dict`" if write.op.where.via == "load_state_dict" else label
        return Verdict(confidence, Cause("written", f"{label} {text}", advice, write.op.where), after)

    if table.must_not_change[slot]:
        return fault(writes[-1], f"writes to {{subject}} {phase}, although `frozen` lists {{it|them}}", _KEEP_IT)
    if not own:  # Lightning's own callbacks
        return EXCUSED
    sources = Source(0)
    for write in own:
        sources |= Source(write.op.sources)
    origin = own[-1].op.origin
    if not table.learning[slot] or table.updated_externally[slot]:
        from_others = sources & (Source.LEARNED | Source.OUTSIDE | Source.GRADIENT) or origin is None or origin - {slot}
        accidental = next((write for write in own if write.hidden or not write.guarded), None)
        if table.trainable[slot] or table.size[slot] <= 1:
            return EXCUSED
        if accidental or not from_others:
            return fault(accidental or own[-1], f"changes {{subject}} in place {phase}, although frozen", _KEEP_IT)
        return fault(
            own[-1], f"updates frozen {{subject}} {phase}", "nothing to do if that is meant", Confidence.HARMLESS
        )

    if changes is None or changes.drift[slot] == 0:  # put back before the next step
        return EXCUSED
    if own[-1].onto_itself and any(write.replaces and not write.onto_itself for write in own):
        text = "restores {subject} from a backup that shares {its|their} memory, so the overwrite before it stays"
        return fault(own[-1], text, "make the backup a real copy, with `.clone()` or `copy.deepcopy`")
    advice = "check that the write is meant and goes the right way; keep a derived value in a local variable"
    if any(write.replaces for write in own) and origin is not None and slot not in origin:
        # Values from data or from a checkpoint may be a late initialisation, which happens only once.
        informed = own[-1].op.sources & (Source.OUTSIDE | Source.LEARNED)
        return fault(
            own[-1],
            f"overwrites {{subject}} {phase}, which discards what was learned",
            advice,
            after=2 if informed else 0,
        )
    constraint = sources & (Source.BOUND | Source.OUTSIDE) or not own[-1].whole or own[-1].hidden
    if seen.harmful >= 2 and not constraint:
        return fault(own[-1], f"rewrites {{subject}} {phase}, which undoes the optimizer's work", advice)
    return (
        Verdict(Confidence.PENDING, after=seen.count + 1) if seen.harmful == seen.count and not constraint else EXCUSED
    )
