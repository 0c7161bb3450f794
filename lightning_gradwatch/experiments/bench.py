"""Runs `training_step` again and again from one state, and lets an experiment read or replace what it computes."""

from __future__ import annotations

import sys
from collections import Counter
from collections.abc import Callable, Collection, Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from ..analysis.operations import Kind, is_kind
from ..compat import modes
from ..compat import trainer as compat
from ..compat.modules import buffers_of
from ..measure.blocks import sampling_stride
from ..measure.readable import holds_values
from ..naming import is_a
from ..nonfinite.guards import random_state_setter
from ..observe.modes import dropout_rates
from ..record.trace import PARAMETER, Trace, Where
from ..trace import calls
from ..trace.frames import here
from ..trace.recorder import Subject
from ..trace.tracer import Tracer
from .batch import Batch

if TYPE_CHECKING:
    import lightning.pytorch as pl

Key = tuple[str, Where, int]
"""A call to torch is known across runs by its function, its line, and how many such calls came before it."""
Rewrite = Callable[[str, Any, Any, Any], tuple[Any, Any, Any]]
"""Gets the name, the function and the arguments of a call, and returns the function and the arguments to use."""

_SAMPLED_VALUES = 8192
_ROUNDING = 1e-5


class NotRun(Exception):
    """An experiment does not apply, or proves nothing. The text says why."""


class _FirstLoss(BaseException):
    """Ends a step under manual optimisation at its first `manual_backward`, before any optimizer steps."""


def _end_at(loss: Tensor, *args: Any, **kwargs: Any) -> None:
    raise _FirstLoss(loss)


def differs(first: Tensor, second: Tensor) -> Tensor:
    """The elements that differ by more than rounding. Tensors of two shapes cannot be compared, so none does."""
    if first.shape != second.shape:
        return torch.zeros_like(first, dtype=torch.bool)
    return (first - second).abs() > _ROUNDING * first.nan_to_num(0, 0, 0).abs().max()


class Sample(NamedTuple):
    """Some evenly spread values of a result. Keeping all of every result would take too much memory."""

    values: Tensor
    shape: torch.Size
    stride: int


class Snapshot:
    """A module's weights, buffers and plain attributes. What a step appends to a list is not put back."""

    def __init__(self, module: nn.Module) -> None:
        holders = [holder for part in module.modules() for holder in (vars(part), buffers_of(part))]
        self._holders = [(holder, dict(holder)) for holder in holders if isinstance(holder, dict)]
        held = (value for _, saved in self._holders for value in saved.values())
        tensors = {id(t): t for t in (*module.parameters(), *held) if holds_values(t) and t.is_leaf}
        self._tensors = [(t, t.detach().clone(), t.requires_grad) for t in tensors.values()]

    def restore(self) -> None:
        for holder, saved in self._holders:
            holder.clear()
            holder.update(saved)
        for tensor, values, requires_grad in self._tensors:
            if tensor.shape == values.shape and 0 not in tensor.stride():  # an expanded tensor takes no writes
                tensor.data.copy_(values)
            tensor.requires_grad_(requires_grad).grad = None


class Run(TorchFunctionMode):
    """One run of the step. It keeps the results of some calls, and replaces those of others by `held` values."""

    loss: Tensor

    def __init__(
        self, keep: Collection[Key] = (), held: Mapping[Key, Any] | None = None, *, samples: bool = False
    ) -> None:
        super().__init__()
        self.kept: dict[Key, Any] = {}
        self.samples: dict[Key, Sample] = {}
        self.keys: dict[int, Key] = {}
        """In a traced run: the call behind each operation."""
        self.trace = Trace()
        self.rewrite: Rewrite | None = None
        self._keep, self._held, self._takes_samples = set(keep), held or {}, samples
        self._counts: Counter[tuple[str, Where]] = Counter()

    def __torch_function__(self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None) -> Any:
        kwargs = modes.complete_arguments(func, args, kwargs, sys._getframe(1))
        if (name := calls.name_of(func)) is None:
            return func(*args, **kwargs)
        if self.rewrite:
            func, args, kwargs = self.rewrite(name, func, args, kwargs)
        ops, known, site = self.trace.ops, len(self.trace.ops), (name, here())
        result = func(*args, **kwargs)
        self._counts[site] += 1
        key = (*site, self._counts[site])
        self.keys.update((index, key) for index in range(known, len(ops)) if ops[index].name[0] != "<")
        for first in filter(holds_values, calls.tensors_in(result)[:1] if self._takes_samples else ()):
            stride = sampling_stride(first.numel(), _SAMPLED_VALUES)
            self.samples[key] = Sample(first.detach().flatten()[::stride].real.float().clone(), first.shape, stride)
        if key not in self._keep and key not in self._held:
            return result
        self.kept[key] = self._held.get(key, result)
        return calls.map_leaves(self.kept[key], Tensor, Tensor.clone)  # the step may write to it


