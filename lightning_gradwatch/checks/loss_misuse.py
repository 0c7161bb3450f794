from __future__ import annotations

import math
from collections.abc import Iterator

from ..analysis.misuse import Found, Misuse, misuses
from ..analysis.nonfinite import origin_of_loss
from ..analysis.operations import Kind, is_kind, label_of, plain_name
from ..core.arrays import NO_SLOTS
from ..core.facts import Fact, Job
from ..core.naming import figure, listing
from ..core.record import ALWAYS_HINT, StepRecord
from ..core.suspicion import (
    AT_ONCE,
    ON_TWO_TRACES,
    Cause,
    Confidence,
    Confirm,
    Need,
    Observation,
    Suspicion,
)
from ..core.trace import Op, Trace
from ..core.where import Where
from ..findings import Severity
from .base import Check, has_backward_trace
from .operands import Reason

_WAIT_FOR_THE_LINE = Confirm(times=8, on=Need.TRACE, or_at_end=True)
"""This many steps are traced in the hope that one has a NaN loss."""


class LossMisuse(Check):
    """The loss is given the wrong thing, points the wrong way, or is NaN while the gradients are not.

    A loss that takes logits gets a softmax, a sigmoid or a ReLU. One that takes log-probabilities gets positive
    values, or values that are normalised over the batch. A column of predictions is broadcast against a row of
    targets. The targets lie outside the range of the last activation. Every comparison with the targets is pushed
    away from them. Or the loss is NaN on some steps, as when all the labels of a batch are ignored.

    ```python
    class Faulty(Net):
        def training_step(self, batch):
            x, y = batch
            return (self(x) - y.squeeze(1)).square().mean()
    ```

    ```python
    class Mended(Net):
        def training_step(self, batch):
            x, y = batch
            return (self(x).squeeze(1) - y.squeeze(1)).square().mean()
    ```

    Not reported: a term that is maximised beside others, weights of either sign as in policy gradients, soft-capped
    logits, and pairs that the code forms on purpose. With manual optimisation and under `watch`, the loss is seen only
    on some steps, so a rare NaN can be missed.
    """

    name = "loss_misuse"
    severity = Severity.WARNING
    job = Job.HEALTH
    needs = frozenset({Fact.TRACE})

    _had_bad_gradient = False
    _nonfinite_cause: Cause | None = None

    def inspect(self, record: StepRecord) -> Iterator[Observation]:
        for found in misuses(record.trace) if record.trace else ():
            symptom, where, reason = _in_words(found)
            cause = Cause(found.misuse.value, *reason, where)
            yield Suspicion(NO_SLOTS, Confidence.PROVEN, symptom, cause, confirm=ON_TWO_TRACES)
        yield from self._nonfinite(record)

    def interrupt(self, record: StepRecord) -> Iterator[Observation]:
        self._had_bad_gradient |= record.nonfinite is not None
        return iter(())

    def rules_out(self, record: StepRecord, kind: str) -> bool:
        return has_backward_trace(record)

    def _nonfinite(self, record: StepRecord) -> Iterator[Suspicion]:
        """A NaN that reaches the gradients is for `nonfinite_grad`, even if a hook or a scaler then drops it."""
        self.interrupt(record)
        steps = record.loss.nonfinite_steps
        if not steps or self._had_bad_gradient or record.params.had_nonfinite_cleaned.any():
            return
        if record.step - steps[-1] > self.memory.patience:
            return
        if record.trace and not self._nonfinite_cause and (op := origin_of_loss(record.trace)):
            self._nonfinite_cause = _of_nonfinite_loss(record.trace, op)
        unknown = Cause(
            "nonfinite", f"it was so on step {listing(list(map(str, steps)))}", f"look at those batches; {ALWAYS_HINT}"
        )
        cause = self._nonfinite_cause or unknown
        confirm = AT_ONCE if self._nonfinite_cause or record.untraceable else _WAIT_FOR_THE_LINE
        confidence = Confidence.PROVEN if len(steps) > 1 else Confidence.HARMLESS
        symptom = "the loss is NaN or infinite on some steps, although the gradients are finite"
        yield Suspicion(NO_SLOTS, confidence, symptom, cause, confirm=confirm, since=steps[0])


def _of_nonfinite_loss(trace: Trace, op: Op) -> Cause:
    label, inputs = label_of(op), [trace.ops[index] for index in op.inputs]
    text, advice = (
        f"{label} gives {figure(op.value_range.high)} where no gradient passes",
        f"look at what goes into {label}",
    )
    ignored = op.argument(4, "ignore_index", -100)
    if (
        is_kind(op.name, Kind.OVER_CLASSES)
        and inputs[1:]
        and inputs[1].value_range.low == inputs[1].value_range.high == ignored
    ):
        text = (
            "every label of the batch is the `ignore_index`, "
            f"{ignored}, so {label} divides 0 by 0 and the step is wasted"
        )
        advice = "find out why the labels are ignored, as by truncation, and leave such samples out"
    elif any(source.numel == 0 for source in inputs):
        text, advice = f"{label} runs over no values at all", "skip the term when nothing is selected"
    return Cause("nonfinite", text, advice, op.where)


def _in_words(found: Found) -> tuple[str, Where, Reason]:
    op, source, loss, given = found.op, found.maker, label_of(found.op), label_of(found.maker)
    wrong_input = "the loss gets the wrong kind of input"
    if found.misuse is Misuse.SQUASHED:
        text = f"{loss} takes logits, and gets the result of {given}"
        return (
            wrong_input,
            source.where,
            Reason(text, f"remove {given} from the training path, and pass the raw logits"),
        )
    if found.misuse is Misuse.NOT_LOG_PROBABILITIES:
        text = (
            f"{loss} takes log-probabilities, which are at most 0, "
            f"and gets values up to {figure(*found.figures)} from {given}"
        )
        is_softmax = plain_name(source.name) == "softmax"
        return (
            wrong_input,
            op.where,
            Reason(text, "use `log_softmax` in place of `softmax`" if is_softmax else "apply `log_softmax` first"),
        )
    if found.misuse is Misuse.WRONG_AXIS:
        text = f"{given} runs along axis 0, which is the batch, and {loss} takes the classes along axis 1"
        return wrong_input, source.where, Reason(text, f"pass `dim=1` to {given}")
    if found.misuse is Misuse.BROADCAST:
        predicted, wanted, result = map(list, found.figures)
        text = f"{loss} broadcasts a prediction of shape {predicted} and a target of shape {wanted} to {result}"
        return (
            "the loss compares every prediction with every target",
            op.where,
            Reason(text, "give both the same shape, with `squeeze` or `unsqueeze`"),
        )
    if found.misuse is Misuse.OUT_OF_REACH:
        share, low, high, lowest, highest = found.figures
        reach = f"between {figure(low)} and {figure(high)}" if math.isfinite(high) else f"above {figure(low)}"
        fact = f"{loss} takes targets {reach}" if source is op else f"{given} keeps the prediction {reach}"
        text = (
            f"{fact}, and {share:.0%} of the targets lie outside: they range from {figure(lowest)} to {figure(highest)}"
        )
        advice = "scale the targets into that range" + ("" if source is op else f", or remove {given}")
        return "the targets are out of the model's reach", source.where, Reason(text, advice)
    text = f"at {loss}, the gradient pushes the prediction away from its target, and no term pulls it closer"
    advice = "negate the loss, or subtract a score from 1; if you mean to maximise it, accept this"
    return "the loss has the wrong sign", op.where, Reason(text, advice)
