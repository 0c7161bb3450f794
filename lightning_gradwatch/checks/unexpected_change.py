from __future__ import annotations

from collections.abc import Iterator
from typing import ClassVar

import numpy as np

from ..core.arrays import Mask
from ..core.changes import WeightChanges
from ..core.facts import Fact, Job
from ..core.memory import Memory
from ..core.naming import owner
from ..core.record import StepRecord
from ..core.suspicion import (
    Cause,
    Confidence,
    Confirm,
    Need,
    Observation,
    Request,
    Suspicion,
)
from ..core.where import NOWHERE, Where
from ..findings import Severity
from .base import Check, grouped, with_hint
from .outside_writes import OutsideWrites

_FROZEN = "{subject} {is|are} frozen but {changes|change}"
_TWICE = "{subject} {is|are} stepped twice on the same gradient"
_STATISTICS = Cause(
    "statistics",
    "a normalisation layer in training mode updates its running statistics, whatever `requires_grad` says",
    "call `.eval()` on the layer, and again after any call to `.train()`",
)
_DROPPED_STEPS = 3
"""Separates gradients that are zeroed in order to freeze a parameter from one skipped batch."""


class UnexpectedChange(Check):
    """A parameter changes when it should not.

    It moves while frozen or without a gradient, because momentum and weight decay act on a gradient that is zero
    rather than `None`, or because it shares storage with another. It is overwritten outside the optimizer's step. It
    is stepped twice on one gradient. Or it is listed in `frozen` and changes in any way, buffers included.

    ```python
    class Faulty(Net):
        def on_train_batch_start(self, batch, batch_idx):
            self.encoder.requires_grad_(batch_idx < 10)

        def optimizer_zero_grad(self, epoch, batch_idx, optimizer):
            optimizer.zero_grad(set_to_none=False)
    ```

    ```python
    class Mended(Net):
        def on_train_batch_start(self, batch, batch_idx):
            self.encoder.requires_grad_(batch_idx < 10)
    ```

    Not reported: EMA teachers and target networks, clamps, masks and other constraints, swaps that are undone, the
    rewinding of pruned weights, and Lightning's own callbacks.
    A single overwrite from data is a note, and so are the moving statistics of a frozen
    BatchNorm that is not listed in `frozen`. A rare write through `.data` is seen only if it falls at the end of an
    epoch or just before a logging step.
    """

    name = "unexpected_change"
    severity = Severity.ERROR
    job = Job.CHANGE
    needs = frozenset({Fact.WEIGHT_CHANGES})
    uses = frozenset({Fact.TRACE, Fact.GRAD_EVENTS, Fact.OUTSIDE_WRITES})
    support: ClassVar = dict.fromkeys(("FSDP", "ZeRO 1-3"), "for `frozen`")

    def __init__(self, memory: Memory) -> None:
        super().__init__(memory)
        self._outside_writes = OutsideWrites(memory)

    def inspect(self, record: StepRecord) -> Iterator[Observation]:
        yield from self._stepped_twice(record)
        if record.changes:
            yield from self._moved_by_a_step(record, record.changes)
            yield from self._statistics(record, record.changes)
        yield from self._outside_writes.inspect(record)

    def rules_out(self, record: StepRecord, kind: str) -> Mask:
        if record.events and kind == "twice":
            # A second step that comes after the batch can fall outside an audit, so a finding stays open.
            return record.events.used & ~record.events.twice & ~self.memory.settled
        if record.changes and kind == "momentum":
            return record.changes.stepped & (
                ~record.changes.moved | (record.params.trainable & (record.params.absent == 0))
            )
        return record.params.nothing()

    def _stepped_twice(self, record: StepRecord) -> Iterator[Suspicion]:
        if record.listed_twice:
            cause = Cause("listed_twice", "the optimizer's list holds {it|them} twice", "pass each parameter once")
            yield Suspicion(np.array(record.listed_twice, np.int64), Confidence.PROVEN, _TWICE, cause)
        if record.events and len(slots := np.flatnonzero(record.events.twice)):
            text = "two optimizers hold {it|them}, or one steps twice, with no new backward pass in between"
            advice = "give each parameter to one optimizer, and step it once"
            cause = Cause("twice", text, advice, record.events.twice_at)
            yield Suspicion(slots, Confidence.PROVEN, _TWICE, cause, confirm=Confirm(times=2, on=Need.AUDIT))

    def _moved_by_a_step(self, record: StepRecord, changes: WeightChanges) -> Iterator[Observation]:
        params, trace = record.params, record.trace
        if not (changes.moved_while_frozen | params.dropped | params.must_not_change).any():
            return
        if changes.shares_with:
            slot, other = next(iter(changes.shares_with.items()))
            text = f"{params.names[slot]} shares its storage with {params.names[other]}, which the optimizer updates"
            cause = Cause(
                "shared", text, "copy with `.clone()` or `copy.deepcopy`", params.replaced_at.get(slot, NOWHERE)
            )
            yield Suspicion(
                np.array(list(changes.shares_with)),
                Confidence.PROVEN,
                "{subject} {moves|move} with other parameters",
                cause,
            )
        moved = changes.stepped & changes.moved & ~params.mask(list(changes.shares_with))
        zeroed = params.dropped & ~params.is_none & (params.absent > 0)
        silenced = moved & zeroed & (params.absent >= _DROPPED_STEPS)
        moved_by_momentum = (moved & ~params.trainable) | silenced
        yield Request(Need.AUDIT, zeroed & (params.absent < _DROPPED_STEPS))

        def line(slot: int) -> Where:
            fills = (clear.where for clear in (trace.clears.get(slot, []) if trace else []) if clear.zero_fill)
            return next(fills, NOWHERE)

        for where, slots in grouped(moved_by_momentum, line):
            text = "the gradient is zero or left over rather than None, so momentum and weight decay still act"
            advice = "set `.grad = None`, as `zero_grad()` does by default, or take {it|them} out of the optimizer"
            symptom = "{subject} {moves|move} without a gradient" if silenced[slots].any() else _FROZEN
            cause = Cause("momentum", text, with_hint(advice, record), where)
            yield Suspicion(slots, Confidence.PROVEN, symptom, cause, confirm=Confirm(on=Need.TRACE))
        forbidden = params.must_not_change & (
            (moved & ~moved_by_momentum) | (changes.moved_while_frozen & ~changes.stepped)
        )
        if forbidden.any():
            text = "{subject} {is|are} listed in `frozen`, but the optimizer updates {it|them}"
            cause = Cause("trained", text, "call `requires_grad_(False)` on {it|them}")
            yield Suspicion(
                np.flatnonzero(forbidden), Confidence.PROVEN, "{subject} must not change but {does|do}", cause
            )

    def _statistics(self, record: StepRecord, changes: WeightChanges) -> Iterator[Suspicion]:
        params = record.params
        written = np.flatnonzero(changes.written & params.is_buffer).tolist()
        if not written:
            return
        running = {owner(params.names[slot]) for slot in written if params.names[slot].endswith("running_mean")}
        learning = {owner(params.names[slot]) for slot in np.flatnonzero(params.trainable)}
        moving = params.mask([slot for slot in written if owner(params.names[slot]) in running])
        symptom = "the running statistics of a frozen layer change: {subject}"
        if len(slots := np.flatnonzero(moving & params.must_not_change)):
            yield Suspicion(slots, Confidence.PROVEN, symptom, _STATISTICS)
        unlisted = [
            s for s in np.flatnonzero(moving & ~params.must_not_change) if owner(params.names[s]) not in learning
        ]
        if unlisted:
            yield Suspicion(np.array(unlisted), Confidence.HARMLESS, symptom, _STATISTICS)
