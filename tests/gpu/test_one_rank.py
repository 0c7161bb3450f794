"""A Trainer under DDP and FSDP2, over NCCL on a GPU. The side group over gloo needs a second rank, and is not used."""

import pytest
import sharding
import torch
from lightning.pytorch import strategies
from net import Net
from support import Cut, NanAt, faults, fit, only_fault

from lightning_gradwatch import GradWatch, GradWatchError


def ddp(module):
    return strategies.DDPStrategy(find_unused_parameters=True)


def fsdp2(module):
    return sharding.fsdp2(module, ranks=1)


pytestmark = [
    pytest.mark.not_simulated("process group"),
    pytest.mark.usefixtures("one_rank"),
    pytest.mark.parametrize("strategy", [ddp, pytest.param(fsdp2, marks=sharding.NEW)]),
]


def fit_under(strategy, module, watch=None):
    return fit(module, watch, strategy=strategy(module), devices=1, use_distributed_sampler=False)


def test_a_healthy_run_has_the_figures_of_a_single_process(strategy):
    alone = fit(Net())
    torch.manual_seed(0)
    together = fit_under(strategy, Net())
    assert (faults(together), together.verdict.colour) == ([], "green")
    assert dict(together.stats["head.weight"]) == pytest.approx(dict(alone.stats["head.weight"]), rel=1e-3)


def test_a_missing_gradient_has_its_line(strategy):
    assert "detach" in only_fault(fit_under(strategy, Cut(), GradWatch(patience=10))).location.source


def test_strict_mode_stops_a_nan(strategy):
    with pytest.raises(GradWatchError) as caught:
        fit_under(strategy, NanAt(9), GradWatch(strict=True))
    assert [(finding.check, finding.step) for finding in caught.value.findings] == [("nonfinite_grad", 9)]
