"""Knows the optimizers that train the model: those that the loop declares, and those that turn up."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence
from typing import cast

import numpy as np
from torch.optim import Optimizer

from ..core.arrays import Ints
from ..core.param_history import ParamHistory
from ..distributed.sources import GroupsOnly, TensorSource
from .grad_reader import GradReader, Phase
from .param_registry import ParamRegistry

_MOST_UNDECLARED = 16
"""Beyond one for each parameter, as some libraries have. It bounds a loop that builds a new one for every step."""


class OptimizerRegistry:
    """Holds a reader for each optimizer."""

    def __init__(
        self,
        declared: Callable[[], Sequence[Optimizer]],
        registry: ParamRegistry,
        source: TensorSource,
        sizes: ParamHistory,
    ) -> None:
        self.readers: list[GradReader] = []
        self.by_id: dict[int, GradReader] = {}
        self.owner: Ints = np.zeros(0, np.int64)
        """For each parameter, the position of its optimizer's reader."""
        self._declared = declared
        self._known: list[Optimizer] = []
        self._registry, self._source, self._sizes = registry, source, sizes
        self._keys = map(str, itertools.count())
        self.refresh()

    def known(self, optimizer: Optimizer) -> GradReader | None:
        """Wrappers such as Lookahead and SAM share their groups with the optimizer that really steps."""
        if reader := self.readers[0] if self._source.one_optimizer else self.by_id.get(id(optimizer)):
            return reader
        return next((r for r in self.readers if r.optimizer.param_groups is optimizer.param_groups), None)

    def find(self, optimizer: Optimizer) -> GradReader | None:
        """The reader of an optimizer that holds some of the model, made now if it is new."""
        if self.outdated():
            self.refresh()
        if reader := self.known(optimizer):
            return reader
        held = [id(param) for group in optimizer.param_groups for param in group["params"]]
        if not any(key in self._registry.slots for key in held):
            return None
        reader = next(
            (r for r in self.readers if list(map(id, r.held())) == held and r.phase is not Phase.UPDATING), None
        )
        if reader is None or any(reader.optimizer is known for known in self._known):
            reader = self._new_reader(optimizer)
            undeclared = [r for r in self.readers if not any(r.optimizer is known for known in self._known)]
            if len(undeclared) >= _MOST_UNDECLARED + len(self._registry.params):
                self.readers.remove(min(undeclared, key=lambda r: r.history.last_step))
            self.readers.append(reader)
        reader.optimizer = cast(Optimizer, GroupsOnly(optimizer))
        self.refresh()
        return reader

    def any_updating(self) -> bool:
        return any(reader.phase is Phase.UPDATING for reader in self.readers)

    def outdated(self) -> bool:
        return [*self._declared()] != self._known or not all(map(GradReader.holds_the_same, self.readers))

    def refresh(self) -> None:
        declared, params = [*self._declared()], self._registry.params
        for reader in self.readers:
            reader.rebuild()
        kept = [r for r in self.readers if r.optimizer in declared or r.optimizer not in self._known]
        fresh = [optimizer for optimizer in declared if not any(r.optimizer is optimizer for r in kept)]
        self.readers = [*kept, *map(self._new_reader, fresh)]
        self.by_id = {id(reader.optimizer): reader for reader in self.readers}
        self._known = declared
        self.owner = np.full(len(params), -1)
        for position, reader in enumerate(self.readers):
            self.owner[reader.history.slots] = position
        params.optimized[:] = self.owner >= 0

    def _new_reader(self, optimizer: Optimizer) -> GradReader:
        return GradReader(optimizer, next(self._keys), self._registry, self._source, self._sizes)
