import pytest
import torch
from net import Net
from support import Cut, TwoOptimizers, faults, fit, only_fault, scaled

from lightning_gradwatch import GradWatch


class Sgd(Net):
    def __init__(self, **options):
        super().__init__()
        self.options = options

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.1, **self.options)


def first_norm(model, **options):
    torch.manual_seed(0)
    return fit(model(), steps=1, **options).stats["head.weight"].norm


@pytest.mark.parametrize("model", [Sgd, lambda: Sgd(fused=True)], ids=["ordinary", "fused"])
def test_gradients_are_measured_unscaled(model):
    assert first_norm(model, **scaled(512.0)) == pytest.approx(first_norm(Sgd), rel=1e-2)


@pytest.mark.parametrize("model", [Sgd, lambda: Sgd(fused=True), TwoOptimizers], ids=["ordinary", "fused", "manual"])
def test_overflows_that_the_scaler_skips_are_normal(model):
    assert fit(model(), GradWatch(strict="warning"), **scaled(2.0**26)).findings == []


@pytest.mark.parametrize("fused", [False, True])
def test_a_scale_that_collapses_is_a_fault(fused):
    class Hopeless(Sgd):
        def forward(self, x):
            return super().forward(x) * torch.nan

    finding = only_fault(fit(Hopeless(fused=fused), **scaled(2.0**8)))
    assert (finding.check, "scaler has skipped" in finding.cause) == ("nonfinite_grad", True)


@pytest.mark.parametrize("precision", ["bf16-mixed", "bf16-true", "16-true", "64-true"])
def test_other_precisions(precision):
    class SgdCut(Cut, Sgd):
        pass

    healthy = fit(Sgd(), precision=precision)
    assert faults(healthy) == []
    assert healthy.stats["head.weight"].update_ratio > 0
    assert "detach" in only_fault(fit(SgdCut(), precision=precision)).location.source
