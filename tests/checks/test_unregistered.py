"""Faults that `unregistered` must find, and look-alikes that it must leave alone."""

import pytest
from net import Net
from support import fit, only_fault
from torch import nn


class InAList(Net):
    def __init__(self):
        super().__init__()
        self.extra = [nn.Linear(8, 8)]

    def forward(self, x):
        return super().forward(self.extra[0](x))


class Rebuilt(InAList):
    def forward(self, x):
        self.extra = [nn.Linear(8, 8)]
        return super().forward(x)


@pytest.mark.parametrize("steps", [1, 30])
def test_a_layer_in_a_plain_list(steps):
    finding = only_fault(fit(InAList(), steps=steps))
    assert (sorted(finding.params), finding.step) == (["extra[0].bias", "extra[0].weight"], min(1, steps - 1))


def test_a_layer_that_is_rebuilt_stays_one_open_finding():
    finding = only_fault(fit(Rebuilt(), steps=40, max_epochs=2, log_every_n_steps=10))
    assert ("built anew" in finding.cause, finding.resolved_at) == (True, None)
