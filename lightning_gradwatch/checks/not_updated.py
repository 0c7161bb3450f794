from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from ..analysis.known_good import biases_of, too_small
from ..findings import Severity
from ..ledger.check import Check, grouped
from ..naming import format_number
from ..record.arrays import Ints, Mask
from ..record.facts import Fact, Job
from ..record.stats import reference_level
from ..record.step import StepRecord
from ..record.suspicion import SHORT_FIT, Cause, Confidence, Confirm, Need, Observation, Request, Suspicion

_PROOF = 5
"""A warm-up or a decay may rest at a rate of zero for fewer steps than this."""
_SPACING = {"float16": 2.0**-10, "bfloat16": 2.0**-7, "float32": 2.0**-23, "float64": 2.0**-52}
_SYMPTOM = "{subject} {has|have} gradients but {does|do} not move"
_STALLED = "{subject} {has|have} stopped moving, with the loss near its start"
_CHECK_THE_SCHEDULE = 'check that the schedule\'s length and its "interval" are both in steps, or both in epochs'
_NO_UPDATE = 1e-12
_FALLEN = 100
"""A learning rate this many times below its highest is what has stopped the updates."""
_NEVER_STEPPED = Cause("never_stepped", "{its|their} optimizer has never stepped", "call `step()` on that optimizer")
_UNEXPLAINED = Cause(
    "unexplained",
    "the optimizer steps, and leaves the values bit for bit the same",
    "look at the gradient that the optimizer gets after any clipping, and at its own `step`",
)
_REST_DIVISOR = 10
"""A learning rate of zero for less than a tenth of the steps before it is the end of a schedule."""
_ORDERS_FAINTER = 3
"""A bias whose gradient lies this far below the larger ones may be cancelled by a normalisation."""


