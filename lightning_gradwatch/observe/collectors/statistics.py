"""Takes the full statistics and the histograms that are logged."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
from torch import Tensor

from ...core.arrays import Floats, Ints
from ...core.catalogue import STATISTICS
from ...core.naming import layer_groups
from ...core.params import ParamTable
from ...core.stats_table import StatsTable
from ...engine.options import Options
from ...measure.histograms import Histogram, histograms
from ...measure.statistics import sums, weight_squares

MOST_LAYERS = 16


class StatsCollector:
    def __init__(self, options: Options, table: ParamTable) -> None:
        self.figures = StatsTable()
        self.taken_at = -1
        self.histograms: dict[str, Histogram] = {}
        self.wanted = STATISTICS in options.jobs
        self._options, self._table = options, table
        self._version = -1

    def follow_names(self) -> None:
        if self._version != self._table.version:
            self._version = self._table.version
            self.figures.rename(self._table.names, self._table.aliases)

    def take(self, step: int, slots: Ints, params: Sequence[Tensor], scale: float, *, logged: bool) -> None:
        table = self._table
        self.follow_names()
        grads = [param.grad for param in params]
        live = np.array([param.requires_grad or param.grad is not None for param in params], bool)
        self.figures.measured[slots] = False
        if not live.all():
            slots = slots[live]
            params, grads = (
                [p for p, on in zip(params, live, strict=True) if on],
                [g for g, on in zip(grads, live, strict=True) if on],
            )
        self.figures.set_gradients(slots, sums(grads), table.size[slots], [grad is None for grad in grads], scale)
        self.figures.set_weights(slots, weight_squares(params))
        self.figures.measured &= table.exists & table.optimized
        self.taken_at = step
        if logged and self._options.histograms:
            self._count(slots, params, grads, scale)

    def note_updates(self, slots: Ints, norms: Floats) -> None:
        self.follow_names()
        self.figures.set_updates(slots, norms[slots] ** 2)

    def _count(self, slots: Ints, params: Sequence[Tensor], grads: Sequence[Tensor | None], scale: float) -> None:
        names = [self._table.names[slot] for slot in slots.tolist()]
        if self._options.detail == "parameter":
            groups = {name: [position] for position, name in enumerate(names)}
        elif self._options.detail == "layer":
            groups = layer_groups(names, MOST_LAYERS)
        else:
            groups = {"all": list(range(len(names)))}
        for kind, tensors, factor in (("gradients", grads, scale), ("weights", params, 1.0)):
            members = {name: [t for at in group if (t := tensors[at]) is not None] for name, group in groups.items()}
            members = {name: group for name, group in members.items() if group}
            for name, found in zip(members, histograms(list(members.values())), strict=True):
                self.histograms[f"{kind}/{name}"] = replace(
                    found, edges=found.edges / factor, total=found.total / factor, squares=found.squares / factor**2
                )
