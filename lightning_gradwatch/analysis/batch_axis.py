"""Follows the axis that counts the samples from the batch through the operations of a trace."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any, NamedTuple

from ..record.trace import Op, Operand, Trace
from .operations import Kind, is_kind, plain_name
from .predictions import comparisons, has_weights


class Samples(NamedTuple):
    """Where the samples lie in a tensor. There are `size` of them, and along `axis` each takes `step` entries."""

    axis: int
    size: int
    step: int = 1

    def fills_axis_of(self, shape: tuple[int, ...]) -> bool:
        return self.step == 1 and shape[self.axis] == self.size


def samples_in_the_data(trace: Trace) -> dict[int, Samples]:
    """Where the loader does not say, a target with one row for each sample does, if all the inputs agree with it."""
    ops = trace.ops
    if trace.batch and all(trace.batch.values()):
        return {index: Samples(0, ops[index].shape[0]) for index in trace.batch if ops[index].shape}
    found = (comparison for backward in trace.passes for comparison in comparisons(trace, backward))
    targets = {c.target.shape for c in found if c.target_is_data and not c.is_product}
    layers = (op for op in ops if op.requires_grad and (has_weights(trace, op) or op.name == "embedding"))
    inputs = trace.batch or [op.inputs[0] for op in layers if not ops[op.inputs[0]].requires_grad]
    shapes = {index: ops[index].shape for index in inputs if ops[index].shape}
    if len({shape[0] for shape in targets}) != 1:
        return {}
    target = max(targets, key=len)
    # A target with an entry for each position does not tell time from batch.
    like_the_target = sum(shape[:2] == target for shape in shapes.values())
    if len(target) > 2 or (len(target) == 2 and like_the_target > bool(trace.batch)):
        return {}
    axes = {at: [axis for axis, size in enumerate(shape[:2]) if size == target[0]] for at, shape in shapes.items()}
    agree = all(len(found) == 1 for found in axes.values())
    return {index: Samples(axis, target[0]) for index, (axis,) in axes.items()} if agree else {}


def follow_samples(trace: Trace) -> Callable[[Operand], Samples | None]:
    """Returns a function that says where the samples lie in an operand, or None if that is not known."""
    known: dict[int, Samples] = samples_in_the_data(trace)

    def of(operand: Operand) -> Samples | None:
        samples, op = known.get(operand.op), trace.ops[operand.op]
        if samples is None or operand.shape == op.shape:
            return samples
        # One of several results: the last states of a recurrent layer, or another part of a split.
        if is_kind(op.name, Kind.RECURRENT):
            return Samples(1, samples.size) if operand.shape[1:2] == (samples.size,) else None
        same = len(operand.shape) == len(op.shape) and operand.shape[samples.axis] == op.shape[samples.axis]
        return samples if same and is_kind(op.name, Kind.SLICE) else None

    for index, op in enumerate(trace.ops if known else ()):
        if index in known or not any(source in known for source in op.inputs):
            continue
        operands = op.operands or [Operand(source, trace.ops[source].shape, None) for source in op.inputs[:1]]
        carried = {_through(op, operand, found, operands) for operand in operands if (found := of(operand))}
        if len(carried) == 1 and (samples := carried.pop()) and _fits(samples, op.shape):
            known[index] = samples
    return of


def after_reshape(samples: Samples, before: tuple[int, ...], after: tuple[int, ...]) -> Samples | None:
    """Return where the samples lie after a reshape, or None if they no longer lie within one axis."""
    stride = samples.step * math.prod(before[samples.axis + 1 :])
    for axis in range(len(after)):
        inner = math.prod(after[axis + 1 :])
        if inner and stride % inner == 0 and (after[axis] * inner) % (stride * samples.size) == 0:
            return Samples(axis, samples.size, stride // inner)
    return None


def _fits(samples: Samples, shape: tuple[int, ...]) -> bool:
    return 0 <= samples.axis < len(shape) and shape[samples.axis] % (samples.size * samples.step) == 0


def _through(op: Op, operand: Operand, samples: Samples, operands: list[Operand]) -> Samples | None:
    before, after, axis = operand.shape, op.shape, samples.axis
    if is_kind(op.name, Kind.RESHAPE):
        return after_reshape(samples, before, after) if math.prod(before) == math.prod(after) > 0 else None
    if is_kind(op.name, Kind.PERMUTATION):
        moved = _order(op, len(before))
        return samples._replace(axis=moved.index(axis)) if moved else None
    if op.name == "__getitem__" and operand is not operands[0]:  # a table is looked up
        return samples if len(operands) == 2 and op.args[1] is operand else None
    if op.name == "__getitem__":
        found = _after_indexing(op.args[1], axis, len(before))
    elif op.name == "einsum":
        found = _after_einsum(op, operands.index(operand), axis)
    elif op.name in ("embedding", "one_hot"):
        found = axis
    elif op.name == "cat":  # along the batch axis, the same samples come again
        return samples if len({other.shape[axis] for other in operands if len(other.shape) > axis}) == 1 else None
    elif op.name == "stack":
        dim = op.argument(1, "dim", 0)
        found = axis + (dim % len(after) <= axis) if isinstance(dim, int) else None
    elif len(after) < len(before):
        found = _after_reduction(op, axis, len(before))
    elif is_kind(op.name, Kind.LAYER) and axis == len(before) - (2 if _is_right_factor(op, operand, operands) else 1):
        found = None  # it is summed over
    else:  # anything that works along other axes, with broadcasting
        found = axis + len(after) - len(before)
    if found is None or found >= len(after) or after[found] != before[axis]:
        return None
    return samples._replace(axis=found)


def _is_right_factor(op: Op, operand: Operand, operands: list[Operand]) -> bool:
    return plain_name(op.name) in ("matmul", "mm", "bmm") and operand is operands[-1]


def _order(op: Op, ndim: int) -> list[int] | None:
    """Return, for each axis of the result, the axis of the input that it was."""
    given = [*op.args[1:], *(op.kwargs or {}).values()]
    dims = [dim for value in given for dim in (value if isinstance(value, (list, tuple)) else [value])]
    if not ndim or not all(isinstance(dim, int) for dim in dims):
        return None
    dims, order = [dim % ndim for dim in dims], list(range(ndim))
    if op.name == "permute":
        return dims
    if op.name in ("t", "T"):
        return order[::-1]
    first, second = dims if len(dims) == 2 else (ndim - 2, ndim - 1)
    if op.name.startswith("move"):
        order.insert(second, order.pop(first))
        return order if len(dims) == 2 else None
    order[first], order[second] = order[second], order[first]
    return order


def _after_indexing(index: Any, axis: int, ndim: int) -> int | None:
    parts = list(index) if isinstance(index, tuple) else [index]
    if any(part is not None and part is not Ellipsis and not isinstance(part, (int, slice)) for part in parts):
        return None
    if Ellipsis in parts:
        at, used = parts.index(Ellipsis), sum(part is not None for part in parts) - 1
        parts[at : at + 1] = [slice(None)] * (ndim - used)
    source = position = 0
    for part in parts:
        if part is not None and source == axis:
            return position if part == slice(None) else None
        source, position = source + (part is not None), position + (not isinstance(part, int))
    return position + axis - source


def _after_einsum(op: Op, position: int, axis: int) -> int | None:
    equation = op.args[0] if op.args and isinstance(op.args[0], str) else ""
    given, arrow, result = equation.replace(" ", "").partition("->")
    if not arrow or "." in equation:
        return None
    letter = given.split(",")[position][axis]
    return result.index(letter) if letter in result else None


def _after_reduction(op: Op, axis: int, ndim: int) -> int | None:
    if not (is_kind(op.name, Kind.REDUCTION) or op.name in ("select", "unbind")):
        return None
    given = op.argument(1, "dim", op.argument(1, "axis", 0 if op.name == "unbind" else None))
    dims = given if isinstance(given, (list, tuple)) else [given]
    if not all(isinstance(dim, int) for dim in dims) or axis in (dims := [dim % ndim for dim in dims]):
        return None
    return axis - sum(dim < axis for dim in dims)
