"""What the observer and its collectors share."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, Protocol

from torch import Tensor

from ..compat.devices import Devices
from ..core.arrays import Mask
from ..core.boundary import Boundary
from ..core.facts import Fact
from ..core.loss import LossHistory
from ..core.params import Params
from ..core.plan import SKIPPED
from ..core.stats_table import StatsTable
from ..core.suspicion import Need
from ..core.timeline import Timeline
from ..distributed.sources import ShardedSource, TensorSource
from ..measure.histograms import Histogram
from ..options.schema import Options
from .losses import Losses
from .optimizer_registry import OptimizerRegistry
from .param_registry import ParamRegistry
from .run import Run
from .skipping import Skipper


class Feedback(Protocol):
    """The little that measuring learns of the findings, so that it can stop looking into what is settled."""

    def finished_with(self, fact: Fact) -> Mask: ...
    def flagged(self) -> Mask: ...


@dataclass(slots=True)
class StepState:
    """What is known of the step that is running."""

    loss: Tensor | None = None
    """The first that the loop announced."""
    audited_loss: Tensor | None = None
    spoiled_buffers: tuple[str, ...] = ()
    audit_is_open: bool = False
    worth_judging: bool = False
    """Something has changed, so the checks run although the plan does not ask for it."""


class Scene:
    """The run, its parameters and optimizers, and the current step."""

    def __init__(
        self,
        run: Run,
        options: Options,
        params: Params,
        feedback: Feedback,
        request: Callable[[Need, int], None],
        boundary: Boundary,
        guard: Callable[..., Any],
    ) -> None:
        """`request` asks for a closer look at a step. `guard` runs a measurement that one of torch's hooks starts."""
        self.run, self.options, self.params = run, options, params
        self.feedback, self.request, self.boundary, self.guard = feedback, request, boundary, guard
        self.source = ShardedSource(run.model, run.shards, run.ranks) if run.shards and run.ranks else TensorSource()
        self.registry = ParamRegistry(run.model, params, options.frozen_patterns, self.source)
        self.devices = Devices(self.registry.tensors)
        self.timeline = Timeline()
        self.optimizers = OptimizerRegistry(run.optimizers, self.registry, self.source, self.timeline.params)
        self.skipper = Skipper(run.model) if options.skip_nonfinite else None
        self.stats = StatsTable()
        self.histograms: dict[str, Histogram] = {}
        self.loss, self.losses = LossHistory(), Losses()
        self.step, self.plan, self.state = run.first_step, SKIPPED, StepState()
        self.earlier_steps = -run.first_step

    @property
    def watched_steps(self) -> int:
        """Those of a resumed checkpoint included."""
        return self.step + self.earlier_steps + 1

    def note_losses(self, losses: Mapping[int, float]) -> None:
        self.loss = self.loss.after(losses)
        for step, value in losses.items():
            self.timeline.loss.add(step, value)
