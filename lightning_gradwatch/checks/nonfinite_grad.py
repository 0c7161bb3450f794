from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from ..analysis.nonfinite import Stage, first_nonfinite
from ..analysis.operations import label_of
from ..core.arrays import Mask
from ..core.facts import Fact, Job
from ..core.record import ALWAYS_HINT, NonFinite, Outcome, StepRecord
from ..core.suspicion import Cause, Confidence, Suspicion
from ..findings import Severity
from .base import Check

_SYMPTOM = "{subject} {has|have} a NaN or infinite gradient"
_MOST_SKIPS, _LOWEST_SCALE = 50, 2.0**-4
"""A healthy scaler finds its scale within about five skipped steps."""


class NonFiniteGrad(Check):
    """A gradient holds NaN or Inf, or an update writes one into a weight.

    The finding comes before the update that would apply the gradient, and names the first operation, forward or
    backward, whose bad value really reaches the parameter. To find it, the batch is replayed once under the tracer.
    In strict mode the weights stay intact.

    ```python
    class Faulty(Net):
        def training_step(self, batch):
            x, y = batch
            error = (self(x) - y) * (y > 0)
            return error.square().sqrt().mean()
    ```

    ```python
    class Mended(Net):
        def training_step(self, batch):
            x, y = batch
            error = (self(x) - y) * (y > 0)
            return (error.square() + 1e-8).sqrt().mean()
    ```

    An overflow that a gradient scaler skips is normal, unless 50 steps in a row are skipped or the scale falls below
    1/16. A bad gradient that the module's own hook cleans is a note. The replay needs a single process and automatic
    optimisation; elsewhere `explain="always"` gives the line.
    """

    name = "nonfinite_grad"
    severity = Severity.ERROR
    job = Job.HEALTH
    uses = frozenset({Fact.TRACE, Fact.WEIGHT_CHANGES, Fact.NONFINITE_CAUSE})
    runs_on_nonfinite_weights = True

    def interrupt(self, record: StepRecord) -> Iterator[Suspicion]:
        event = record.nonfinite
        if event is None or event.outcome is not Outcome.APPLIED:
            return
        if event.bad_weights is None or not event.bad_weights.any():
            yield Suspicion(np.flatnonzero(event.params), Confidence.PROVEN, _SYMPTOM, _origin(event))
        elif not (event.bad_weights & self.memory.settled).any():
            yield _bad_weights(record, event.bad_weights, "the last update, or a write since then,")

    def inspect(self, record: StepRecord) -> Iterator[Suspicion]:
        if record.changes and record.changes.made_nonfinite.any() and not record.weights_nonfinite:
            yield _bad_weights(record, record.changes.made_nonfinite, "the optimizer's update")
        if (event := record.nonfinite) is None:
            return
        slots = np.flatnonzero(event.params)
        collapsed = event.scale is not None and event.scale < _LOWEST_SCALE
        if event.outcome is Outcome.CLEANED:
            cause = Cause("cleaned", "the values were replaced before the update", "nothing to do if that is rare")
            yield Suspicion(slots, Confidence.HARMLESS, _SYMPTOM, cause)
        elif event.outcome is Outcome.SKIPPED and (collapsed or event.skipped >= _MOST_SKIPS):
            origin = first_nonfinite(record.trace, slots.tolist()) if record.trace else None
            text = f"the gradient scaler has skipped {event.skipped} steps in a row, at a scale of {event.scale:g}"
            advice = "no scale cures this: look for NaN in the forward pass, or use bf16"
            if origin:
                cause = Cause("skipped", f"{text}; it starts in {label_of(origin.op)}", advice, origin.op.where)
            else:
                cause = Cause("skipped", text, f"{advice}; {ALWAYS_HINT}")
            yield Suspicion(slots, Confidence.PROVEN, _SYMPTOM, cause)

    def recovered(self, record: StepRecord, kind: str) -> Mask:
        finite = record.params.nothing()
        for optimizer in record.optimizers:
            finite[optimizer.slots] = (
                kind in ("skipped", "gradient") and not optimizer.skipped and not optimizer.weights_nonfinite
            )
        return finite


def _bad_weights(record: StepRecord, weights: Mask, writer: str) -> Suspicion:
    slots = np.flatnonzero(weights)
    advice = "lower the learning rate, and check the optimizer's settings and any code that writes to the weights"
    if any(record.params.dtypes[slot] == "float16" for slot in slots):
        advice = 'Adam\'s `eps` of 1e-8 is zero in float16: set `eps=1e-4`, or use "16-mixed" or bfloat16'
    cause = Cause("weights", f"{writer} made the weights non-finite, with no bad gradient before it", advice)
    return Suspicion(slots, Confidence.PROVEN, "{subject} {holds|hold} NaN or infinite weights", cause)


def _origin(event: NonFinite) -> Cause:
    origin = first_nonfinite(event.trace, np.flatnonzero(event.params).tolist()) if event.trace else None
    if origin is None:
        hint = event.untraced_because or 'the trace did not show it; `GradWatch(explain="always")` may give the line'
        advice = f"look for a division, root, logarithm or softmax at the edge of its domain; {hint}"
        return Cause("gradient", "the forward or backward pass of this batch made a value that is not finite", advice)
    label, value = label_of(origin.op), "NaN" if origin.nan else "an infinity"
    if origin.stage is Stage.UNSEEN:
        place = origin.op.where.user_location or origin.op.where.location
        text = (
            f"{value} is first seen at {label}{f' ({place.short})' if place else ''}, after code that cannot be traced"
        )
        return Cause("gradient", text, "look just before it, in TorchScript, `vmap`, a thread or a dispatch mode")
    text, advice = {
        Stage.HOOK: (
            f"the gradient of the result of {label} turns into {value} on arrival, in a hook or an overflowing sum",
            "check any `register_hook` on that result",
        ),
        Stage.INPUT: (f"the data that goes into {label} holds {value}", "clean the data, or mask it before it is used"),
        Stage.INPUT_OR_FORWARD: (
            f"{label} gives {value} in the forward pass, or is handed data that holds one",
            "check the data with `torch.isfinite`, and keep it within the operation's domain",
        ),
        Stage.FORWARD: (
            f"{label} gives {value} in the forward pass",
            "keep its inputs within its domain; masking the result afterwards does not protect the gradient",
        ),
        Stage.BACKWARD: (
            f"the derivative of {label} gives {value}, although its result is finite",
            "keep its inputs away from the edge of its domain, for example with a small epsilon",
        ),
    }[origin.stage]
    return Cause("gradient", text, advice, origin.op.where)
