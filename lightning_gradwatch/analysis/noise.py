"""Finds gradients that would be exactly zero but for rounding, as behind a normalisation of one value."""

from __future__ import annotations

from ..core.trace import PARAMETER, Node, Op, Pass, Trace, ValueRange
from .operations import Kind, is_kind, is_loss

NEARLY_FLAT = 1e-6
"""A slope in float64 below this leaves only rounding noise in float32."""
_SHRINKS = 1e-2
"""An operation that passes on more of its gradient than this is not flat."""


def rounding_noise(trace: Trace, backward: Pass) -> dict[int, Op]:
    """The parameters that get nothing but the rounding errors of an operation whose derivative is zero."""
    blamed: dict[int, Op] = {}
    for index, node in enumerate(backward.nodes):
        sources = []
        for sender, sent in node.senders:
            if sent.magnitude:
                op = shrinking_op(trace, backward.nodes[sender], sent, node)
                flat = op is not None and (computed_inputs(trace, op), NEARLY_FLAT) in op.flat_for
                sources.append(blamed.get(sender) or (op if flat else None))
        if sources and sources[0] and all(sources):
            blamed[index] = sources[0]
    return {slot: blamed[index] for slot, index in backward.leaves.items() if index in blamed}


def shrinking_op(trace: Trace, sender: Node, sent: ValueRange, target: Node) -> Op | None:
    """The operation of a node that passes on very little, unless a small factor or a small loss explains that."""
    if target.slot >= 0 or not 0 < sent.magnitude < _SHRINKS * sender.got.magnitude:
        return None
    op = trace.op_of(sender)
    return None if op is None or is_loss(op) or is_kind(sender.name, Kind.MULTIPLICATION | Kind.DIVISION) else op


def computed_inputs(trace: Trace, op: Op) -> frozenset[int]:
    return frozenset(at for at in op.inputs if trace.ops[at].requires_grad and trace.ops[at].name != PARAMETER)
