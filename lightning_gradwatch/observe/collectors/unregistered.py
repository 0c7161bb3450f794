"""Finds tensors that collect gradients although the model's `parameters()` does not list them."""

from __future__ import annotations

import weakref
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn
from torch.optim import Optimizer

from ...compat.tensors import without_function_modes
from ...core.facts import Fact
from ...core.record import UnregisteredTensor
from ...core.where import NOWHERE
from ...measure.fingerprints import fingerprint
from ...measure.readable import has_memory, is_ordinary
from ...trace.graph import leaves
from ..attributes import hidden_in
from ..scene import Scene
from .base import Collector, Fields


@dataclass(frozen=True)
class _Holder:
    """The attribute that leads to a tensor."""

    path: str
    through_copy: bool = False
    in_eval_mode: bool = False


class UnregisteredSearch(Collector):
    """Looks in the graph of each traced loss, and in the model's plain attributes."""

    fact = Fact.UNREGISTERED

    def __init__(self, scene: Scene, others: Mapping[Fact, Any]) -> None:
        super().__init__(scene, others)
        self._candidates: weakref.WeakValueDictionary[int, Tensor] = weakref.WeakValueDictionary()
        self._parameters: list[Tensor] = []
        """One that `forward` makes would be gone by the end of the step. An input that requires a gradient may go."""
        self._handled: set[int] = set()
        self._earlier: dict[int, tuple[weakref.ref[Tensor], int]] = {}
        self.optimized: set[int] = set()
        """The ids of the tensors in any optimizer that has stepped."""

    def saw_losses(self, losses: list[Tensor]) -> None:
        tracer = self.others[Fact.TRACE].tracer if Fact.TRACE in self.others else None
        if self.scene.plan.trace and (tracer is None or tracer.met_compiled_code):  # a tracer walks the graph anyway
            self.consider(leaves(losses))

    def consider(self, found: Iterable[Tensor]) -> None:
        for leaf in found if self.scene.plan.trace else ():
            if id(leaf) not in self.scene.registry.slots:
                self._candidates[id(leaf)] = leaf
                if isinstance(leaf, nn.Parameter):
                    self._parameters.append(leaf)

    def mark_handled(self, tensors: Iterable[Tensor]) -> None:
        self._handled.update(map(id, tensors))

    def step_ends(self, fields: Fields) -> None:
        if self.scene.plan.trace:
            with without_function_modes():  # a tensor subclass may refuse every question
                fields["unregistered"] = tuple(self._search())

    def _search(self) -> list[UnregisteredTensor]:
        registry, holders = self.scene.registry, {}
        for path, value, in_eval_mode in hidden_in(registry.model):
            if isinstance(value, Optimizer):
                self.optimized.update(id(param) for group in value.param_groups for param in group["params"])
            elif value.requires_grad and id(value) not in registry.slots:
                behind = [value] if value.is_leaf else leaves([value])
                if len(behind) == 1 and id(behind[0]) not in registry.slots:
                    if value.is_leaf or id(behind[0]) not in holders:
                        holders[id(behind[0])] = _Holder(path, not value.is_leaf, in_eval_mode)
                    self._candidates.setdefault(id(behind[0]), behind[0])

        found = [
            tensor
            for key, tensor in self._candidates.items()
            if key not in registry.slots and is_ordinary(tensor) and has_memory(tensor)
            if tensor.grad is not None or key in self.optimized
        ]
        checksums = fingerprint(found).checksums.tolist()
        unregistered, buffers = [], set(map(id, registry.model.buffers())) if found else set()
        for tensor, checksum in zip(found, checksums, strict=True):
            holder = holders.get(id(tensor), _Holder(""))
            known, earlier = self._earlier.get(id(tensor), (None, checksum))
            seen_before = known is not None and known() is tensor
            described = UnregisteredTensor(
                holder.path,
                tuple(tensor.shape),
                isinstance(tensor, nn.Parameter),
                holder.through_copy,
                holder.in_eval_mode,
                registry.born_at.get(id(tensor), NOWHERE) if isinstance(tensor, nn.Parameter) else NOWHERE,
                seen_before,
                changed=seen_before and earlier != checksum,
                handled=id(tensor) in self._handled,
                optimized=id(tensor) in self.optimized,
                is_buffer=id(tensor) in buffers,
            )
            unregistered.append(described)
        self._earlier = {id(t): (weakref.ref(t), checksum) for t, checksum in zip(found, checksums, strict=True)}
        self._candidates.clear()
        self._parameters, self._handled = [], set()
        return unregistered
