"""Finds gradients that would be exactly zero but for rounding, as behind a normalisation of one value."""

from __future__ import annotations

from ..core.trace import PARAMETER, Op, Pass, Trace
from ..trace.probe import always_flat

_SHRINKS = 1e-2
_FLAT = 1e-6
_MOST_PROBES, _LARGEST_PROBE = 8, 1 << 18


def rounding_noise(trace: Trace, backward: Pass) -> dict[int, Op]:
    """The parameters that get nothing but the rounding errors of an operation whose derivative is zero."""
    ops, nodes = trace.ops, backward.nodes
    probed: dict[object, bool] = {}

    def is_flat(op: Op) -> bool:
        key = op.name, op.where, op.shape
        inputs = [index for index in op.inputs if ops[index].requires_grad and ops[index].name != PARAMETER]
        small = all(ops[index].numel <= _LARGEST_PROBE for index in op.inputs)
        if key not in probed and len(probed) < _MOST_PROBES and small and not op.is_loss:
            probed[key] = always_flat(op, inputs, tolerance=_FLAT)
        return probed.get(key, False)

    blamed: dict[int, Op] = {}
    for index, node in enumerate(nodes):
        sources = []
        for sender, sent in node.senders:
            op = trace.op_of(nodes[sender])
            if sent.size:
                scales = nodes[sender].name.startswith(("Mul", "Div"))  # a small factor is no error of rounding
                dies = not scales and node.slot < 0 and sent.size < _SHRINKS * nodes[sender].got.size
                sources.append(blamed.get(sender) or (op if op and dies and is_flat(op) else None))
        if sources and sources[0] and all(sources):
            blamed[index] = sources[0]
    return {slot: blamed[index] for slot, index in backward.leaves.items() if index in blamed}
