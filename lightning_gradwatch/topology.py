"""Works out how a model is spread over processes, from the wrappers around it."""

from __future__ import annotations

from typing import NamedTuple

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from .measure.shards import FlatShards, Shards, ZeroShards
from .peers import Peers
from .run import Replicas


class Topology(NamedTuple):
    peers: Peers | None = None
    replicas: Replicas | None = None
    shards: Shards | None = None


def detect(wrapped: nn.Module, device: torch.device, *, independent: bool = False) -> Topology:
    """Call it straight after wrapping, while `requires_grad` is as DDP saw it. `independent` ranks may differ."""
    if not (dist.is_available() and dist.is_initialized()):
        return Topology()
    peers = Peers(torch.device("cpu") if dist.get_backend() == "gloo" else device)
    if hasattr(wrapped, "zero_optimization_stage"):
        return Topology(peers, shards=ZeroShards(peers.size, wrapped))
    if any("_fsdp_wrapped_module" in module._modules for module in wrapped.modules()):
        return Topology(peers, shards=FlatShards(peers.size, wrapped))
    if any(hasattr(param, "placements") for param in wrapped.parameters()):
        return Topology(peers, shards=Shards(peers.size))
    ddp = next((module for module in wrapped.modules() if isinstance(module, DistributedDataParallel)), None)
    if ddp is None or peers.size == 1 or dist.get_world_size(ddp.process_group) != peers.size:
        return Topology()
    params = dict(ddp.module.named_parameters())
    ignored = {id(params[name]) for name in ddp.parameters_to_ignore if name in params}
    reduced = {id(param) for param in params.values() if param.requires_grad} - ignored
    if independent:
        reduced, ignored = set(), set(map(id, params.values()))
    waits = not (ddp.find_unused_parameters or ddp.static_graph)
    return Topology(peers, Replicas(frozenset(reduced), frozenset(ignored), waits))
