"""Looks for changes of structure and writes to idle parameters, from facts that cost no device work."""

from __future__ import annotations

from operator import attrgetter
from typing import Any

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
        # It keeps slots and no tensors, which would stay alive after their module was deleted.
        tensors: list[Any] = registry.tensors
        self._tensor_in = tensors.__getitem__
        params = registry.params
        readable = np.array([tensor is not None for tensor in registry.readable()], bool)
        is_parameter = readable & ~params.is_buffer
        self._parameters = np.flatnonzero(is_parameter).tolist()
        self._loose = np.flatnonzero(is_parameter & params.trainable & ~params.optimized).tolist()
        idle = (is_parameter & ~params.optimized) | (readable & params.must_not_change & params.is_buffer)
        self._idle = [slot for slot in np.flatnonzero(idle).tolist() if not self._tensor_in(slot).is_inference()]
        self.has_idle = bool(self._idle)
        self._flags = self._read_flags()
        self._versions = self._read_versions()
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
        versions = self._read_versions()
        if versions == self._versions:
            return None
        slots: Ints = np.array(self._idle)[np.array(versions) != self._versions]
        self._versions = versions
        return slots

    def _read_flags(self) -> list[object]:
        loose_grads = map(grad_of, map(self._tensor_in, self._loose))
        return [*map(_requires_grad, map(self._tensor_in, self._parameters)), *map(type, loose_grads)]

    def _read_versions(self) -> list[int]:
        return list(map(version_of, map(self._tensor_in, self._idle)))
