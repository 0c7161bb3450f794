"""Recognises patterns that look like faults and are not: cancelled biases, target networks and EMA copies."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Sequence

import numpy as np

from ..naming import owner
from ..record.arrays import Floats, Mask
from ..record.params import Params
from ..record.stats import is_tiny, reference_level, rms
from ..record.step import Fingerprints, StepRecord
from ..record.trace import Node, Pass, Trace
from .operations import Kind, is_kind

_CANCELLED = 1e-3
"""A bias gets the sum of the gradients at its layer's output. Below this share of them, they have cancelled."""
_MAX_VIEWS = 4
_MIRRORED_SHARE = 0.9
"""This share of the elements must match.

A copy may have a small head; a network that shares a few layers is no copy.
"""
_KEEPS_VALUES = Kind.REARRANGEMENT | Kind.SLICE | Kind.KEEPS_TERMS | Kind.SHAPED_LIKE_SECOND


def is_cancelled_bias(trace: Trace, backward: Pass, slot: int, gradient_rms: float) -> bool:
    """Whether a vector is only ever added to a result, and a gradient reaches that sum but adds up to nothing."""
    leaf = backward.nodes[backward.leaves[slot]]
    reads = trace.reads.get(slot, [])
    if not reads or sum(size > 1 for size in trace.ops[reads[0]].shape) > 1:
        return False
    arriving = _arriving(trace, backward, leaf, set(reads), _MAX_VIEWS)
    # What the paths of several calls add up to is known only from the gradient itself.
    received = leaf.senders[0][1].magnitude if len(leaf.senders) == 1 else gradient_rms
    return arriving is not None and received < _CANCELLED * arriving


def _arriving(trace: Trace, backward: Pass, node: Node, bias: set[int], views: int) -> float | None:
    """The largest gradient at the sums that the bias goes into, or None if it goes into anything else."""
    largest = 0.0
    for index, _ in node.senders:
        sender = backward.nodes[index]
        if (op := trace.op_of(sender)) is None or not op.inputs:
            return None
        while len(sender.senders) == 1 and backward.nodes[sender.senders[0][0]].op == sender.op:
            sender = backward.nodes[sender.senders[0][0]]  # one call may make several nodes
        found: float | None = None
        if len(op.inputs) >= 3 and op.inputs[-1] in bias and is_kind(op.name, Kind.LAYER | Kind.NORMALISATION):
            found = sender.got.magnitude
        elif is_kind(op.name, Kind.ADDITION):
            learned = any(trace.ops[other].requires_grad for other in op.inputs if other not in bias)
            found = sender.got.magnitude if learned else None
        elif views and is_kind(op.name, _KEEPS_VALUES):
            found = _arriving(trace, backward, sender, {sender.op}, views - 1)
        if found is None:
            return None
        largest = max(largest, found)
    return largest


_CLOSE = 0.3
"""A copy that lags behind stays within this relative distance. Two initialisations are about 1.4 apart."""
_ALIGNED = 0.8
"""The cosine between a write and the way to the original, above which it is a step towards it."""
_MAX_ALIKE, _MAX_CANDIDATES = 8, 16
"""Bound the search for the original of a parameter, which would be quadratic in a model of many like layers."""


def followers(params: Params, written: Mask, before: Fingerprints, now: Fingerprints) -> Mask:
    """The written parameters that are now at, or on their way to, the value of one that is being trained."""
    old, new = before.by_tensor(before.values), now.by_tensor(now.values)
    follows = params.nothing()
    for slot, others in _counterparts(params, np.flatnonzero(written).tolist(), params.learning & params.had_nonzero):
        change = new[slot] - old[slot]
        for original in (new[other] for other in others if new[other].shape == change.shape):
            way = original - old[slot]
            approaches = change @ way > _ALIGNED * np.linalg.norm(change) * np.linalg.norm(way)
            follows[slot] |= approaches or _is_close(new[slot], original)
    return follows


def _is_close(values: Floats, original: Floats) -> bool:
    limit = _CLOSE * np.linalg.norm(original)
    return values.shape == original.shape and bool(np.linalg.norm(values - original) <= limit)


def _counterparts(params: Params, slots: Sequence[int], originals: Mask) -> Iterator[tuple[int, list[int]]]:
    """The trained parameters that could be the original of each: same size, and the most alike in name."""
    by_ending: defaultdict[tuple[int, str], list[int]] = defaultdict(list)
    for slot in np.flatnonzero(originals).tolist():
        for key in _sized_endings(params, slot):
            by_ending[key].append(slot)
    for slot in slots:
        alike = [other for key in _sized_endings(params, slot) for other in by_ending[key][:_MAX_ALIKE]]
        yield slot, [other for other in dict.fromkeys(alike) if other != slot][:_MAX_CANDIDATES]


def _sized_endings(params: Params, slot: int) -> list[tuple[int, str]]:
    parts = params.names[slot].split(".")
    # The last suffix is empty, so that any tensor of the same size can match if no name does.
    return [(int(params.size[slot]), ".".join(parts[start:])) for start in range(1, len(parts) + 1)]


def too_small(params: Params, *, at_best: bool = False) -> Mask:
    """Find the gradients that are too small to be of use now, or with `at_best`, even at their largest so far."""
    levels = params.best if at_best else params.log10_rms
    return params.learning & is_tiny(levels, params.size, reference_level(levels[params.learning]))


def biases_of(params: Params, chosen: Mask, healthy: Mask) -> Mask:
    """The biases among `chosen` whose own layer has a healthy weight. It stands in where there is no trace.

    A softmax, a normalisation or a difference after a layer cancels its bias and nothing else.
    """
    found = params.nothing()
    biases = [slot for slot in np.flatnonzero(chosen & (params.ndim <= 1)) if _is_bias(params.names[slot])]
    if biases:
        fine = {owner(params.names[slot]) for slot in np.flatnonzero(healthy) if not _is_bias(params.names[slot])}
        found[[slot for slot in biases if owner(params.names[slot]) in fine]] = True
    return found


def is_harmless_bias(record: StepRecord, trace: Trace, slot: int) -> bool:
    """Whether the trace shows a bias that a later operation cancels."""
    params, backward = record.params, trace.own_pass(slot)
    if backward is None or slot not in backward.leaves or not (params.ndim[slot] <= 1 or _is_bias(params.names[slot])):
        return False
    return is_cancelled_bias(trace, backward, slot, float(rms(params.norm[slot], params.size[slot])))


def are_copies(record: StepRecord, slots: Sequence[int], originals: Mask) -> bool:
    """Whether these parameters together mirror some of `originals`, as a target network does."""
    if not record.weights:
        return False
    params, values = record.params, record.weights.by_tensor(record.weights.values)
    found = _counterparts(params, slots, originals)
    mirrored = [slot for slot, others in found if any(_is_close(values[slot], values[other]) for other in others)]
    matrices = any(params.ndim[slot] > 1 for slot in mirrored)  # all norm layers start alike
    return matrices and bool(params.size[mirrored].sum() >= _MIRRORED_SHARE * params.size[list(slots)].sum())


def _is_bias(name: str) -> bool:
    return "bias" in name.rpartition(".")[2]
