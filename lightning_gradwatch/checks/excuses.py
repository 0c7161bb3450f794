"""Evidence of correct practice that several checks share."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from ..core.arrays import Mask
from ..core.naming import owner
from ..core.params import ParamTable
from ..core.record import StepRecord
from ..core.statistics import is_minute, reference_level


def too_small(table: ParamTable, *, at_best: bool = False) -> Mask:
    levels = table.best if at_best else table.log10_rms
    return table.learning & is_minute(levels, table.size, reference_level(levels[table.learning]))


def biases_of(table: ParamTable, chosen: Mask, healthy: Mask) -> Mask:
    """The biases among `chosen` whose own layer has a healthy weight.

    A softmax, a normalisation or a difference after a layer cancels its bias and nothing else.
    """
    found = table.nothing()
    biases = [slot for slot in np.flatnonzero(chosen & (table.ndim <= 1)) if _is_bias(table.names[slot])]
    if biases:
        fine = {owner(table.names[slot]) for slot in np.flatnonzero(healthy) if not _is_bias(table.names[slot])}
        found[[slot for slot in biases if owner(table.names[slot]) in fine]] = True
    return found


def are_copies(record: StepRecord, slots: Sequence[int]) -> bool:
    """Whether these parameters together mirror others that are being trained, as a target network does."""
    sizes, twins = record.params.size, record.twins(slots)
    matrices = any(record.params.ndim[slot] > 1 for slot in twins)  # all norm layers start alike
    return matrices and bool(sizes[list(twins)].sum() >= 0.9 * sizes[list(slots)].sum())


def _is_bias(name: str) -> bool:
    return "bias" in name.rpartition(".")[2]
