"""Follows a symptom that lasts over steps: asks for a trace, remembers its verdict, and confirms it."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass

from ..core.arrays import Ints, Mask
from ..core.record import StepRecord
from ..core.suspicion import UNKNOWN, Cause, Confidence, Need, Suspicion
from ..core.trace import Trace
from .base import grouped

_RETRACE_FACTOR = 4
_WORTH_A_NOTE = 5


@dataclass(frozen=True)
class Verdict:
    confidence: Confidence
    cause: Cause = UNKNOWN
    after: int = 0
    """The length of streak that a trace must have seen before the standing holds."""


EXCUSED = Verdict(Confidence.PENDING)
Judge = Callable[[int], Verdict | None]


class Streaks:
    def __init__(self, symptom: str) -> None:
        self._symptom = symptom
        self._known: dict[int, tuple[int, int, Verdict]] = {}
        """For each parameter: the streak, its length when it was traced, and the verdict."""

    def follow(
        self,
        record: StepRecord,
        chosen: Mask,
        since: Ints,
        lasted: Ints,
        due: Mask,
        judge_with: Callable[[Trace], Judge],
        blind: Callable[[int], Verdict],
    ) -> Iterator[Suspicion]:
        """`due` marks the streaks that are worth a trace. `blind` judges where a trace cannot."""
        trace, table = record.trace, record.params
        judge = judge_with(trace) if trace and chosen.any() else None
        last_chance = record.final or bool(record.untraceable)

        def assess(slot: int) -> tuple[Confidence, Cause, int, bool]:
            length = int(lasted[slot])
            if trace and judge and slot in trace.pass_of:
                self._known[slot] = int(since[slot]), length, judge(slot) or blind(slot)
            streak, traced_at, verdict = self._known.get(slot, (None, 0, EXCUSED))
            never_any = not table.had_any[slot]
            if streak != since[slot]:
                if not last_chance:
                    return Confidence.PENDING, UNKNOWN, int(due[slot]), False
                verdict, traced_at = blind(slot) if due[slot] or never_any else EXCUSED, length
            confidence, wait = verdict.confidence, int(length >= _RETRACE_FACTOR * traced_at)
            if traced_at < verdict.after:
                confidence, wait = Confidence.UNPROVEN, max(1, verdict.after - length)
                if not never_any and not last_chance:
                    confidence = Confidence.PENDING
            elif confidence is Confidence.HARMLESS and length < _WORTH_A_NOTE:
                confidence = Confidence.PENDING
            return confidence, verdict.cause, wait * (not last_chance), never_any

        for (confidence, cause, wait, never_any), slots in grouped(chosen, assess):
            need = Need.TRACE if wait and confidence is not Confidence.PROVEN else Need.NOTHING
            yield Suspicion(slots, confidence, self._symptom, cause, lasted[slots], never_any, need=need, wait=wait)
