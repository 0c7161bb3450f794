"""Faults that `loss_misuse` must find, and look-alikes that it must leave alone."""

import inspect

import pytest
import torch
import torch.nn.functional as F
from learning_models import MISUSES, Scoring, dice
from net import Net
from support import both, faults, fit, only_fault

from lightning_gradwatch import GradWatch


@pytest.mark.parametrize(("loss", "says"), MISUSES.values(), ids=MISUSES)
def test_a_misused_loss(loss, says):
    finding = only_fault(fit(Scoring(loss), steps=3))
    assert (finding.check, finding.severity, finding.since) == ("loss_misuse", "warning", 0)
    assert says in finding.cause
    assert finding.location.path == inspect.getfile(Scoring)


SOUND_LOSSES = {
    "capped logits": lambda s, y, t: F.cross_entropy(9 * (s / 9).tanh(), y),
    "log of a softmax": lambda s, y, t: F.nll_loss((s.softmax(1) + 1e-8).log(), y),
    "nll to pick values": lambda s, y, t: -(-F.nll_loss(s.softmax(1), y, reduction="none")).log().mean(),
    "an adversary": lambda s, y, t: F.mse_loss(s, t) - 0.1 * F.cross_entropy(s, y),
    "advantages": lambda s, y, t: (F.cross_entropy(s, y, reduction="none") * -t[:, 0].abs()).mean(),
    "nearest target": lambda s, y, t: (s[:, :1] - t[:, 0]).abs().amin(1).mean(),
    "all pairs": lambda s, y, t: (s[:, 0][:, None] - t[:, 0]).abs().mean(),
    "heavy tails": lambda s, y, t: (s - t + 9).square().log1p().mean(),
    "dice loss": lambda s, y, t: 1 - dice(s, t),
    "masked penalty": lambda s, y, t: (s.sigmoid() * (t > 0).float()).mean(),
    "masked targets": lambda s, y, t: ((s.sigmoid() - t.clamp(-1, 1).round()) * (t > -0.5)).square().mean(),
    "listwise ranking": lambda s, y, t: -(s.log_softmax(0) * t.softmax(0)).sum(),
    "contrastive": lambda s, y, t: F.cross_entropy(s @ t.T, torch.arange(len(s))),
}


@pytest.mark.parametrize("loss", SOUND_LOSSES.values(), ids=SOUND_LOSSES)
def test_a_sound_loss(loss):
    assert faults(both(lambda: Scoring(loss), steps=3)[2]) == []


def test_a_nan_loss_under_finite_gradients():
    module = Scoring(lambda s, y, t: F.cross_entropy(s, y if module.global_step % 4 != 3 else torch.full_like(y, -100)))
    finding = only_fault(fit(module, steps=30))
    assert (finding.check, finding.since) == ("loss_misuse", 3)
    assert "ignore_index" in finding.cause


def test_a_nan_loss_is_found_when_checks_are_spaced_out():
    class Odd(Net):
        def training_step(self, batch):
            return super().training_step(batch) + (torch.nan if 11 <= self.global_step <= 21 else 0)

    assert only_fault(fit(Odd(), GradWatch(check_every_n_steps=10), steps=40, max_epochs=2)).check == "loss_misuse"
