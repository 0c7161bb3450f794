"""Faults that `exploding_grad` must find, and look-alikes that it must leave alone."""

import pytest
from cause_models import Deep
from net import Net
from support import faults, fit, only_fault

REMEDIES = ("learning rate", "initialise", "inputs", "weight decay")


@pytest.mark.parametrize(
    ("settings", "says", "remedy"),
    [
        ({"lr": 3.0}, "the learning rate of 3 is too high", "learning rate"),
        ({"jump_at": 20}, "risen from 0.01 at step 19 to 3", "learning rate"),
        ({"weights": 3.0}, "the initial weights are large", "initialise"),
        ({"inputs": 1000.0}, "the model's inputs range from", "inputs"),
        ({"lr": 1.0, "adam": True}, "the learning rate of 1 is too high", "learning rate"),
        ({"lr": 0.01, "adam": True, "offset": 100.0}, "the model's inputs range from", "inputs"),
        ({"adam": True, "bias": -10.0}, "since the first step", "initialise"),
        ({"lr": 0.05, "decay": 10.0}, "a weight decay of 10 has shrunk the weights", "weight decay"),
    ],
    ids=str,
)
def test_the_setting_at_fault_is_told_from_the_others(settings, says, remedy):
    first, *later = found = faults(fit(Deep(**settings), steps=40, max_epochs=2))
    assert says in first.cause, "\n".join(map(str, found))
    for finding in found:
        assert [word for word in REMEDIES if word in finding.help] == [remedy], str(finding)
    assert all(says in finding.cause or f"follows from the `{first.check}`" in finding.cause for finding in later)


def test_one_bad_batch_is_not_blamed_on_the_rate():
    class Outlier(Net):
        def training_step(self, batch):
            return super().training_step([batch[0], batch[1] + 1e5 * (self.global_step == 20)])

    finding = only_fault(fit(Outlier(), steps=40))
    assert (finding.check, finding.since) == ("exploding_grad", 20)
    assert "the batch of step 20" in finding.cause
    assert "rate" not in finding.cause + finding.help


class Spiking(Net):
    """One batch has a huge loss. Clipping keeps it harmless, unless the spike `kills` the units too."""

    def __init__(self, kills):
        super().__init__()
        self.kills = kills

    def forward(self, x):
        return self.head((self.encoder(x) - 100 * (self.kills and self.global_step > 10)).relu())

    def training_step(self, batch):
        return super().training_step(batch) * (1e6 if self.global_step == 10 else 1)


@pytest.mark.parametrize("kills", [False, True])
def test_an_explosion_is_over_only_if_the_network_lives(kills):
    explosion, *later = faults(fit(Spiking(kills), steps=40, max_epochs=2, gradient_clip_val=1.0))
    assert explosion.check == "exploding_grad"
    assert (explosion.resolved_at is None) == kills
    assert [finding.check for finding in later if "follows from the `exploding_grad`" in finding.cause] == (
        ["zero_grad"] if kills else []
    )
