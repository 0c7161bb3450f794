from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from ..analysis.known_good import are_copies
from ..findings import Severity
from ..ledger.check import Check, grouped, harmless, proven
from ..record.arrays import Mask
from ..record.facts import Fact, Job
from ..record.step import StepRecord
from ..record.suspicion import Cause, Confirm, Need, Suspicion

_SYMPTOM = "{subject} {gets|get} gradients but {is|are} in no optimizer"
_ADD_OR_FREEZE = "pass {it|them} to the optimizer or `add_param_group`, or call `requires_grad_(False)` on {it|them}"
_AUDITS, _AUDITS_IF_MANUAL = 2, 5
"""This many audits are proof.

A hand-written loop needs more, as it may step a further optimizer after a few batches.
"""


class NotOptimized(Check):
    """A parameter gets gradients but is in no optimizer.

    It was left out, was unfrozen after the optimizer was built, or was replaced by a new tensor while the optimizer
    holds on to the old one. For a replacement the finding gives the line.

    ```python
    class Faulty(Net):
        def configure_optimizers(self):
            return torch.optim.Adam(self.head.parameters())
    ```

    ```python
    class Fixed(Net):
        def configure_optimizers(self):
            return torch.optim.Adam(self.parameters())
    ```

    Not reported: a parameter that your own code updates, and one listed in `frozen`. A copy of a trained network is
    a note.
    """

    name = "not_optimized"
    severity = Severity.ERROR
    job = Job.CHANGE
    needs = frozenset({Fact.UNUSED_GRADIENTS})
    uses = frozenset({Fact.GRAD_EVENTS, Fact.WEIGHT_CHANGES})

    def inspect(self, record: StepRecord) -> Iterator[Suspicion]:
        params = record.params
        if record.loose_gradient is None:
            return
        fed = record.loose_gradient & ~self.rules_out(record, "") & ~params.must_not_change
        if record.events:
            fed &= record.events.received
        is_copy, was_compared = self.memory.column("is_copy", False), self.memory.column("was_compared", False)
        new = np.flatnonzero(fed & ~was_compared & ~params.had_any).tolist()
        was_compared |= fed
        if new and not any(slot in params.replaced_at for slot in new) and are_copies(record, new, params.learning):
            is_copy[new] = True
        confirm = Confirm(times=_AUDITS if record.automatic else _AUDITS_IF_MANUAL, on=Need.AUDIT, or_at_end=True)
        for (where, copy), slots in grouped(fed, lambda slot: (params.replaced_at.get(slot), bool(is_copy[slot]))):
            if where:
                text = "a new tensor was registered as {subject} after the optimizer was built"
                advice = "change the values in place, or give the new tensor to the optimizer with `add_param_group`"
                yield proven(_SYMPTOM, Cause("replaced", text, advice, where), slots, confirm=confirm)
            elif copy:
                text = "{subject} {mirrors|mirror} parameters that are trained, as a target network does"
                advice = "call `requires_grad_(False)` on {it|them} to save the work of the backward pass"
                yield harmless(_SYMPTOM, Cause("copy", text, advice), slots, confirm=confirm)
            else:
                text = "the optimizer was built without {subject}, for example while {it was|they were} frozen"
                yield proven(_SYMPTOM, Cause("left_out", text, _ADD_OR_FREEZE), slots, confirm=confirm)

    def rules_out(self, record: StepRecord, kind: str) -> Mask:
        params = record.params
        return params.optimized | ~params.trainable | params.updated_externally
