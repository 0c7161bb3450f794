"""Changes one time step of the batch, and looks for predictions that can see their own target.

With the predictions held fixed, the gradient changes for those that have the step as their target. Left free, those
change that can see the step. The two sets must not meet, and for tokens the first must see the step before. So nothing
has to be known about the model's shift or its mask.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator
from functools import cache
from itertools import pairwise

import torch
from torch import Tensor

from ..analysis.operations import Kind, is_kind, label_of
from ..analysis.terms import ancestors, summands
from ..ledger.check import proven
from ..naming import listing
from ..record.suspicion import Cause, Suspicion
from ..record.trace import Where
from .batch import Batch
from .bench import Bench, Graph, Key, NotRun, Run, differs

_SAMPLES, _STEPS, _SHORTEST = 4, 3, 5
_SHIFTS = (0, 1, 2)
"""By how many steps a field of targets may run ahead of the input whose values it holds."""
_NEARLY_ALL = 0.99
"""Labels that differ from the input more often are no copy, as those of a denoiser are not."""
_OF_THE_LARGEST, _OF_THE_GRADIENT = 0.25, 0.05
"""A smaller change of the gradient is that of a normalising count, and shows no target."""
_MAX_CLASSES_CHANGED = 4
"""Another label changes the gradient of two classes."""
_LEAK = "a prediction can see its own target"
_ADVICE = {
    Kind.RECURRENT: "run it in one direction, with `bidirectional=False`",
    Kind.CONVOLUTION: "make it a causal convolution, which is padded on the left only",
    Kind.LAYER: "check the causal mask: a float mask is added to the scores, so it needs -inf and not 0 for the future",
}


def run(bench: Bench) -> Suspicion | str:
    batch = bench.few(_SAMPLES)
    graph, tested = bench.graph(batch), []
    for path in sorted(graph.inputs):
        values = batch.fields[path]
        for axis, length in enumerate(values.shape if graph.heads and len(values.unique()) > 3 else ()):
            if length >= _SHORTEST and not (batch.is_declared and axis == batch.axes[path]):
                series = _Series(bench, graph, batch, path, axis)
                if targets := series.targets():
                    if found := series.judge(targets):
                        return found
                    tested.append(path)
    if not tested:
        raise NotRun("no prediction has a later step of an input as its target")
    return f"no prediction sees its target in {listing(list(dict.fromkeys(tested)))}"


class _Series:
    """One input of the model, with one of its axes taken for time."""

    def __init__(self, bench: Bench, graph: Graph, batch: Batch, path: str, axis: int) -> None:
        self._bench, self._graph, self._batch, self._path, self._axis = bench, graph, batch, path, axis
        self._values = values = batch.fields[path].movedim(axis, 0)
        self._are_tokens = not values.is_floating_point()
        # The most frequent value may be padding. A change from or to that would alter which positions count.
        self._counts = (values != values.flatten().mode().values) & ((values >= 0) | (not self._are_tokens))
        others = (
            path for path in graph.targets - graph.inputs if batch.fields[path].shape == batch.fields[self._path].shape
        )
        self._copies = {path: shift for path in others for shift in _SHIFTS[::-1] if self._holds_a_copy(path, shift)}

    def targets(self) -> dict[Key, dict[int, Tensor]]:
        """For each head and a few steps, the elements of its result that have the step as their target."""
        if self._path not in self._graph.targets and not self._copies:
            return {}
        kept = self._bench.run(self._batch, Run(self._graph.head_keys)).kept
        heads = {key: value.detach().requires_grad_() for key, value in kept.items() if isinstance(value, Tensor)}
        del kept

        def gradients(batch: Batch) -> tuple[Tensor, ...]:
            loss = self._bench.run(batch, Run(held=heads)).loss
            return torch.autograd.grad(loss, [*heads.values()], materialize_grads=True)

        def pairs(step: int) -> Iterator[tuple[Key, Tensor, Tensor]]:
            """Floats go to both extremes, as the gradient of an absolute error shows only on which side they lie."""
            other = self._batch if self._are_tokens else self._with_change(step, self._values.min())
            return zip(heads, gradients(other), gradients(self._with_change(step, self._values.max())), strict=True)

        # An autoencoder has all of its input as the target. A forecaster has no target for the first step.
        if not self._are_tokens and any(differs(old, new).any() for _, old, new in pairs(0)):
            return {}
        found: defaultdict[Key, dict[int, Tensor]] = defaultdict(dict)
        for step in self._steps():
            for key, old, new in pairs(step):
                change = (new - old).abs_()
                is_target = change > max(_OF_THE_LARGEST * change.max(), _OF_THE_GRADIENT * old.abs().max())
                # An index that is no label, or a value that goes into the scale of the targets, changes far more.
                is_label = 0 < is_target.sum() <= _MAX_CLASSES_CHANGED * self._values[step].numel()
                if is_label and (self._are_tokens or _time_of(is_target)):
                    found[key][step] = is_target
        return {key: steps for key, steps in found.items() if len(steps) > 1}

    def judge(self, targets: dict[Key, dict[int, Tensor]]) -> Suspicion | None:
        before = {key: value.detach() for key, value in self._bench.run(self._batch, Run(targets)).kept.items()}

        @cache
        def share_that_sees(head: Key, steps_back: int) -> float:
            """The least share of predictions that change with the step which lies so far before their target."""
            shares = []
            for step, is_target in targets[head].items():
                after = self._bench.run(self._with_change(step - steps_back), Run([head])).kept[head].detach()
                shares.append(float(differs(before[head], after)[is_target].float().mean()))
            return min(shares)

        for head, steps in targets.items():
            step, is_target = next(iter(steps.items()))
            # Along an axis that is not time, such as the samples, no prediction sees the step before.
            if share_that_sees(head, 0) > 0.5 and share_that_sees(head, 1) > 0.5:
                return proven(_LEAK, self._cause(step, head, is_target))
        # A further head may look two steps ahead on purpose.
        if not (self._are_tokens and all(share_that_sees(head, 1) == 0 < share_that_sees(head, 2) for head in targets)):
            return None
        text = f"the prediction whose target is step {step} of `{self._path}` sees step {step - 2}, and not {step - 1}"
        advice = "shift them only once; a model that shifts the labels itself takes them unshifted"
        cause = Cause("shifted_twice", text, advice, self._line_of_the_loss())
        return proven("the labels are shifted twice", cause)

    def _holds_a_copy(self, path: str, shift: int) -> bool:
        ahead = self._batch.fields[path].movedim(self._axis, 0)[: len(self._values) - shift]
        counts = self._counts[shift:] & ((ahead >= 0) | (not self._are_tokens))
        return bool((ahead == self._values[shift:])[counts].float().mean() >= _NEARLY_ALL)

    def _steps(self) -> list[int]:
        """Pick steps that are neither padding nor ignored in most samples."""
        counts = self._counts.clone()
        for path, shift in self._copies.items():
            counts &= self._batch.fields[path].movedim(self._axis, 0).roll(shift, 0) == self._values
        filled = counts.reshape(len(counts), -1).sum(1)[2:]
        steps = ((2 * filled > filled.max()).nonzero().flatten() + 2).tolist()
        return sorted({steps[len(steps) * part // (_STEPS + 1)] for part in range(1, _STEPS + 1) if steps})

    def _with_change(self, step: int, new: Tensor | None = None) -> Batch:
        """Return the batch with other values at one step, in the input and in each field that holds a copy of it."""
        old, values = self._values[step], self._values
        if self._are_tokens:
            tokens = values[self._counts].unique()
            one, other = tokens[len(tokens) // 2], tokens[len(tokens) // 2 - 1]
            new = torch.where(self._counts[step], torch.where(old == one, other, one), old)
        elif new is None:
            new = torch.where(old > values.median(), values.min(), values.max())
        fields = {}
        for path, shift in {self._path: 0, **self._copies}.items():
            fields[path] = self._batch.fields[path].clone()
            if step >= shift:
                column = fields[path].select(self._axis, step - shift)
                column.copy_(torch.where(column == old, new, column))
        return self._batch.changed(fields)

    def _cause(self, step: int, head: Key, is_target: Tensor) -> Cause:
        """The step leaks in the operation that follows the last one whose result is unchanged at the prediction."""
        text = f"changing step {step} of `{self._path}` changes the prediction that has this step as its target"
        length, position = _time_of(is_target) or (-1, -1)
        runs = [self._bench.run(one, Run(samples=True)).samples for one in (self._batch, self._with_change(step))]
        ops, keys = self._graph.trace.ops, self._graph.keys
        behind = ancestors(self._graph.trace, [index for index, key in keys.items() if key == head])
        reached: list[tuple[int, bool]] = []
        for index in sorted(behind & keys.keys()):
            before, after = (run.get(keys[index]) for run in runs)
            if before and after and before.shape.count(length) == 1:
                changed = differs(before.values, after.values).nonzero().flatten() * before.stride
                positions = torch.unravel_index(changed, before.shape)[before.shape.index(length)]
                reached += [(index, position in positions)] if len(changed) else []
        if reached and all(is_reached for _, is_reached in reached):
            advice = "shift the labels by one step, as in `logits[:, :-1]` against `labels[:, 1:]`"
            return Cause("unshifted", f"{text}, which is its own input", advice, self._line_of_the_loss())
        leaks = [index for (_, was), (index, is_reached) in pairwise(reached) if is_reached and not was]
        if not leaks:
            return Cause("leak", text, "check the shift of the labels, and that each layer looks only backwards")
        op = ops[leaks[-1]]
        advice = next((text for kind, text in _ADVICE.items() if is_kind(op.name, kind)), "keep later steps out of it")
        return Cause("leak", f"{text}: {label_of(op)} carries it back in time", advice, op.where)

    def _line_of_the_loss(self) -> Where:
        trace = self._graph.trace
        return next(summands(trace, trace.passes[-1]))[1].where


def _time_of(is_target: Tensor) -> tuple[int, int] | None:
    """The length of the one axis along which these elements all lie at one position, and that position."""
    places = zip(is_target.shape, is_target.nonzero().T, strict=True)
    times = [(size, int(at[0])) for size, at in places if size >= _SHORTEST - 1 and at.min() == at.max()]
    return times[0] if len(times) == 1 else None
