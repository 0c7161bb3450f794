"""Runs `training_step` again and again from one state, and lets an experiment read or replace what it computes."""

from __future__ import annotations

import sys
from collections import Counter
from collections.abc import Callable, Collection, Mapping
from contextlib import ExitStack, suppress
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from ..compat import modes
from ..compat import trainer as compat
from ..compat.modules import buffers_of
from ..compat.tensors import inside_custom_function
from ..measure.blocks import sampling_stride
from ..measure.readable import holds_values
from ..naming import is_a
from ..nonfinite.guards import random_state_setter
from ..probes.modes import dropout_rates
from ..record.trace import Trace, Where
from ..trace import calls
from ..trace.frames import here
from ..trace.recorder import Subject
from ..trace.tracer import Tracer
from .batch import Batch, as_the_step_takes_it
from .graph import Graph, Key, Noise
from .precision import Widening, without_tf32
from .state import Constants, Snapshot, tensors_of

if TYPE_CHECKING:
    import lightning.pytorch as pl

_SAMPLED_VALUES = 8192
_SAME_LOSS, _SAME_LOSS_IN_16_BITS = 1e-4, 1e-2
"""Kernels that are not deterministic stay below this share of the loss."""
_LAST_BIT = torch.finfo(torch.float32).eps


class NotRun(Exception):
    """An experiment does not apply, or proves nothing. The text says why."""


class _FirstLoss(BaseException):
    """Ends a step under manual optimisation at its first `manual_backward`, before any optimizer steps."""


def _end_at(loss: Tensor, *args: Any, **kwargs: Any) -> None:
    raise _FirstLoss(loss)


class Sample(NamedTuple):
    """Some evenly spread values of a result. Keeping all of every result would take too much memory."""

    values: Tensor
    shape: torch.Size
    stride: int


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
        self.widening: Widening | None = None
        self._keep = set(keep)
        self._held = held or {}
        self._takes_samples = samples
        self._counts: Counter[tuple[str, Where]] = Counter()

    def __torch_function__(self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None) -> Any:
        kwargs = modes.complete_arguments(func, args, kwargs, sys._getframe(1))
        if (name := calls.name_of(func)) is None:
            return func(*args, **kwargs)
        if self.widening:
            func, args, kwargs = self.widening.rewrite(name, func, args, kwargs)
        ops, known, site = self.trace.ops, len(self.trace.ops), (name, here())
        result = func(*args, **kwargs)
        self._counts[site] += 1
        key = (*site, self._counts[site])
        self.keys.update((index, key) for index in range(known, len(ops)) if ops[index].name[0] != "<")
        if self._takes_samples:
            self._sample(key, result)
        if key not in self._keep and key not in self._held:
            return result
        self.kept[key] = self._held.get(key, result)
        if key not in self._held and inside_custom_function():
            return result  # it may be blank, for a kernel that torch cannot see to fill
        return calls.map_leaves(self.kept[key], Tensor, Tensor.clone)  # the step may write to it

    def _sample(self, key: Key, result: Any) -> None:
        for first in filter(holds_values, calls.tensors_in(result)[:1]):
            stride = sampling_stride(first.numel(), _SAMPLED_VALUES)
            self.samples[key] = Sample(first.detach().flatten()[::stride].real.float().clone(), first.shape, stride)


