"""The part of `unexpected_change` that judges writes made outside any optimizer's step."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from ..analysis.operations import label_of
from ..core.memory import Memory
from ..core.record import ALWAYS_HINT, StepRecord
from ..core.suspicion import (
    EXCUSED,
    Cause,
    Confidence,
    Need,
    Observation,
    Request,
    Suspicion,
    Verdict,
)
from ..core.trace import Source, Write
from .base import grouped

_MOST_UNTRACED = 6
"""A write that so many traces have missed is out of their sight."""
_HABIT = 3
"""Writes that separate something that the loop does again and again from a one-off, such as loading weights."""
_MUCH_OF_THE_WEIGHT, _MANY_UPDATES = 0.3, 10
"""A write that is larger than both is no constraint, which only trims what an update has done."""
_SYMPTOM = "{subject} {is|are} changed outside the optimizer's step"
_KEEP_IT = "write to a copy instead; if the change is meant, register a buffer in place of a parameter"


class OutsideWrites:
    """Counts the writes to each tensor, and keeps the verdict of the latest trace that showed one."""

    def __init__(self, memory: Memory) -> None:
        self._memory = memory
        self._verdicts: dict[int, Verdict] = {}

    def inspect(self, record: StepRecord) -> Iterator[Observation]:
        memory = self._memory
        params, changes, dismissed = record.params, record.changes, memory.dismissed
        written = changes.written.copy() if changes else params.nothing()
        if record.touched is not None:  # a version counter also moves when the values do not
            written |= record.touched & ~(changes.compared & changes.stepped if changes else params.nothing())
        if record.trace:
            written[[slot for slot, writes in record.trace.writes.items() if any(w.onto_itself for w in writes)]] = True
        if not written.any():
            return
        written &= params.exists & ~params.writes_hidden & (~params.is_buffer | params.must_not_change)
        if record.batches <= 1:  # initialisation from the first batch
            written &= ~params.learning | params.must_not_change
        written &= ~params.is_pruned | params.must_not_change  # lottery-ticket pruning rewinds them on purpose
        if changes:
            dismissed |= changes.follows & ~params.learning & ~params.must_not_change
        dismissed |= written & memory.settled

        written &= ~dismissed
        writes, first, last = (
            memory.column("writes", 0),
            memory.column("first_write", -1),
            memory.column("last_write", -1),
        )
        gaps = np.where(writes > 0, record.step - last, 1)
        first[written & (writes == 0)] = record.step
        last[written] = record.step
        writes[written] += 1
        for (verdict, gap, is_final), slots in grouped(
            written, lambda slot: self._assess(record, slot, int(gaps[slot]))
        ):
            if is_final:
                dismissed[slots] = verdict.confidence is not Confidence.UNPROVEN
            else:  # the write may come on every step, after the same gap as before, or between epochs
                need = Need.AUDIT if record.untraceable else Need.TRACE
                yield Request(need, slots)
                yield Request(need, slots, in_steps=gap, across_epochs=record.starts_epoch)
            since = int(first[slots].min())
            yield Suspicion(slots, verdict.confidence, _SYMPTOM, verdict.cause, since=since)

    def _assess(self, record: StepRecord, slot: int, gap: int) -> tuple[Verdict, int, bool]:
        """Return the verdict so far, the steps since the previous write, and whether the verdict is final."""
        params, changes = record.params, record.changes
        harmful_writes = self._memory.column("harmful_writes", 0)
        harmful_writes[slot] += _is_harmful(record, slot)
        count, harmful = int(self._memory.column("writes", 0)[slot]), int(harmful_writes[slot])
        if record.trace and (writes := record.trace.writes.get(slot)):
            self._verdicts[slot] = _judge(record, slot, writes, count, harmful)
        if verdict := self._verdicts.get(slot):
            if count >= verdict.times:
                return verdict, gap, True
            return replace(verdict, confidence=Confidence.HARMLESS) if record.starts_epoch else EXCUSED, gap, False
        really_written = changes is not None and bool(changes.written[slot])
        if record.untraceable or count >= _MOST_UNTRACED:
            return _blind(record, slot, count, harmful), gap, count >= _HABIT
        if params.must_not_change[slot] and really_written and gap > 1:
            return _blind(record, slot, count, harmful), gap, True
        return _blind(record, slot, 1, 0) if really_written and not params.learning[slot] else EXCUSED, gap, False


def _is_harmful(record: StepRecord, slot: int) -> bool:
    if (changes := record.changes) is None:
        return False
    drastic = changes.drift[slot] > max(
        _MUCH_OF_THE_WEIGHT * changes.weight[slot], _MANY_UPDATES * changes.update[slot]
    )
    return bool(drastic or (changes.undone[slot] and not changes.pinned[slot]))


def _phase(record: StepRecord, slot: int) -> str:
    if record.changes is None or not record.changes.written[slot]:
        return "between two steps"
    if not record.changes.written_early[slot]:
        return "during the batch"
    return "between two epochs" if record.starts_epoch else "between two batches"


def _blind(record: StepRecord, slot: int, count: int, harmful: int) -> Verdict:
    """Judge by the values alone."""
    params = record.params
    advice = record.untraceable or f"look at the code that runs {_phase(record, slot)}; {ALWAYS_HINT}"
    cause = Cause("written", f"something writes to {{subject}} {_phase(record, slot)}", advice)
    if params.must_not_change[slot] and record.changes and record.changes.written[slot]:
        return Verdict(Confidence.PROVEN, cause)
    if params.learning[slot]:
        return Verdict(Confidence.PROVEN, cause) if harmful >= 2 else EXCUSED
    if params.trainable[slot] or record.changes is None or not record.changes.written[slot]:
        return EXCUSED
    return Verdict(Confidence.UNPROVEN if count >= _HABIT and params.size[slot] > 1 else Confidence.HARMLESS, cause)


def _judge(record: StepRecord, slot: int, writes: list[Write], count: int, harmful: int) -> Verdict:
    params, changes = record.params, record.changes
    own = [write for write in writes if write.op.where.location]
    phase = _phase(record, slot)

    def fault(
        write: Write, text: str, advice: str, confidence: Confidence = Confidence.PROVEN, times: int = 1
    ) -> Verdict:
        label = "an assignment to `.data`" if write.op.name == "data=" else label_of(write.op)
        label = "`load_state_dict`" if write.op.where.via == "load_state_dict" else label
        return Verdict(confidence, Cause("written", f"{label} {text}", advice, write.op.where), times)

    if params.must_not_change[slot]:
        return fault(writes[-1], f"writes to {{subject}} {phase}, although `frozen` lists {{it|them}}", _KEEP_IT)
    if not own:  # Lightning's own callbacks
        return EXCUSED
    sources = Source(0)
    for write in own:
        sources |= Source(write.op.sources)
    origin = own[-1].op.origin
    if not params.learning[slot] or params.updated_externally[slot]:
        from_others = sources & (Source.LEARNED | Source.OUTSIDE | Source.GRADIENT) or origin is None or origin - {slot}
        accidental = next((write for write in own if write.hidden or not write.guarded), None)
        if params.trainable[slot] or params.size[slot] <= 1:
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
            times=2 if informed else 1,
        )
    constraint = sources & (Source.BOUND | Source.OUTSIDE) or not own[-1].whole or own[-1].hidden
    if harmful >= 2 and not constraint:
        return fault(own[-1], f"rewrites {{subject}} {phase}, which undoes the optimizer's work", advice)
    return Verdict(Confidence.EXCUSED, times=count + 1) if harmful == count and not constraint else EXCUSED
