"""Finds parameters that mirror others, as an EMA teacher or a target network does."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Sequence

import numpy as np

from ..core.arrays import Floats, Mask
from ..core.fingerprints import Fingerprints
from ..core.params import Params

_CLOSE = 0.3
"""A copy that lags behind stays within this relative distance. Two initialisations are about 1.4 apart."""
_ALIGNED = 0.8
"""The cosine between a write and the way to the original, above which it is a step towards it."""
_MOST_ALIKE, _MOST_CANDIDATES = 8, 16
"""Bound the search for the original of a parameter, which would be quadratic in a model of many like layers."""


def twins(params: Params, weights: Fingerprints, slots: Sequence[int]) -> list[int]:
    """Those of these parameters for which another has a gradient and nearly the same values."""
    values = weights.by_tensor(weights.values)
    found = _counterparts(params, slots)
    return [slot for slot, others in found if any(_is_close(values[slot], values[other]) for other in others)]


def followers(params: Params, written: Mask, before: Fingerprints, now: Fingerprints) -> Mask:
    """The written parameters that are now at, or on their way to, the value of one that is being trained."""
    old, new = before.by_tensor(before.values), now.by_tensor(now.values)
    follows = params.nothing()
    for slot, others in _counterparts(params, np.flatnonzero(written).tolist()):
        change = new[slot] - old[slot]
        for original in (new[other] for other in others if new[other].shape == change.shape):
            way = original - old[slot]
            approaches = change @ way > _ALIGNED * np.linalg.norm(change) * np.linalg.norm(way)
            follows[slot] |= approaches or _is_close(new[slot], original)
    return follows


def _is_close(values: Floats, original: Floats) -> bool:
    return values.shape == original.shape and bool(
        np.linalg.norm(values - original) <= _CLOSE * np.linalg.norm(original)
    )


def _counterparts(params: Params, slots: Sequence[int]) -> Iterator[tuple[int, list[int]]]:
    """The trained parameters that could be the original of each: same size, and the most alike in name."""
    by_ending: defaultdict[tuple[int, str], list[int]] = defaultdict(list)
    for slot in np.flatnonzero(params.learning & params.had_nonzero).tolist():
        for key in _sized_endings(params, slot):
            by_ending[key].append(slot)
    for slot in slots:
        alike = [other for key in _sized_endings(params, slot) for other in by_ending[key][:_MOST_ALIKE]]
        yield slot, [other for other in dict.fromkeys(alike) if other != slot][:_MOST_CANDIDATES]


def _sized_endings(params: Params, slot: int) -> list[tuple[int, str]]:
    parts = params.names[slot].split(".")
    return [(int(params.size[slot]), ".".join(parts[start:])) for start in range(1, len(parts) + 1)]
