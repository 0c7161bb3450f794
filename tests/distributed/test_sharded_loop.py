"""`watch` around a plain loop whose model is sharded. One rank is enough to take the sharded route."""

import json
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from net import Net
from support import device, faults
from torch import nn

from lightning_gradwatch import watch

fsdp = pytest.importorskip("torch.distributed.fsdp")
pytestmark = [
    pytest.mark.skipif(not hasattr(fsdp, "fully_shard"), reason="this torch has no FSDP2"),
    pytest.mark.not_simulated("process group"),
    pytest.mark.usefixtures("one_rank"),
]
BATCHES = list(Net().train_dataloader())


def train(*, is_sharded, has_scaler, fused=False, clip=0.0, steps=3, nan_from=1000):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(8, 32), nn.Tanh(), nn.Linear(32, 1)).to(device())
    if is_sharded:
        fsdp.fully_shard(model, mesh=dist.device_mesh.init_device_mesh(device().type, (1,)))
    optimizer = torch.optim.AdamW(model.parameters(), 1e-2, fused=fused)
    scaler = torch.amp.GradScaler(device().type, init_scale=1024.0, enabled=has_scaler)
    with watch(model, report="out") as watched:
        for step in range(steps):
            x, y = (part.to(device()) for part in BATCHES[step % len(BATCHES)])
            optimizer.zero_grad()
            scaler.scale(F.mse_loss(model(x), y) * (torch.nan if step >= nan_from else 1)).backward()
            if clip:
                scaler.unscale_(optimizer)
                nn.utils.clip_grad_norm_(model.parameters(), clip)
            scaler.step(optimizer)
            scaler.update()
    return watched, json.loads(Path("out/report.json").read_text())


@pytest.mark.parametrize("clip", [0.0, 0.1])
@pytest.mark.parametrize(("has_scaler", "fused"), [(False, False), (True, False), (True, True)])
def test_the_norms_and_statistics_are_those_of_an_unsharded_loop(has_scaler, fused, clip):
    figures = []
    for is_sharded in (False, True):
        watched, report = train(is_sharded=is_sharded, has_scaler=has_scaler, fused=fused, clip=clip)
        figures.append([*(point["mean"] for point in report["history"]["grad_norm"]), watched.stats["0.weight"].norm])
    assert min(figures[0]) > 0.1
    assert figures[1] == pytest.approx(figures[0], rel=1e-4)


def test_a_scaler_that_skips_every_step_is_a_fault():
    watched, report = train(is_sharded=True, has_scaler=True, steps=60, nan_from=25)
    assert ([finding.check for finding in faults(watched)], report["step"]) == (["nonfinite_grad"], 59)
