"""Faults that `vanishing_grad` must find, and look-alikes that it must leave alone."""

import pytest
from net import Net
from support import faults, fit

from lightning_gradwatch import GradWatch


class Scaled(Net):
    """The encoder's gradient is scaled down until a step, and its output is not."""

    def __init__(self, factor, until=1000):
        super().__init__()
        self.factor, self.until = factor, until

    def forward(self, x):
        hidden = self.encoder(x).tanh()
        factor = self.factor if self.global_step < self.until else 1
        return self.head(hidden.detach() + factor * (hidden - hidden.detach()))


@pytest.mark.parametrize(("factor", "expected"), [(1e-14, ["vanishing_grad"]), (1e-3, [])])
def test_only_a_gradient_that_is_too_small_for_adam_counts(factor, expected):
    assert [finding.check for finding in faults(fit(Scaled(factor), GradWatch(patience=20), steps=40))] == expected


def test_it_is_resolved_when_the_gradient_is_back():
    (finding,) = faults(fit(Scaled(1e-14, until=30), GradWatch(patience=20), steps=40, max_epochs=3))
    assert finding.step < 30 <= finding.resolved_at
