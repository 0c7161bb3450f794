"""A Trainer under DDP and FSDP2, over NCCL on a GPU."""

import pytest
import sharding
import torch
from lightning.pytorch import strategies
from net import Net
from support import Cut, NanAt, faults, fit, only_fault

from lightning_gradwatch import GradWatch, GradWatchError
from lightning_gradwatch.distributed import ranks


def ddp(module):
    return strategies.DDPStrategy(find_unused_parameters=True)


def fsdp2(module):
    return sharding.fsdp2(module, ranks=1)


pytestmark = [
    pytest.mark.not_simulated("process group"),
    pytest.mark.usefixtures("one_rank"),
    pytest.mark.parametrize("strategy", [ddp, pytest.param(fsdp2, marks=sharding.NEW)]),
]


@pytest.fixture(autouse=True, params=["a side group over gloo", "the run's own group"])
def route_of_the_watchers_collectives(request, monkeypatch):
    if request.param == "the run's own group":  # as with hundreds of ranks
        monkeypatch.setattr(ranks, "_MAX_RANKS_FOR_GLOO", 0)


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
