"""Collects the in-place writes that version counters show, which costs no device work."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np

from ...core.arrays import Ints
from ...core.facts import Fact
from ..scene import Scene
from .base import Collector, Fields


class OutsideWrites(Collector):
    """The observer reads the counters, and hands it the parameters whose counter has moved."""

    fact = Fact.OUTSIDE_WRITES

    def __init__(self, scene: Scene, others: Mapping[Fact, Any]) -> None:
        super().__init__(scene, others)
        self._touched: list[Ints] = []

    def note(self, written: Ints) -> None:
        scene = self.scene
        if not (scene.feedback.finished_with(self.fact) | scene.params.writes_hidden)[written].all():
            self._touched.append(written)
            scene.state.worth_judging = True

    def step_ends(self, fields: Fields) -> None:
        if self._touched:
            fields["touched"], self._touched = self.scene.params.mask(np.concatenate(self._touched)), []
