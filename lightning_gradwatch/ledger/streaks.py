"""Keeps the verdict of a trace for as long as a tensor's symptom lasts, so that few steps need tracing."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from ..record.arrays import Ints, Mask
from ..record.params import Params
from ..record.step import StepRecord
from ..record.suspicion import A_FEW_STEPS, Confidence, Confirm, Need, Observation, Request, Suspicion
from .check import EXCUSED, Verdict, grouped

Judge = Callable[[int], Verdict | None]
"""A judge gives its verdict on a slot, or None if the trace does not explain the symptom."""
_RETRACE_FACTOR = 4
"""A streak is traced again once it is this many times as long, so a lasting one costs few traces."""


class Streaks(NamedTuple):
    """The tensors that have a symptom at present. Each array has a value for every slot."""

    chosen: Mask
    began: Ints
    """The step on which each streak began."""
    lasted: Ints
    due: Mask
    """These streaks are long enough to be worth a trace."""


def absences(params: Params, chosen: Mask) -> Streaks:
    """The streaks of steps on which the chosen tensors' gradients have been absent."""
    return Streaks(chosen, began=params.absent_since, lasted=params.absent, due=params.absent >= params.unusual_gap)


class _Traced(NamedTuple):
    """A verdict, and the start and length of the streak when it was given."""

    verdict: Verdict | None
    """None if the trace did not explain the symptom."""
    began: int
    lasted: int


class Verdicts:
    """The latest verdict on each tensor that has one symptom."""

    def __init__(self, symptom: str) -> None:
        self._symptom = symptom
        self._traced: dict[int, _Traced] = {}

    def update(self, record: StepRecord, streaks: Streaks, showing: Mask, judge: Judge) -> None:
        """Judge the tensors that show the symptom on this traced step."""
        assert record.trace
        for slot in filter(record.trace.pass_of.__contains__, np.flatnonzero(showing).tolist()):
            self._traced[slot] = _Traced(judge(slot), int(streaks.began[slot]), int(streaks.lasted[slot]))

    def observations(
        self, record: StepRecord, streaks: Streaks, blind: Callable[[int], Verdict]
    ) -> Iterator[Observation]:
        """Yield a suspicion for each verdict, and ask for traces. `blind` judges what no trace explains."""
        last_chance = record.final or bool(record.untraceable)
        wants_trace, lasted = record.params.nothing(), streaks.lasted.copy()
        never_any = ~record.params.had_any
        verdicts = {}
        for slot in np.flatnonzero(streaks.chosen).tolist():
            traced = self._traced.get(slot)
            if traced is None or traced.began != streaks.began[slot]:
                wants_trace[slot] = streaks.due[slot]
                verdicts[slot] = blind(slot) if last_chance and (streaks.due[slot] or never_any[slot]) else EXCUSED
                continue
            verdicts[slot] = traced.verdict or blind(slot)
            if verdicts[slot].confidence is not Confidence.PROVEN:
                wants_trace[slot] = lasted[slot] >= _RETRACE_FACTOR * traced.lasted
            elif not last_chance:
                lasted[slot] = traced.lasted  # proof needs a trace that has seen the whole streak
        if not last_chance:
            yield Request(Need.TRACE, wants_trace)
        for (verdict, is_sure_at_end), slots in grouped(streaks.chosen, lambda s: (verdicts[s], bool(never_any[s]))):
            confirm = {
                Confidence.PROVEN: Confirm(verdict.times, on=Need.TRACE, or_at_end=is_sure_at_end),
                Confidence.UNPROVEN: Confirm(or_at_end=is_sure_at_end),
                Confidence.HARMLESS: Confirm(A_FEW_STEPS, on=Need.NOTHING),
            }.get(verdict.confidence)
            if confirm:
                suspicion = Suspicion(slots, verdict.confidence, self._symptom, verdict.cause, confirm=confirm)
                yield replace(suspicion, lasted=lasted[slots], since=int(streaks.began[slots].min()))


def located(record: StepRecord, slots: Ints, symptom: str, judge: Judge) -> Iterator[Suspicion]:
    """Group tensors by the verdict of this record's trace, for `Check.locate`."""
    assert record.trace
    traced = record.params.mask([slot for slot in slots.tolist() if slot in record.trace.pass_of])
    for verdict, group in grouped(traced, judge):
        if verdict:
            yield Suspicion(group, verdict.confidence, symptom, verdict.cause)


def proof_after(params: Params, slot: int) -> int:
    """How long an absence with a known cause must last. A gradient that has come before may be one that is rare."""
    return max(A_FEW_STEPS, 2 * int(params.longest_gap[slot]) + 1) if params.had_nonzero[slot] else 2
