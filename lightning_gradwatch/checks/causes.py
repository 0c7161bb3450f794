"""Puts into words the ways in which a trace shows a gradient to end."""

from __future__ import annotations

from ..analysis.cuts import Gap, Missing, blame, by_grad_mode
from ..analysis.operations import Kind, is_kind, label_of, plain_name
from ..analysis.zeros import Block, Stop
from ..core.suspicion import Cause
from ..core.trace import Op

OR_FREEZE = "or freeze {subject} with `requires_grad_(False)` if {it|they} should not learn"


def cut(op: Op) -> tuple[str, str]:
    """How an operation cuts the graph, and what to do about it."""
    if is_kind((op.in_custom_function or op.where).via, Kind.CHECKPOINT):
        return "reentrant checkpointing builds no graph when no input requires a gradient", "pass `use_reentrant=False`"
    if op.in_custom_function or op.name == "custom Function":
        return "a custom autograd Function hides it from the graph", "pass it to `apply` and return a gradient for it"
    if by_grad_mode(op):
        return "gradients are switched off while it is computed", "move the computation out of `torch.no_grad()`"
    if plain_name(op.name) == "detach":
        return "`detach` cuts the result from the graph", "remove `.detach()`"
    if op.name in ("data", "data="):
        return "`.data` bypasses the graph", "use the tensor itself in place of `.data`"
    if op.exported:
        return (
            f"{label_of(op)} turns the result into a plain value, which has no graph",
            "compute with tensors throughout",
        )
    if is_kind(op.name, Kind.NEW_TENSOR):
        return "a new tensor copies the values and leaves the graph behind", "use the result as it is, or `torch.stack`"
    return (
        f"{label_of(op)} has no derivative",
        f"replace {label_of(op)} by a smooth function or a straight-through estimator",
    )


def of_missing(missing: Missing) -> Cause:
    kind, op = missing.gap.value, missing.op
    if missing.gap is Gap.CUT and op:
        how, remedy = cut(op)
        return Cause(kind, f"{{subject}} {{is|are}} used, but {how}", f"{remedy}, {OR_FREEZE}", blame(op))
    text, remedy = {
        Gap.WITHHELD: (
            f"the backward pass of {label_of(op) if op else 'an operation'} returns no gradient for {{subject}}",
            "return a gradient for that input, and check any `inputs=` given to `backward`",
        ),
        Gap.DEAD_END: (
            "{subject} {is|are} used, but the result never reaches the loss",
            "pass the result of this line on to the loss",
        ),
        Gap.NOT_USED: ("the module runs, but never uses {subject}", "use {it|them} in `forward`, remove {it|them}"),
        Gap.NOT_CALLED: ("{subject} {is|are} never called in the training step", "call {it|them}, remove {it|them}"),
        Gap.NO_BACKWARD: ("the optimizer steps with no backward pass before it", "return the loss or call `backward`"),
    }[missing.gap]
    return Cause(kind, text, f"{remedy}, {OR_FREEZE}", missing.where)


def of_stop(stop: Stop) -> Cause:
    op = label_of(stop.op) if stop.op else "an operation"
    text, remedy = {
        Block.ALWAYS_FLAT: (
            f"{op} passes back zeros whatever its input",
            f"replace {op} by something with a slope, or go round it with `x + (f(x) - x).detach()`",
        ),
        Block.DEADLOCK: (
            f"two factors of {op} are both zero, so each blocks the gradient of the other",
            "initialise at most one of the factors to zero",
        ),
        Block.STUCK: (
            f"{op} is flat at the parameter's present value, which therefore cannot change",
            f"start the parameter where {op} has a slope",
        ),
        Block.CANCELS: (
            "gradients arrive along several paths and cancel exactly",
            "look for a value that is subtracted from or divided by itself",
        ),
        Block.FLAT_HERE: (
            f"{op} passes back only zeros, because its inputs are masked, clamped or saturated",
            f"check the mask, or the range of the values that reach {op}",
        ),
        Block.ZERO_FACTOR: (
            f"{op} multiplies the gradient by zero",
            "check the weight, mask or input that is zero here; a schedule that raises it later resolves this",
        ),
        Block.GATE: (
            f"the other factor of {op} starts at zero and is learning",
            "nothing to do: the gradient arrives once that factor has moved",
        ),
    }[stop.block]
    if stop.op and stop.op.name == "grad" and stop.block is not Block.GATE:
        text = f"the derivative that {op} returns is piecewise constant, as that of a ReLU network is"
        remedy = "use a smooth activation, such as tanh or SiLU"
    # Checkpoints store the kind, so the members of `Block` must keep their names.
    return Cause(stop.block.name.lower(), text, remedy, stop.where)
