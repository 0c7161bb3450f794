import pytest
import torch
from healthy_models import Checkpointed
from net import Net
from support import Cut, NanAt, digest, faults, fit, only_fault, trainer_for

from lightning_gradwatch import GradWatch

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")
GPU = {"accelerator": "cuda", "devices": 1}


@pytest.mark.parametrize("precision", ["32-true", "16-mixed", "bf16-mixed"])
def test_a_healthy_run_is_quiet_and_unchanged(precision):
    trainer_for(precision=precision, **GPU).fit(plain := Checkpointed())
    unwatched = digest(plain)
    torch.manual_seed(0)
    watch = fit(module := Checkpointed(), GradWatch(histograms=True), precision=precision, **GPU)
    assert (faults(watch), digest(module)) == ([], unwatched)


@pytest.mark.parametrize("model", [Cut, lambda: NanAt(9)])
def test_a_fault_has_its_line(model):
    assert only_fault(fit(model(), **GPU)).location


def test_statistics_are_those_of_the_cpu():
    on_cpu = fit(Net(), steps=1).stats["head.weight"]
    torch.manual_seed(0)
    assert dict(fit(Net(), steps=1, **GPU).stats["head.weight"]) == pytest.approx(dict(on_cpu), rel=1e-3)