class NotUpdated(Check):
    """A parameter has an optimizer and a gradient, yet does not move.

    The learning rate is zero, the update is smaller than the spacing of the parameter's dtype and rounds away, or
    the optimizer never steps.

    ```python
    class Faulty(Net):
        def configure_optimizers(self):
            optimizer = torch.optim.Adam(self.parameters())
            decay = torch.optim.lr_scheduler.LinearLR(optimizer, 1.0, 0.0, total_iters=self.trainer.max_epochs)
            return [optimizer], [{"scheduler": decay, "interval": "step"}]
    ```

    ```python
    class Fixed(Net):
        def configure_optimizers(self):
            optimizer = torch.optim.Adam(self.parameters())
            steps = self.trainer.estimated_stepping_batches
            decay = torch.optim.lr_scheduler.LinearLR(optimizer, 1.0, 0.0, total_iters=steps)
            return [optimizer], [{"scheduler": decay, "interval": "step"}]
    ```

    A few steps at a rate of zero, at the start of a warm-up or the end of a decay, are normal. A parameter that has
    moved and then stands still at a rate above zero counts as converged, unless all of its optimizer's do
    so while the loss is still near its start. That is a warning.
    """

    name = "not_updated"
    severity = Severity.ERROR
    job = Job.CHANGE
    needs = frozenset({Fact.WEIGHT_CHANGES})
    uses = frozenset({Fact.GRAD_EVENTS, Fact.UNUSED_GRADIENTS})

    def inspect(self, record: StepRecord) -> Iterator[Observation]:
        params = record.params
        chosen = params.learning & ~params.updated_externally & ~params.must_not_change
        still = self._stood_still(record)
        if not (still.any() or (np.maximum(params.lr_zero_since, params.unstepped_since) >= 0).any()):
            return
        yield from self._resting(record, chosen & params.had_nonzero & (params.lr_zero_since >= 0), still)
        yield from _stuck(record, chosen & still & ~params.has_moved & (params.lr_zero_since < 0))
        yield from _stalled(record, chosen, still)
        never_stepped = chosen & (params.unstepped_since >= 0) & (params.last_step < 0)
        for since, slots in grouped(never_stepped, lambda slot: int(params.unstepped_since[slot])):
            # In a plain loop that never steps, all backward passes fall within one step.
            endless = record.events is not None and record.events.passes >= SHORT_FIT and not record.events.used.any()
            confidence = Confidence.PROVEN if endless else Confidence.UNPROVEN
            yield Suspicion(slots, confidence, _SYMPTOM, _NEVER_STEPPED, since=since)

    def rules_out(self, record: StepRecord, kind: str) -> Mask:
        params = record.params
        moved = record.changes.moved if record.changes else params.nothing()
        by_kind = {"never_stepped": params.last_step >= 0, "zero_rate": params.lr_zero_since < 0}
        recovered: Mask = moved | params.updated_externally | ~params.trainable | by_kind.get(kind, False)
        return recovered

    def _stood_still(self, record: StepRecord) -> Mask:
        """Return the tensors that an audited update has left as they were, unless their rate is still rising."""
        params, changes = record.params, record.changes
        if changes is None:
            return params.nothing()
        rate = self.memory.column("rate_when_audited", np.nan)
        warming_up = params.lr > rate
        rate[changes.stepped] = params.lr[changes.stepped]
        still: Mask = changes.stepped & ~changes.moved & (params.absent == 0) & ~warming_up
        return still

    def _resting(self, record: StepRecord, chosen: Mask, still: Mask) -> Iterator[Observation]:
        params = record.params
        if not chosen.any():
            return
        rest = params.steps - params.lr_zero_since
        enough = np.maximum(_PROOF, np.minimum(self.memory.patience, params.lr_zero_since // _REST_DIVISOR))
        if not record.audited:
            yield Request(Need.AUDIT, chosen)
        others_move = bool((params.learning & (params.lr_zero_since < 0)).any())
        groups = grouped(chosen & still, lambda s: (params.scheduled[s], params.has_moved[s], int(enough[s])))
        for (scheduled, fell, times), slots in groups:
            text = f"the learning rate has been 0 for {rest[slots].min()} steps"
            advice = "set a learning rate above 0, or freeze {subject} with `requires_grad_(False)`"
            if scheduled:
                text += ", since the scheduler took it there" if fell else ", and the scheduler has not raised it"
                advice = _CHECK_THE_SCHEDULE
            confidence = Confidence.UNPROVEN if scheduled and others_move else Confidence.PROVEN
            since = max(0, record.step + 1 - int(rest[slots].max()))
            cause, confirm = Cause("zero_rate", text, advice), Confirm(times, on=Need.AUDIT)
            yield Suspicion(slots, confidence, _SYMPTOM, cause, confirm=confirm, lasted=rest[slots], since=since)


def _stalled(record: StepRecord, chosen: Mask, still: Mask) -> Iterator[Suspicion]:
    """All that an optimizer moved has come to rest at a rate above 0, and the loss says that it is too early."""
    params = record.params
    if not record.loss.near_start:
        return
    chosen = chosen & (params.absent == 0) & (params.lr_zero_since < 0)
    for optimizer in record.optimizers:
        slots = optimizer.slots[chosen[optimizer.slots]]
        # A weight that is nearly 0 still takes up an update that is too small for all the others.
        all_rest = (still[slots] | (params.update_rms[slots] < _NO_UPDATE)).all()
        stopped = slots[still[slots] & params.has_moved[slots]]
        if all_rest and len(stopped):
            cause = _why_stalled(record, stopped, params.lr[slots].max())
            confirm = Confirm(times=2 if record.final else _PROOF, on=Need.AUDIT)
            yield Suspicion(stopped, Confidence.PROVEN, _STALLED, cause, confirm=confirm, severity=Severity.WARNING)


def _stuck(record: StepRecord, chosen: Mask) -> Iterator[Suspicion]:
    """The tensors have never moved, although their rate is above 0."""
    params = record.params
    if not chosen.any():
        return
    faint = chosen & (params.log10_rms < reference_level(params.log10_rms[params.learning]) - _ORDERS_FAINTER)
    chosen = chosen & ~too_small(params) & ~biases_of(params, faint, params.has_moved)
    update = params.lr * np.minimum(1, 10**params.log10_rms)  # Adam's or SGD's, whichever is smaller

    def rounding_dtype(slot: int) -> str:
        dtype = params.dtypes[slot]
        too_large = update[slot] >= _SPACING.get(dtype, 0) * params.weight_rms[slot]
        return dtype if params.lr[slot] > 0 and not too_large else ""

    confirm = Confirm(times=_PROOF, on=Need.AUDIT)
    for dtype, slots in grouped(chosen, rounding_dtype):
        if not dtype:
            yield Suspicion(slots, Confidence.UNPROVEN, _SYMPTOM, _UNEXPLAINED, confirm=confirm)
            continue
        text = f"the update rounds away in {dtype}, at a learning rate of {params.lr[slots].max():.1e}"
        advice = "keep the weights in a wider dtype (mixed precision does), raise the rate, or rescale the parameter"
        yield Suspicion(slots, Confidence.PROVEN, _SYMPTOM, Cause("rounding", text, advice), confirm=confirm)


def _why_stalled(record: StepRecord, slots: Ints, rate: float) -> Cause:
    params, loss = record.params, record.loss
    text = (
        "every update rounds to zero, and the loss has only gone from "
        f"{format_number(loss.first)} to {format_number(loss.latest)}"
    )
    if rate * _FALLEN < params.highest_lr[slots].max():
        who = (
            "the scheduler has taken the learning rate"
            if params.scheduled[slots].any()
            else "the learning rate has gone"
        )
        advice = _CHECK_THE_SCHEDULE if params.scheduled[slots].any() else "check the code that sets the learning rate"
        return Cause(
            "stalled",
            f"{text}: {who} from {format_number(params.highest_lr[slots].max())} to {format_number(rate)}",
            advice,
        )
    size = format_number(10 ** params.log10_rms[slots].max())
    text += f", at a learning rate of {format_number(rate)} and with gradients of RMS {size} or less"
    return Cause("stalled", text, "raise the learning rate", may_follow=True)
