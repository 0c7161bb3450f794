"""Lightning's sharding strategies, made to run on the CPU."""

import os

import pytest
import torch
from lightning.pytorch import strategies
from torch import nn


def fsdp(module):
    class OnCpu(strategies.FSDPStrategy):
        def _setup_model(self, model):
            from torch.distributed.fsdp import FullyShardedDataParallel

            return FullyShardedDataParallel(model, device_id=torch.device("cpu"), **self.kwargs)

    return OnCpu(auto_wrap_policy={nn.Linear}, state_dict_type="sharded")  # a full one crashes on the CPU


def fsdp2(module, ranks=2):
    from torch.distributed.fsdp import fully_shard

    def configure_model():
        for layer in module.children():
            if list(layer.parameters()):
                fully_shard(layer, mesh=module.device_mesh["data_parallel"])

    module.configure_model = configure_model
    return strategies.ModelParallelStrategy(data_parallel_size=ranks, tensor_parallel_size=1)


def tensor_parallel(module):
    from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

    plan = {"encoder" if isinstance(module.encoder, nn.Linear) else "encoder.0": ColwiseParallel()}
    plan["head"] = RowwiseParallel()
    module.configure_model = lambda: parallelize_module(module, module.device_mesh["tensor_parallel"], plan)
    return strategies.ModelParallelStrategy(data_parallel_size=1, tensor_parallel_size=2)


def _deepspeed(stage):
    os.environ["DS_ACCELERATOR"] = "cpu"

    class OnCpu(strategies.DeepSpeedStrategy):
        root_device = torch.device("cpu", 0)

        def setup_environment(self):
            strategies.DDPStrategy.setup_environment(self)

        def setup_distributed(self):
            self.set_world_ranks()
            self._init_deepspeed_distributed()

    buckets = {"allgather_bucket_size": 10_000, "reduce_bucket_size": 10_000}
    return OnCpu(stage=stage, process_group_backend="gloo", logging_batch_size_per_gpu=16, **buckets)


def zero1(module):
    return _deepspeed(1)


def zero2(module):
    return _deepspeed(2)


def zero3(module):
    return _deepspeed(3)


NEW = pytest.mark.skipif(not hasattr(strategies, "ModelParallelStrategy"), reason="needs a newer Lightning")