@dataclass(frozen=True)
class Graph:
    """How the step leads from the batch to the loss. A layer is an operation where a weight matrix meets data."""

    trace: Trace
    keys: Mapping[int, Key]
    heads: list[int]
    """The layers from which the loss is reached through no other layer. Their results are the predictions."""
    inputs: set[str]
    """The fields that go into a layer."""
    targets: set[str]
    """The fields that reach the loss through no layer."""

    @property
    def head_keys(self) -> list[Key]:
        return [self.keys[head] for head in self.heads]


class Bench:
    """Works inside a hook of a real Trainer, so that the step finds its `trainer` and its optimizers."""

    def __init__(self, trainer: pl.Trainer, batch: Batch, watched: list[Tensor | None]) -> None:
        """`watched` has a tensor for each slot of the watcher."""
        self.trainer, self.module, self.batch, self.watched = trainer, trainer.lightning_module, batch, watched
        self.rewrite: Rewrite | None = None
        self.state = Snapshot(self.module)
        self.reset_random_state = random_state_setter(trainer.strategy.root_device)

    def loss(self, data: Any) -> Tensor:
        """Run the step on the module as it is."""
        for part in self.module.modules():
            if is_a(part, "LightningModule"):
                vars(part).update(dict.fromkeys(("log", "log_dict", "print"), lambda *args, **kwargs: None))
                vars(part).update(manual_backward=_end_at)
        try:
            output = self.module.training_step(*compat.step_arguments(self.trainer, data, 0))
        except _FirstLoss as first:
            output = first.args[0]
        loss = output.get("loss") if isinstance(output, Mapping) else output
        if not isinstance(loss, Tensor) or not loss.requires_grad:
            raise NotRun("the step neither returns a loss with a graph nor passes one to `manual_backward`")
        return loss

    def run(self, batch: Batch, run: Run | None = None, prepare: Callable[[dict[str, Tensor]], Any] = bool) -> Run:
        """Run the step from the saved state, without dropout or batch statistics. `prepare` gets the fields first."""
        self.state.restore()
        self.reset_random_state()
        for part in self.module.modules():
            vars(part).update(dict.fromkeys(dropout_rates(part), 0.0))
            part.training &= "running_mean" not in buffers_of(part)
        run, (data, fields) = run or Run(), batch.fresh()
        run.rewrite = self.rewrite
        prepare(fields)
        with run:
            run.loss = self.loss(data)
        return run

    def few(self, samples: int) -> Batch:
        """Return the start of the batch, unless the step needs all of it."""
        if self.batch.is_declared and self.batch.size > samples:
            with suppress(Exception):
                if self.run(few := self.batch.take(range(samples))).loss.isfinite():
                    return few
        return self.batch

    def graph(self, batch: Batch) -> Graph:
        tracer, run, named = Tracer(Subject(self.watched), {}), Run(), {}
        run.trace = tracer.recorder.trace

        def start(fields: dict[str, Tensor]) -> None:
            named.update({tracer.recorder.flow.value_of(tensor): {path} for path, tensor in fields.items()})
            tracer.start()
            tracer.batch_starts()

        try:
            loss = self.run(batch, run, start).loss
        finally:
            tracer.detach()
        tracer.recorder.loss_without_graph(loss)
        trace, loss, run.loss = tracer.close(), loss.detach(), loss.detach()
        if tracer.error:
            raise tracer.error
        if not loss.isfinite():
            raise NotRun("the loss is not finite")
        if differs(loss, self.run(batch).loss):
            raise NotRun("the step gives another loss each time, even from the same weights and random state")
        return _graph(trace, run.keys, named)


def _graph(trace: Trace, keys: Mapping[int, Key], named: Mapping[int, set[str]]) -> Graph:
    ops, layers = trace.ops, set()
    fields: list[set[str]] = []
    weights: set[int] = set()
    for index, op in enumerate(ops):
        fields.append(named.get(index, set()).union(*(fields[source] for source in op.inputs)))
        if not fields[index] and (op.name == PARAMETER or weights.intersection(op.inputs)):
            weights.add(index)
        elif is_kind(op.name, Kind.LAYER | Kind.EMBEDDING) and any(
            source in weights and len(ops[source].shape) > 1 for source in op.inputs
        ):
            layers.add(index)
    tail = set(trace.passes[-1].losses)
    for index in reversed(range(len(ops))):
        tail.update(ops[index].inputs if index in tail and index not in layers else ())
    inputs, targets = ({path for index in some for path in fields[index]} for some in (layers, tail & named.keys()))
    return Graph(trace, keys, sorted(tail & layers & keys.keys()), inputs, targets)
