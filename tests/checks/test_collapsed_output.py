"""Faults that `collapsed_output` must find, and look-alikes that it must leave alone."""

import torch
from learning_models import Tuned
from net import Net
from support import faults, fit, only_fault
from torch import nn


def test_a_collapse_names_the_operation_at_which_the_samples_become_alike():
    class FirstToken(Net):
        def forward(self, x):
            tokens = self.encoder(torch.stack([torch.ones_like(x), x], dim=1))
            first = tokens.cumsum(1)[:, 0]
            return self.head(first.tanh())

    finding = only_fault(fit(FirstToken(), steps=25))
    assert (finding.check, finding.location.source) == ("collapsed_output", "first = tokens.cumsum(1)[:, 0]")


def test_a_head_that_starts_at_zero_has_not_collapsed():
    module = Tuned(lambda p: torch.optim.Adam(p, lr=1e-5))
    nn.init.zeros_(module.head.weight)
    assert faults(fit(module, steps=40)) == []
