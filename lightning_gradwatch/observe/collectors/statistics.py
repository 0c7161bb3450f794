"""Takes the full statistics and the histograms that are logged."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from itertools import compress

import numpy as np
from torch import Tensor

from ...core.arrays import Ints
from ...core.facts import Fact
from ...core.naming import MOST_LAYERS, layer_groups
from ...measure.histograms import histograms
from ..grad_reader import GradReader
from .base import Collector


class StatsCollector(Collector):
    """Fills the scene's table of statistics, which the outputs read."""

    fact = Fact.STATISTICS

    def measured(self, reader: GradReader) -> None:
        scene, params, stats = self.scene, self.scene.params, self.scene.stats
        live = np.array([param.requires_grad or param.grad is not None for param in reader.tensors], bool)
        slots, tensors = reader.history.slots[live], list(compress(reader.tensors, live))
        gradients, is_none, weights = scene.source.statistics(tensors)
        stats.follow_names(params)
        stats.measured[reader.history.slots] = False
        stats.set_gradients(slots, gradients, params.size[slots], is_none, reader.scale)
        stats.set_weights(slots, weights)
        stats.measured &= params.exists & params.optimized
        stats.taken_at = scene.step
        if scene.options.histograms and scene.source.is_local and (scene.plan.log or reader.due):
            self._count(slots, tensors, [param.grad for param in tensors], reader.scale)

    def _count(self, slots: Ints, params: Sequence[Tensor], grads: Sequence[Tensor | None], scale: float) -> None:
        names = [self.scene.params.names[slot] for slot in slots.tolist()]
        if self.scene.options.detail == "parameter":
            groups = {name: [position] for position, name in enumerate(names)}
        elif self.scene.options.detail == "layer":
            groups = layer_groups(names, MOST_LAYERS)
        else:
            groups = {"all": list(range(len(names)))}
        for kind, tensors, factor in (("gradients", grads, scale), ("weights", params, 1.0)):
            members = {name: [t for at in group if (t := tensors[at]) is not None] for name, group in groups.items()}
            members = {name: group for name, group in members.items() if group}
            for name, found in zip(members, histograms(list(members.values())), strict=True):
                self.scene.histograms[f"{kind}/{name}"] = replace(
                    found, edges=found.edges / factor, total=found.total / factor, squares=found.squares / factor**2
                )
