from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from ..core.record import StepRecord
from ..core.suspicion import Cause, Confidence, Suspicion
from .base import NO_SLOTS, Check

NOTHING_CHECKED = "nothing was checked"
_SYMPTOM = "some checks cannot see this setup"
_BY_HAND = Cause(
    "by_hand",
    "{subject} {gets|get} gradients and {changes|change}, but not through a `torch.optim.Optimizer` step",
    "nothing to do if your code or a library makes the update; the gradient checks skip {it|them}",
)


class NotObserved(Check):
    """A check cannot see this setup.

    Silence should mean that the run was checked and is fine, so this note says what was left out: parameters that
    are updated without an optimizer, gradients that a sharding strategy keeps out of reach, or a graph that cannot be
    traced. It is no fault of the model.

    ```python
    class Faulty(Net):
        def __init__(self):
            super().__init__()
            self.automatic_optimization = False

        def training_step(self, batch):
            self.zero_grad()
            self.manual_backward(super().training_step(batch))
            for param in self.parameters():
                param.data -= 0.01 * param.grad
    ```

    ```python
    class Mended(Net):
        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), lr=0.01)
    ```

    `strict="not_observed"` stops a run that cannot be checked in full.
    """

    name = "not_observed"

    def inspect(self, record: StepRecord) -> Iterator[Suspicion]:
        table = record.params
        if record.hidden:
            cause = Cause("hidden", record.hidden, "for every check, run a few steps in a single process, without that")
            yield Suspicion(NO_SLOTS, Confidence.HARMLESS, _SYMPTOM, cause)
        elif record.compiled:
            text = "compiled code cannot be traced, so detached_loss is off and findings have no line"
            yield Suspicion(NO_SLOTS, Confidence.HARMLESS, _SYMPTOM, Cause("compiled", text, record.untraceable))
        if record.events and len(
            slots := np.flatnonzero(table.updated_externally & record.events.received & (table.steps == 0))
        ):
            yield Suspicion(slots, Confidence.HARMLESS, "{subject} {is|are} trained out of sight", _BY_HAND)
        if record.final and not (table.updated_externally | (table.last_step >= 0) | (table.owed_since >= 0)).any():
            text = "no optimizer step and no gradient was seen in this fit"
            cause = Cause("no_step", text, "return the loss from `training_step`, or call `backward` and `step`")
            if not any(history.skipped for history in record.histories):
                yield Suspicion(NO_SLOTS, Confidence.HARMLESS, NOTHING_CHECKED, cause)
