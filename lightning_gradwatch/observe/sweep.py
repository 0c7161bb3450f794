"""Looks for changes of structure and writes to idle parameters, from facts that cost no device work."""

from __future__ import annotations

from operator import attrgetter

import numpy as np

from ..compat.tensors import version_of
from ..core.arrays import Ints
from .grad_reader import grad_of
from .param_registry import ParamRegistry

_requires_grad = attrgetter("requires_grad")
_MOST_STATES = 64
"""A GAN toggles between a few patterns of `requires_grad`. A model that never repeats one is not followed for ever."""


class Sweep:
    """Remembers `requires_grad` of all parameters, and the version counters of those that no optimizer holds."""

    def __init__(self, registry: ParamRegistry) -> None:
        self._known: set[int] = set()
        self.retarget(registry)

    def retarget(self, registry: ParamRegistry) -> None:
        params, tensors = registry.params, registry.readable()
        is_parameter = params.exists & ~params.is_buffer
        self._tensors = [tensor for slot in np.flatnonzero(is_parameter) if (tensor := tensors[slot]) is not None]
        loose = is_parameter & params.trainable & ~params.optimized
        self._loose = [tensor for slot in np.flatnonzero(loose) if (tensor := tensors[slot]) is not None]
        idle = (is_parameter & ~params.optimized) | (params.must_not_change & params.is_buffer)
        self._idle_slots = np.array(
            [slot for slot in np.flatnonzero(idle) if (t := tensors[slot]) is not None and not t.is_inference()],
            np.int64,
        )
        self._idle = [tensors[slot] for slot in self._idle_slots]
        self.has_idle = bool(self._idle)
        self._flags = self._read_flags()
        self._versions = list(map(version_of, self._idle))
        self._known.add(hash(tuple(self._flags)))

    def flags_changed(self) -> tuple[bool, bool]:
        """Whether `requires_grad` changed or an unoptimized parameter got a gradient, and whether that state is new."""
        flags = self._read_flags()
        if flags == self._flags:
            return False, False
        self._flags, key = flags, hash(tuple(flags))
        new = key not in self._known and len(self._known) < _MOST_STATES
        if new:
            self._known.add(key)
        return True, new

    def written(self) -> Ints | None:
        versions = list(map(version_of, self._idle))
        if versions == self._versions:
            return None
        slots: Ints = self._idle_slots[np.array(versions) != self._versions]
        self._versions = versions
        return slots

    def _read_flags(self) -> list[object]:
        return [*map(_requires_grad, self._tensors), *map(type, map(grad_of, self._loose))]
