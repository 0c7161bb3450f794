"""What the measurements hand to the checks: numbers and plain facts about one batch and the history before it."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from enum import Enum, auto

from ..observe.collectors.grad_events import GradEvents
from ..observe.collectors.idle_units import Idle
from ..observe.collectors.unregistered import UnregisteredTensor
from ..observe.collectors.weight_changes import WeightChanges
from ..observe.optimizer_history import NormSpike, OptimizerHistory
from .arrays import Mask
from .params import ParamTable
from .trace import Trace

ALWAYS_HINT = '`GradWatch(explain="always")` will give the line'


@dataclass
class LossHistory:
    """The loss on the audited steps."""

    first: float = math.nan
    latest: float = math.nan

    def add(self, value: float) -> None:
        if math.isfinite(value):
            self.first = self.first if abs(self.first) > 0 else value
            self.latest = value

    def fell_by(self, factor: float) -> bool:
        return self.first - self.latest >= abs(self.first) * (1 - 1 / factor) > 0


class Outcome(Enum):
    """What became of a non-finite gradient."""

    APPLIED = auto()
    CLEANED = auto()
    SKIPPED = auto()


@dataclass(frozen=True)
class NonFinite:
    outcome: Outcome
    params: Mask
    history: OptimizerHistory
    bad_weights: Mask | None = None
    """Weights that were non-finite already."""
    scale: float | None = None
    trace: Trace | None = None
    """Of this batch or of its replay."""
    untraced_because: str = ""


@dataclass
class StepRecord:
    step: int
    params: ParamTable
    histories: Sequence[OptimizerHistory]
    loss: LossHistory
    batches: int = 0
    """The steps of this fit so far."""
    final: bool = False
    automatic: bool = False
    audited: bool = False
    starts_epoch: bool = False
    clipped: bool = False
    trace: Trace | None = None
    untraceable: str = ""
    """Why no trace can be had, and how to get one; empty if one can."""
    compiled: bool = False
    nonfinite: NonFinite | None = None
    spikes: list[tuple[OptimizerHistory, NormSpike]] = field(default_factory=list)
    events: GradEvents | None = None
    changes: WeightChanges | None = None
    touched: Mask | None = None
    """Written in place outside a step, according to version counters."""
    listed_twice: list[int] = field(default_factory=list)
    idle_units: dict[int, Idle] = field(default_factory=dict)
    active_layers: set[int] = field(default_factory=set)
    unregistered: list[UnregisteredTensor] | None = None
    loose_gradient: Mask | None = None
    """Has a gradient that no observed step has used."""
    graphless_loss: bool = False
    fatal_unused: Mask | None = None
    """Has no gradient although DDP waits for one."""
    mismatch: Mask | None = None
    unreduced: Mask | None = None
    """DDP does not average its gradient."""
    hidden: str = ""
    """What this setup keeps out of sight."""
    blind: bool = False
    """The setup hides all gradients."""
    twins: Callable[[Sequence[int]], dict[int, int]] = lambda slots: {}
