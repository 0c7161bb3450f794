"""Collects the gradients that no optimizer uses, because there is none or because it never steps."""

from __future__ import annotations

from typing import Any

import numpy as np

from ...core.facts import Fact
from .base import Collector, Fields


class UnusedGradients(Collector):
    """Reads them at the end of an audited step."""

    fact = Fact.UNUSED_GRADIENTS

    def step_ends(self, fields: Fields) -> None:
        scene, params, events = self.scene, self.scene.params, fields.get("events")
        if not scene.state.audit_is_open:
            return
        # Where the backward passes were followed, they show which gradients still wait for a first step.
        # DeepSpeed gives out those of its one optimizer only before the step.
        unstepped = ~params.optimized if events or scene.source.one_optimizer else params.last_step < 0
        fed = params.nothing()
        if len(slots := np.flatnonzero(params.exists & params.trainable & unstepped)):
            tensors: list[Any] = [scene.registry.tensors[slot] for slot in slots.tolist()]
            fed[slots] = ~(scene.source.grad_norms(tensors) <= 0)
        fields["loose_gradient"] = fed & ~params.optimized
        params.owed_since[(events.received if events else fed) & (params.owed_since < 0)] = scene.step
        params.owed_since[params.last_step >= 0] = -1