class Bench:
    """Works inside a hook of a real Trainer, so that the step finds its `trainer` and its optimizers.

    The step runs in float32, as 16 bits would hide a small effect. One that insists on 16 bits runs as it trains.
    """

    def __init__(self, trainer: pl.Trainer, batch: Batch, watched: list[Tensor | None], constants: Constants) -> None:
        """`watched` has a tensor for each slot of the watcher."""
        self.trainer = trainer
        self.module = trainer.lightning_module
        self.batch = batch
        self.watched = watched
        self.constants = constants
        self.reset_random_state = random_state_setter(trainer.strategy.root_device)
        self._widening: Widening | None = None
        self._needs_16_bits = False
        self.module.zero_grad()
        if self._trains_in_16_bits():
            self._try_float32()
        self.state = Snapshot(self.module, constants)

    def widen(self, widening: Widening) -> None:
        """Run the step in another dtype from now on."""
        self.state.restore()
        del self.state  # the next one needs the memory
        widening.convert(self.module)
        self._widening, self._needs_16_bits = widening, False
        self.state = Snapshot(self.module, self.constants)

    def loss(self, data: Any, run: Run | None = None) -> Tensor:
        """Run the step on the module as it is."""
        for part in self.module.modules():
            if is_a(part, "LightningModule"):
                vars(part).update(dict.fromkeys(("log", "log_dict", "print"), lambda *args, **kwargs: None))
                vars(part).update(manual_backward=_end_at)
        arguments = compat.step_arguments(self.trainer, as_the_step_takes_it(self.trainer, data), 0)
        try:
            with self._in_its_precision(run):
                output = self.module.training_step(*arguments)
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
        run = run or Run()
        data, fields = batch.fresh()
        prepare(fields)
        with without_tf32():
            run.loss = self.loss(data, run)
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
            self.run(batch, run, start)
        finally:
            tracer.detach()
        tracer.recorder.loss_without_graph(run.loss)
        trace, run.loss = tracer.close(), run.loss.detach()
        if tracer.error:
            raise tracer.error
        if not run.loss.isfinite():
            raise NotRun("the loss is not finite")
        return Graph(trace, run.keys, named, self._noise(batch, run.loss.item()))

    def _noise(self, batch: Batch, loss: float) -> Noise:
        """The control: the same run again, and once more with the weights moved by their last bit.

        Exact kernels repeat their rounding errors, so only the second shows how far the model blows those up.
        """
        again = self.run(batch, Run(samples=True))
        again.loss = again.loss.detach()
        tolerance = _SAME_LOSS_IN_16_BITS if self._needs_16_bits else _SAME_LOSS
        if abs(again.loss.item() - loss) > tolerance * abs(loss):
            raise NotRun("the step gives another loss each time, even from the same weights and random state")
        nudged = self.run(batch, Run(samples=True), self._move_the_last_bit)
        results = {}
        for key, first in again.samples.items():
            if (second := nudged.samples.get(key)) and first.shape == second.shape:
                results[key] = float((first.values - second.values).nan_to_num(0, 0, 0).abs().max())
        return Noise(max(abs(other.loss.item() - loss) for other in (again, nudged)), results)

    def _move_the_last_bit(self, fields: object) -> None:
        for weight in self.module.parameters():
            if weight.requires_grad and holds_values(weight):
                weight.data.mul_(1 + _LAST_BIT)

    def _in_its_precision(self, run: Run | None) -> ExitStack:
        stack = ExitStack()
        if self._needs_16_bits:
            stack.enter_context(self.trainer.precision_plugin.train_step_context())
        if self._widening:
            run = run or Run()
            run.widening = self._widening
            stack.enter_context(self._widening.saving_memory())
        if run:
            stack.enter_context(run)
        return stack

    def _trains_in_16_bits(self) -> bool:
        narrow = (torch.float16, torch.bfloat16)
        return "16" in self.trainer.precision or any(tensor.dtype in narrow for tensor in tensors_of(self.module))

    def _try_float32(self) -> None:
        """Kernels such as flash attention take 16 bits only."""
        self._widening = widening = Widening(torch.float32, self.constants)
        floats = {path: field for path, field in self.batch.fields.items() if widening.is_narrow(field.dtype)}
        wide = self.batch.changed({path: field.float() for path, field in floats.items()})
        try:
            self.loss(wide.fresh()[0])
        except Exception:
            self._widening, self._needs_16_bits = None, True
        else:
            widening.convert(self.module)
            self.batch = wide
