"""The events that an observer hears, and what all observers keep."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence

from torch import Tensor, nn
from torch.optim import Optimizer

from ..core.arrays import Floats
from ..core.plan import SKIPPED, Plan
from ..core.record import LossHistory, StepRecord
from ..distributed.ranks import Addend
from ..engine.options import Options
from .collectors.statistics import StatsCollector
from .optimizer_history import OptimizerHistory
from .param_registry import ParamRegistry
from .run import Run


class Observer(ABC):
    """A method that returns a record wants it judged at once, before the training goes on."""

    def __init__(self, run: Run, options: Options, size_of: Callable[[Tensor], int]) -> None:
        self.run, self.options = run, options
        self.registry = ParamRegistry(run.model, options.frozen, size_of)
        self.table = self.registry.table
        self.statistics_collector = StatsCollector(options, self.table)
        self.loss = LossHistory()
        self.step = run.first_step
        self.plan = SKIPPED
        self.earlier_steps = -run.first_step
        """Added to a step's number, gives how many steps were watched before it."""

    @property
    @abstractmethod
    def histories(self) -> Sequence[OptimizerHistory]: ...

    @abstractmethod
    def begin(self, step: int, plan: Plan) -> None:
        """A batch starts."""

    @abstractmethod
    def before_backward(self, loss: Tensor) -> StepRecord | None: ...

    @abstractmethod
    def end(self) -> StepRecord | None:
        """The last batch of a step is over. Returns None if nothing about it is worth judging."""

    def before_clipping(self, optimizer: Optimizer) -> None:
        """The gradients are complete, and not yet clipped."""
        return None

    def gradient_figures(self, optimizer: Optimizer) -> Addend | None:
        """Under sharding: this rank's share of what `take_gradients` needs."""
        return None

    def take_gradients(self, optimizer: Optimizer, total: Floats) -> StepRecord | None:
        return None

    def weight_figures(self) -> Addend | None:
        """Under sharding: this rank's share of what `take_weights` needs."""
        return None

    def take_weights(self, total: Floats | None) -> None:
        return None

    def registered(self, module: nn.Module, name: str, value: object) -> None:
        return None

    def update_failed(self, optimizer: Optimizer) -> None:
        return None

    def after_backward(self) -> None:
        return None

    def before_update(self, optimizer: Optimizer) -> StepRecord | None:
        return None

    def after_update(self, optimizer: Optimizer) -> None:
        return None

    def on_exception(self) -> StepRecord | None:
        """The step has raised an exception. Returns a record if the cause is one that can be explained."""
        return None

    def checksums(self) -> dict[str, int] | None:
        """Of the weights, on a step that the ranks compare."""
        return None

    def close(self) -> None:
        return None

    def new_record(self) -> StepRecord:
        for history in self.histories:
            history.fold()
        batches = self.step + self.earlier_steps + 1
        return StepRecord(
            self.step,
            self.table,
            self.histories,
            self.loss,
            batches,
            automatic=self.run.automatic,
            clipped=self.run.clipped,
        )
