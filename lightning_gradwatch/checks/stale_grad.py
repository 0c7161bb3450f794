from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from ..findings import Severity
from ..ledger.check import Check, proven
from ..record.arrays import Mask
from ..record.facts import Fact
from ..record.step import StepRecord
from ..record.suspicion import Cause, Confirm, Need, Suspicion

_SYMPTOM = "the gradient of {subject} piles up"
_PILED = Cause(
    "piled",
    "it is not cleared after the step, so each update follows the sum of all earlier gradients",
    "call `zero_grad()` on the optimizer of {subject} before each backward pass",
)
_IN_CLOSURE = Cause(
    "closure",
    "the optimizer calls its closure several times in a step, and each call adds to the gradient of the one before",
    "call `zero_grad()` at the start of the closure",
)
_LEFTOVER = Cause(
    "leftover",
    "the backward pass for another optimizer leaves a gradient in {subject}, and {its|their} own step uses that too",
    "call `zero_grad()` just before the backward pass of each optimizer's own loss, or use `toggle_optimizer`",
)


class StaleGrad(Check):
    """A gradient is never cleared, so it piles up across steps.

    An optimizer steps on a gradient that an earlier step has already used, or that was left behind by the loss of
    another optimizer, or by an earlier call of an LBFGS closure. The loss often falls
    all the same, with ever larger and more outdated updates.

    ```python
    class Faulty(Net):
        def optimizer_zero_grad(self, epoch, batch_idx, optimizer):
            pass
    ```

    ```python
    class Fixed(Net):
        def optimizer_zero_grad(self, epoch, batch_idx, optimizer):
            optimizer.zero_grad()
    ```

    Accumulation is not stale, because the gradient is cleared between its optimizer's step and the next backward
    pass. The fault is a missing call, so there is no line. One that begins late is seen on the next logging step.
    """

    name = "stale_grad"
    severity = Severity.ERROR
    needs = frozenset({Fact.GRAD_EVENTS})

    def inspect(self, record: StepRecord) -> Iterator[Suspicion]:
        if (events := record.events) is None:
            return
        piled = _IN_CLOSURE if events.stale_in_closure else _PILED
        for cause, stale in ((piled, events.stale), (_LEFTOVER, events.leftover & ~events.stale)):
            if len(slots := np.flatnonzero(stale & record.params.learning)):
                yield proven(_SYMPTOM, cause, slots, confirm=Confirm(times=2, on=Need.AUDIT))

    def rules_out(self, record: StepRecord, kind: str) -> Mask:
        events = record.events
        return events.used & ~events.stale & ~events.leftover if events else record.params.nothing()
