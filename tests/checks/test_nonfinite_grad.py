"""Faults that `nonfinite_grad` must find, and look-alikes that it must leave alone."""

import math

import pytest
import torch
from cause_models import Deep
from faulty_models import WithTerm
from net import Net
from support import faults, fit, only_fault

from lightning_gradwatch import GradWatch


def with_term(term, at=3):
    class Model(WithTerm):
        def term(self, h):
            return term(h) if self.global_step == at else 0.0

    return Model()


@pytest.mark.parametrize(
    ("term", "says", "remedy"),
    [
        (lambda h: h.sum() / (h > 99).sum(), "the divisor is 0", "keep the divisor away from 0"),
        (lambda h: (h / torch.arange(32)).mean(), "the divisor is 0 in places", "keep the divisor away from 0"),
        (lambda h: (1 / (h * 0)).mean(), "the divisor is 0", "keep the divisor away from 0"),
        (lambda h: (h * 0 + 131).exp().mean(), "`exp` got 131", "log space"),
        (lambda h: (h * 0).log().mean(), "`log` got 0", "above 0"),
        (lambda h: (h * 0 - 2).sqrt().mean(), "`sqrt` got -2", "above 0"),
        (lambda h: (h * 0).pow(0.5).mean(), "`pow` got 0", "above 0"),
        (lambda h: (h * 0 + 1).acos().mean(), "`acos` got 1", "just inside"),
        (lambda h: h[:1].std(0).mean(), "a single value", "correction=0"),
        (lambda h: (h + torch.full_like(h, -math.inf)).softmax(1).square().sum(), "a whole row", "unmasked"),
    ],
)
def test_a_nan_names_the_operand(term, says, remedy):
    finding = only_fault(fit(with_term(term), GradWatch(explain="replay"), steps=5))
    assert (finding.check, finding.step, finding.since) == ("nonfinite_grad", 3, 3)
    assert says in finding.cause
    assert remedy in finding.help
    assert "accept" not in str(finding)


def test_a_nan_points_to_the_explosion_before_it():
    explosion, nan = faults(fit(Deep(lr=3.0)))
    assert (explosion.check, nan.check) == ("exploding_grad", "nonfinite_grad")
    assert f"follows from the `exploding_grad` finding of step {explosion.step}" in nan.cause
    assert explosion.since <= explosion.step <= nan.step


def test_a_weight_that_starts_as_nan_was_not_made_so_by_an_update():
    module = Net()
    module.head.weight.data[0, 0] = math.nan
    finding = only_fault(fit(module, steps=3))
    assert finding.params == ("head.weight",)
    assert "before the first update" in finding.cause
    assert "rate" not in finding.help
