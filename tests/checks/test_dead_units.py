"""Faults that `dead_units` must find, and look-alikes that it must leave alone."""

import pytest
import torch
import torch.nn.functional as F
from support import Manual, faults, fit
from torch import nn


def relu_net(dead):
    net = nn.Sequential(nn.Linear(8, 32), nn.ReLU(), nn.Linear(32, 1))
    nn.init.constant_(net[0].bias[:dead], -10.0)
    return net


class TwoNetworks(Manual):
    """The second has dead units from the start, and the first may explode later."""

    def __init__(self, dead, explodes):
        super().__init__()
        self.encoder, self.head, self.explodes = relu_net(0), relu_net(dead), explodes

    def training_step(self, batch):
        for net, optimizer in zip((self.encoder, self.head), self.optimizers(), strict=True):
            scale = 1e6 if self.explodes and net is self.encoder and self.global_step >= 30 else 1
            optimizer.zero_grad()
            self.manual_backward(scale * F.mse_loss(net(batch[0]), batch[1]))
            optimizer.step()

    def configure_optimizers(self):
        return [torch.optim.Adam(net.parameters(), 1e-3) for net in (self.encoder, self.head)]


@pytest.mark.parametrize("explodes", [False, True])
def test_an_explosion_in_another_network_is_not_blamed(explodes):
    found = {finding.check: finding for finding in faults(fit(TwoNetworks(26, explodes), steps=40, max_epochs=2))}
    assert ("exploding_grad" in found) == explodes
    assert "on the initial weights" in found["dead_units"].cause


def test_a_few_dead_units_are_no_fault():
    assert faults(fit(TwoNetworks(4, explodes=False), steps=40, max_epochs=2)) == []
