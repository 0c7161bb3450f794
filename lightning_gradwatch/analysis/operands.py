"""Says which operand of an operation was at fault, and what it held."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from ..naming import format_number
from ..record.suspicion import Cause
from ..record.trace import OUTSIDE, PARAMETER, Op, Trace
from .nonfinite import Origin, Stage
from .operations import Kind, factors_of, is_elementwise, is_kind, is_loss, label_of
from .paths import Change, source_of_large_value

_OVERFLOWS = 1e4
"""Values above this overflow float16, and a few products later float32."""
_NO_MASK_HELPS = "masking the result afterwards does not protect the gradient"


class Reason(NamedTuple):
    """The text of a cause, and its remedy."""

    text: str
    help: str


def with_reason(cause: Cause, reason: Reason | None) -> Cause:
    """The cause with what lies behind it, whose remedy is then the one to give."""
    return replace(cause, behind=reason.text, help=reason.help) if reason else cause


def span(op: Op) -> str:
    """Put a range into words, such as "only 0" or "values from -3 to 2"."""
    low, high = format_number(op.value_range.low), format_number(op.value_range.high)
    if low != high:
        return f"values from {low} to {high}"
    return low if op.numel == 1 else f"only {low}"


def of_zero_factor(op: str, factor: Op | None, names: Sequence[str]) -> Reason:
    later = "a schedule that raises it later resolves this"
    if factor is None:
        return Reason(f"{op} has a factor of 0, which multiplies the gradient by zero", f"give it a weight; {later}")
    if factor.name == PARAMETER:
        name = names[factor.slot]
        return Reason(f"{op} multiplies by {name}, which is all zero and is not trained", f"initialise {name}")
    if factor.name == OUTSIDE or not factor.where.location:
        if factor.numel == 1:
            return Reason(f"{op} has a factor that is 0", f"give it a weight; {later}")
        return Reason(f"an input of {op} is all zero", "check where that data is loaded or made")
    text = f"an input of {op} is all zero, as {label_of(factor)} gives nothing else ({factor.where.location.short})"
    return Reason(text, f"check that line; {later}")


def explain_small_gradient(trace: Trace, change: Change, names: Sequence[str]) -> Reason:
    """Explain an operation that shrinks a gradient by orders of magnitude."""
    op, label = change.op, label_of(change.op)
    inputs = [source for index in op.inputs if (source := trace.ops[index]).floating and source.value_range.known]
    calls = f" over {change.calls} calls" if change.calls > 1 else ""
    shrinks = f"{label} multiplies the gradient by about 1e{change.orders:.0f}{calls}"
    if change.calls > 1 and change.steepest > change.orders / 2:  # no one call stands out
        if is_elementwise(trace, op):
            return Reason(shrinks, f"replace {label} by an activation with a slope near 1, or add skip connections")
        return Reason(shrinks, "initialise these layers to keep the scale of their input, or add skip connections")
    if is_kind(op.name, Kind.RECURRENT):
        advice = "read the state at the last real token and not after the padding, or shorten the sequences"
        return Reason(f"{shrinks} on its way back through the time steps", advice)
    if inputs and (is_elementwise(trace, op) or is_kind(op.name, Kind.SOFTMAX)):
        return Reason(
            f"{shrinks}, as it is nearly flat at its input: {span(inputs[0])}", f"bring the input of {label} near 0"
        )
    if is_kind(op.name, Kind.DIVISION) and (divisor := _divisor(op, inputs)) is not None:
        return Reason(f"{shrinks}: the divisor is {format_number(max(map(abs, divisor)))}", "divide by less")
    if is_kind(op.name, Kind.MULTIPLICATION) and len(op.inputs) == 1 and op.numbers:
        return Reason(f"{shrinks}: the factor is {format_number(op.numbers[0])}", "raise that factor")
    factors = [trace.ops[index] for index in factors_of(trace.ops, op) if trace.ops[index].floating]
    smallest = min(factors, key=lambda source: source.value_range.magnitude or math.inf, default=None)
    if change.product and smallest and smallest.value_range.magnitude < 10 ** (change.steepest / 2):
        what, size = names[smallest.slot] if smallest.name == PARAMETER else "", smallest.value_range.magnitude
        text = f"{shrinks}: {what or 'the factor'} is {'' if smallest.numel == 1 else 'at most '}{format_number(size)}"
        return Reason(text, f"start {what} from larger values" if what else "scale that input up")
    return Reason(shrinks, f"look at the scale of what goes into {label}")


def explain_large_gradient(trace: Trace, change: Change) -> tuple[Op, Reason | None]:
    """Find the operation to blame for a gradient that grows by orders of magnitude, and the reason."""
    op, from_data = source_of_large_value(trace, change.op)
    label, inputs = label_of(op), [source for index in op.inputs if (source := trace.ops[index]).floating]
    if from_data:
        largest = max(source.value_range.magnitude for source in inputs or [op])
        return op, Reason(
            f"the data that goes into {label} is as large as {format_number(largest)}", "scale or clip that data"
        )
    if op is not change.op:
        text = (
            f"{label} makes values as large as {format_number(op.value_range.magnitude)}, which multiply the gradient"
        )
    elif is_loss(op):
        return op, None
    else:
        calls = f" over {change.calls} calls" if change.calls > 1 else ""
        text = f"{label} multiplies the gradient by about 1e{change.orders:.0f}{calls}"
    if is_kind(op.name, Kind.DIVISION | Kind.INVERSE) and (divisor := _divisor(op, inputs)):
        smallest = (
            "comes near 0"
            if divisor[0] < 0 < divisor[1]
            else f"is {format_number(min(divisor, key=abs))} at its smallest"
        )
        return op, Reason(
            f"{text}: the divisor {smallest}", "keep the divisor away from 0, with `clamp` or a larger epsilon"
        )
    if is_kind(op.name, Kind.MULTIPLICATION) and len(op.inputs) == 1 and op.numbers:
        return op, Reason(f"{text}: the factor is {format_number(op.numbers[0])}", "lower that factor")
    if is_kind(op.name, Kind.NORMALISATION):
        return op, Reason(
            f"{text}: it divides by a spread that is nearly 0",
            f"raise the `eps` of {label}, or the spread of its input",
        )
    if not inputs:
        return op, Reason(text, "bound its result")
    source = max(inputs, key=lambda source: source.value_range.magnitude)
    advice = "scale that input down" if is_kind(op.name, Kind.PRODUCT) else f"bound the input of {label}"
    return op, Reason(f"{text}: it got {span(source)}", advice)


def of_nonfinite(trace: Trace, origin: Origin, names: Sequence[str]) -> Reason | None:
    """What an operation was given when it made a NaN or Inf, if that explains it."""
    op, label = origin.op, label_of(origin.op)
    inputs = [source for index in op.inputs if (source := trace.ops[index]).floating or is_kind(op.name, Kind.DIVISION)]
    for source in inputs:
        if source.name == PARAMETER and not source.value_range.finite:
            return Reason(
                f"{names[source.slot]} is not finite", f"check how {names[source.slot]} is initialised or loaded"
            )
        if source.numel == 0:
            return Reason("its input is empty", "skip the term when nothing is selected")
    if not inputs or not inputs[0].value_range.known:
        return None
    first, low = inputs[0], inputs[0].value_range.low
    if is_kind(op.name, Kind.DIVISION | Kind.INVERSE) and (divisor := _divisor(op, inputs)) is not None:
        advice = f"keep the divisor away from 0, with `clamp` or an epsilon; {_NO_MASK_HELPS}"
        if divisor[0] <= 0 <= divisor[1]:
            return Reason("the divisor is 0" + ("" if divisor[0] == divisor[1] else " in places"), advice)
        if min(map(abs, divisor)) < 1 / _OVERFLOWS:
            return Reason(f"the divisor is as small as {format_number(min(divisor, key=abs))}", advice)
    if is_kind(op.name, Kind.EXPONENTIAL):
        advice = f"bound the input of {label}, or stay in log space, as `logsumexp` and `softplus` do"
        return Reason(f"{label} got {format_number(first.value_range.high)}", advice)
    if is_kind(op.name, Kind.LOGARITHM | Kind.ROOT | Kind.POWER) and low <= 0 and not is_overflow(trace, origin):
        return Reason(
            f"{label} got {format_number(low)}", f"keep its input above 0, with `clamp` or an epsilon; {_NO_MASK_HELPS}"
        )
    if is_kind(op.name, Kind.ARC):
        return Reason(
            f"{label} got {format_number(max(low, first.value_range.high, key=abs))}",
            "clamp its input to just inside -1 and 1",
        )
    if is_kind(op.name, Kind.LENGTH) and op.value_range.low == 0:
        text = "its input is all zero" if first.value_range.zero else "its result is 0 in places, where it has no slope"
        return Reason(text, "take the root of the sum of squares plus an epsilon")
    if is_kind(op.name, Kind.LENGTH) and first.numel == op.numel:
        return Reason("it runs over a single value", "skip it for a single value, or pass `correction=0`")
    if is_kind(op.name, Kind.SPECTRAL) and origin.stage is Stage.BACKWARD:
        return Reason(
            "it divides by the gaps between the eigenvalues, and two are equal",
            "leave such matrices out, or add a little noise to their diagonal",
        )
    if is_kind(op.name, Kind.SOFTMAX) and low == -math.inf:
        return Reason(
            "a whole row of its input is -inf", "leave one entry of each row unmasked, or mask with a finite value"
        )
    if infinite := next((source for source in inputs if not source.value_range.finite), None):
        return Reason(f"an input holds {span(infinite)}", "use a large finite value in place of the infinity")
    if is_overflow(trace, origin):
        largest = max(source.value_range.magnitude for source in inputs)
        return Reason(
            f"it got values as large as {format_number(largest)}", "scale them down, or compute this in a wider dtype"
        )
    return Reason(
        f"it got {span(first)}", f"keep the inputs at which it is undefined away from {label}; {_NO_MASK_HELPS}"
    )


def is_overflow(trace: Trace, origin: Origin) -> bool:
    """Whether the operation's inputs were finite, and merely too large."""
    sizes = [trace.ops[index].value_range.magnitude for index in origin.op.inputs]
    large = any(_OVERFLOWS < size < math.inf for size in sizes)
    return large or is_kind(origin.op.name, Kind.EXPONENTIAL)


def _divisor(op: Op, inputs: list[Op]) -> tuple[float, float] | None:
    """Return the lowest and the highest value of the divisor."""
    if len(inputs) == 1 and op.numbers and not is_kind(op.name, Kind.INVERSE):
        return op.numbers[0], op.numbers[0]
    if not inputs:
        return None
    values = inputs[0 if is_kind(op.name, Kind.INVERSE) else -1].value_range
    return (values.low, values.high) if values.known else None
