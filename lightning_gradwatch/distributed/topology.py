"""Works out how a model is spread over processes, from the wrappers around it."""

from __future__ import annotations

from dataclasses import dataclass
from functools import partial

import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from ..compat.distributed import Shards, allows_uneven_inputs, keeps_gradient_state, reduction_is_unfinished, shards_of


class Replicas:
    """How DDP treats the parameters, by id."""

    def __init__(self, ddp: DistributedDataParallel, *, independent: bool) -> None:
        params = dict(ddp.module.named_parameters())
        ignored = params.keys() if independent else ddp.parameters_to_ignore
        self.independent = frozenset(id(params[name]) for name in ignored if name in params)
        """Meant to differ between ranks."""
        self.reduced = frozenset(id(param) for param in params.values() if param.requires_grad) - self.independent
        self.waits_for_all = not (ddp.find_unused_parameters or ddp.static_graph)
        """A reduced parameter without a gradient makes DDP fail."""
        self.still_waits = partial(reduction_is_unfinished, ddp)
        """Whether DDP lacks a gradient now, and so is about to fail."""
        self.uneven_inputs = partial(allows_uneven_inputs, ddp)
        self.keeps_gradient_state = keeps_gradient_state(ddp)


@dataclass(frozen=True)
class Topology:
    """How the ranks share a model. At most one of the three fields is set."""

    replicas: Replicas | None = None
    shards: Shards | None = None
    lacks_wrapper: bool = False
    """There are several ranks, and nothing that is known to average their gradients."""


def in_process_group() -> bool:
    return dist.is_available() and dist.is_initialized()


def detect(wrapped: nn.Module, *, independent: bool = False) -> Topology:
    """Call it straight after wrapping, while `requires_grad` is as DDP saw it. `independent` ranks may differ."""
    if not in_process_group():
        return Topology()
    size = dist.get_world_size()
    if shards := shards_of(wrapped, size):
        return Topology(shards=shards)
    ddp = next((module for module in wrapped.modules() if isinstance(module, DistributedDataParallel)), None)
    if ddp is None or size == 1 or dist.get_world_size(ddp.process_group) != size:
        return Topology(lacks_wrapper=ddp is None and size > 1)
    return Topology(Replicas(ddp, independent=independent))
