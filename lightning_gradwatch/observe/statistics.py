"""Takes the full statistics and the histograms that are logged."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from itertools import compress
from typing import Any

import numpy as np
from torch import Tensor

from ..measure.histograms import histograms
from ..measure.transfer import Reading, fetch
from ..naming import MAX_LAYERS, layer_groups
from ..record.arrays import Floats, Ints
from ..record.stats import SQUARES
from .optimizers import GradReader
from .state import LiveModel, Part


class StatsCollector(Part):
    """Fills the table of statistics, which the outputs read."""

    def __init__(self, live: LiveModel) -> None:
        super().__init__(live)
        self._unread: tuple[Reading[Floats], ...] = ()
        """The statistics of one optimizer's tensors, which wait for the next transfer."""
        self._enter: Callable[[], None] | None = None

    def measured(self, reader: GradReader) -> None:
        self.store()
        step, held, scale = self._step.number, reader.history.slots, reader.scale
        live = np.array([param.requires_grad or param.grad is not None for param in reader.tensors], bool)
        slots, tensors = held[live], list(compress(reader.tensors, live))
        gradients, weights = self._source.statistics(tensors)

        def enter() -> None:
            fetch([gradients, weights])
            stats = self._measured.stats
            stats.follow_names(self._params)
            stats.measured[held] = False
            stats.set_gradients(slots, gradients.result(), self._params.size[slots], scale)
            stats.set_weights(slots, weights.result())
            stats.measured &= self._params.exists & self._params.optimized
            # An overflow that a scaler skips says nothing about the gradients, and would fill the log with NaN.
            if self._live.scaler is None or np.isfinite(stats.sums[slots, SQUARES]).all():
                stats.taken_at = step

        self._unread = gradients, weights
        self._enter = enter
        if self._options.histograms and self._source.is_local and (self._step.plan.log or reader.due):
            self._count(slots, tensors, [param.grad for param in tensors], scale)

    def readings(self) -> Iterable[Reading[Any]]:
        return self._unread

    def store(self) -> None:
        """Put the statistics that were started into the table."""
        if enter := self._enter:
            self._unread = ()
            self._enter = None
            enter()

    def _count(self, slots: Ints, params: Sequence[Tensor], grads: Sequence[Tensor | None], scale: float) -> None:
        names = [self._params.names[slot] for slot in slots.tolist()]
        if self._options.detail == "parameter":
            groups = {name: [position] for position, name in enumerate(names)}
        elif self._options.detail == "layer":
            groups = layer_groups(names, MAX_LAYERS)
        else:
            groups = {"all": list(range(len(names)))}
        for kind, tensors, factor in (("gradients", grads, scale), ("weights", params, 1.0)):
            members = {name: [t for at in group if (t := tensors[at]) is not None] for name, group in groups.items()}
            members = {name: group for name, group in members.items() if group}
            for name, found in zip(members, histograms(list(members.values())), strict=True):
                self._measured.histograms[f"{kind}/{name}"] = replace(
                    found, edges=found.edges / factor, total=found.total / factor, squares=found.squares / factor**2
                )
