"""Faults that `grad_erased` must find, and look-alikes that it must leave alone."""

import pytest
import torch
from support import Manual, TwoOptimizers, fit, only_fault


@pytest.mark.parametrize("logged", [lambda norm: norm, torch.Tensor.item], ids=["tensor", "number"])
def test_logging_a_gradient_does_not_excuse_erasing_it(logged):
    class Wasteful(Manual):
        def training_step(self, batch, batch_idx):
            self.optimizers().zero_grad()
            self.manual_backward(self.loss(batch))
            self.log("norm", logged(self.head.weight.grad.norm()))
            if batch_idx % 4 == 3:
                self.optimizers().step()

    assert only_fault(fit(Wasteful())).check == "grad_erased"


def test_a_pass_for_an_optimizer_that_it_misses_wastes_nobody_elses_gradient():
    class CutOff(TwoOptimizers):
        def forward(self, x):
            return self.head(self.encoder(x).detach())

    assert only_fault(fit(CutOff())).check == "no_grad"
