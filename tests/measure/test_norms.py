"""The norms of every step, where the CPU stacks small tensors of one shape."""

import math

import pytest
import torch
from support import MemoryLogger, fit, stack
from torch import nn

from lightning_gradwatch import GradWatch, watch
from lightning_gradwatch.measure.norms import norms_or_none

SHAPES = [(), (3,), (64, 64), (2, 3, 4, 4), (70, 70)]


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32, torch.float64, torch.complex64])
def test_each_tensor_gets_its_own_norm(dtype):
    tensors = [torch.randn(shape, dtype=dtype) * (1 + number) for number in range(40) for shape in SHAPES]
    tensors[3] = tensors[3].to(memory_format=torch.channels_last)
    tensors[6][1], tensors[11][:] = math.nan, 0
    tensors.insert(9, torch.ones(5, dtype=dtype))
    expected = [tensor.to(torch.complex128).norm().item() for tensor in tensors]
    assert norms_or_none(tensors).tolist() == pytest.approx(expected, rel=1e-5, nan_ok=True)


def test_a_gradient_that_stops_on_an_ordinary_step_is_named():
    model = stack(12)
    model.blocks[7].weight.register_hook(lambda grad: grad * (model.global_step < 25))
    (finding,) = fit(model, GradWatch(patience=10), steps=45).findings
    assert (finding.check, finding.params, finding.since) == ("zero_grad", ("blocks.7.weight",), 25)


@pytest.mark.parametrize("change", ["a scaler", "another shape"])
def test_the_total_is_right_on_every_step(change):
    model, logger, expected = nn.ParameterList(torch.randn(4) for _ in range(12)), MemoryLogger(), []
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01, fused=True)
    scaler = torch.amp.GradScaler("cpu", enabled=change == "a scaler")
    with watch(model, optimizer, logger, verbose=False):
        for step in range(12):
            optimizer.zero_grad()
            if change == "another shape" and step == 8:
                model[5].data = torch.randn(6)
            expected.append(2 * torch.cat([*model]).norm().item())
            scaler.scale(torch.cat([*model]).square().sum()).backward()
            scaler.step(optimizer)
            scaler.update()
    (mean,) = logger.curve("gradwatch/epoch/grad_norm_mean").values()
    assert mean == pytest.approx(sum(expected) / len(expected), rel=1e-5)
