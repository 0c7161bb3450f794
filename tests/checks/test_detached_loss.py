"""Faults that `detached_loss` must find, and look-alikes that it must leave alone."""

import pytest
import torch
from net import Net
from support import fit, only_fault

from lightning_gradwatch import GradWatch


def test_a_penalty_on_a_gradient_needs_a_graph():
    class Penalised(Net):
        def training_step(self, batch):
            x = batch[0].clone().requires_grad_()
            (slope,) = torch.autograd.grad(self(x).sum(), x)
            return super().training_step(batch) + slope.square().mean()

    assert "create_graph=True" in only_fault(fit(Penalised(), steps=4)).help


@pytest.mark.parametrize("patience", [6, 30])
def test_a_term_that_passes_back_zeros_waits_for_patience(patience):
    class Saturated(Net):
        def training_step(self, batch):
            return super().training_step(batch) + (self.head.weight + 500).sigmoid().sum()

    assert only_fault(fit(Saturated(), GradWatch(patience=patience), steps=40)).step == patience - 1
