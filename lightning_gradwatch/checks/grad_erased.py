from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from ..core.arrays import Mask
from ..core.record import StepRecord
from ..core.suspicion import Cause, Confidence, Need, Suspicion
from ..core.where import NOWHERE, Where
from .base import Check, grouped, look_again, with_hint

_PROOF = 3
_LONGEST_WINDOW = 8
_SYMPTOM = "the gradient of {subject} is erased before it is used"


class GradErased(Check):
    """A gradient is there after `backward`, and gone before its optimizer uses it.

    Either it is cleared between `backward` and `step`, so that nothing is learned, or it is cleared between two
    backward passes that were meant to add up, so that part of the data is wasted.

    ```python
    class Faulty(Net):
        def on_after_backward(self):
            self.encoder.zero_grad()
    ```

    ```python
    class Mended(Net):
        def on_before_backward(self, loss):
            self.encoder.zero_grad()
    ```

    A gradient that something else has used is not wasted: another optimizer's step, as in a GAN, or code that reads
    `.grad`, as in SAM. Dropping the gradients of only some layers is a way to freeze them for a while, so that is a
    note until `patience` runs out or the fit ends.
    """

    name = "grad_erased"

    def __init__(self, patience: int) -> None:
        super().__init__(patience)
        self._lines: dict[int, Where] = {}
        self._audits = 0
        self._calm_audits = 0

    def inspect(self, record: StepRecord) -> Iterator[Suspicion]:
        table, events = record.params, record.events
        dropped = (
            table.dropped & table.learning & (table.absent > 0) & ~table.updated_externally & ~table.must_not_change
        )
        if record.trace:
            for slot in np.flatnonzero(dropped | (events.discarded if events else False)).tolist():
                clears = (clear for clear in record.trace.clears.get(slot, []) if clear.unused)
                clear = next(clears, None) or record.trace.eraser(slot)
                self._lines[slot] = clear.where if clear else NOWHERE
        yield from self._dropped(record, dropped)
        if events:
            yield from self._discarded(record, events.discarded & ~dropped, waiting=events.waiting)

    def recovered(self, record: StepRecord, kind: str) -> Mask:
        table = record.params
        return table.nothing() if kind == "discarded" else (table.absent == 0) | table.updated_externally

    def _dropped(self, record: StepRecord, dropped: Mask) -> Iterator[Suspicion]:
        table = record.params
        if not dropped.any():
            return
        unseen = dropped & ~table.mask(list(self._lines)) & (not record.untraceable and not record.final)
        yield from look_again(unseen, Need.TRACE)
        yield from look_again(dropped & (table.absent < _PROOF), Need.REVIEW)
        whole = table.nothing()
        for history in record.histories:
            whole[history.slots] = (table.absent[history.slots] > 0)[table.trainable[history.slots]].all()
        for where, slots in grouped(dropped & ~unseen, lambda slot: self._lines.get(slot, NOWHERE)):
            advice = "clear gradients before `backward` or after `step`; to freeze a layer, use `requires_grad_(False)`"
            text = "it is cleared after `backward` and before the optimizer's step"
            cause = Cause("dropped", text, with_hint(advice, record), where)
            certain = (whole[slots].all() or where.via == "zero_grad") and table.absent[slots].min() >= _PROOF
            confidence = Confidence.PROVEN if certain else Confidence.UNPROVEN
            yield Suspicion(slots, confidence, _SYMPTOM, cause, table.absent[slots])

    def _discarded(self, record: StepRecord, discarded: Mask, *, waiting: bool) -> Iterator[Suspicion]:
        table = record.params
        was_read = table.column("gradient_was_read", False)
        was_read |= discarded & (record.trace is not None and record.trace.gradients_used)
        discarded = discarded & table.learning & ~was_read & ~table.updated_externally
        self._audits += 1
        self._calm_audits = 0 if discarded.any() else self._calm_audits + 1
        counts = self.tally(record, "discards", discarded, was_read | (self._calm_audits > _LONGEST_WINDOW))
        if waiting and self._audits <= _LONGEST_WINDOW:  # follow the first window of a hand-written accumulation
            yield from look_again(table.learning, Need.AUDIT)
        if not counts.any():
            return
        seen = table.mask(list(self._lines))
        ripe = (counts >= _PROOF) & (table.steps > 0) & (seen | bool(record.untraceable))
        hopeful = (counts > 0) & (counts < 4 * _LONGEST_WINDOW) & ~ripe
        yield from look_again(hopeful & seen, Need.AUDIT)
        yield from look_again(hopeful & ~seen, Need.AUDIT if record.untraceable else Need.TRACE)
        for where, slots in grouped(ripe, lambda slot: self._lines.get(slot, NOWHERE)):
            text = "it is cleared before the next backward pass, with no step in between, so that pass is wasted"
            cause = Cause(
                "discarded", text, with_hint("clear gradients only after the optimizer's step", record), where
            )
            yield Suspicion(slots, Confidence.PROVEN if seen[slots].all() else Confidence.HARMLESS, _SYMPTOM, cause)
