from functools import partial

import pytest
import torch
from net import Net
from support import diagnosed
from torch.optim import SGD, Adam, AdamW, lr_scheduler
from torch.utils.data import DataLoader


class Set(Net):
    def __init__(self, optimizer, schedule=None):
        super().__init__()
        self.make_optimizer, self.schedule = optimizer, schedule

    def configure_optimizers(self):
        optimizer = self.make_optimizer(self.parameters())
        if self.schedule is None:
            return optimizer
        return [optimizer], [{"scheduler": lr_scheduler.LambdaLR(optimizer, self.schedule), "interval": "step"}]


@pytest.mark.parametrize(
    ("optimizer", "clip", "says"),
    [
        (partial(Adam, lr=1e-6), None, "raise the learning rate"),
        (partial(SGD, lr=1.0), None, "lower the learning rate"),
        (partial(Adam, lr=1e-2, eps=1e3), None, "lower `eps`"),
        (partial(AdamW, lr=1e-3, weight_decay=900.0), None, "lower `weight_decay`"),
        (partial(SGD, lr=0.05), 1e-5, "raise `gradient_clip_val`"),
    ],
)
def test_the_change_that_makes_it_learn(optimizer, clip, says):
    found, lines = diagnosed(Set(optimizer), trainer_options={"gradient_clip_val": clip})
    (finding,) = (finding for finding in found if finding.check == "update_size")
    assert (says in finding.help, "it falls to" in finding.cause, lines["update_size"]) == (True, True, "failed")


def test_inputs_on_another_scale():
    module = Set(partial(SGD, lr=0.02))
    samples = [(1e-4 * x, y) for x, y in module.train_dataloader().dataset]
    targets = torch.stack([y for _, y in samples[:8]]).mean()
    with torch.no_grad():  # so that the bias has nothing left to learn
        module.head.bias += targets - module(samples[0][0])
    (finding,), _ = diagnosed(module, DataLoader(samples, batch_size=16))
    assert "`batch[0]` standardised" in finding.cause


@pytest.mark.parametrize(
    ("rate", "schedule"),
    [
        (1e-2, lambda step: min(1, (step + 1) / 5000) ** 2),
        (1.0, lambda step: 0.1 * min((step + 1) ** -0.5, (step + 1) * 400**-1.5)),
        (1e-4, None),
    ],
    ids=["a long warm-up", "a base rate that is never used", "a slow pace that suffices"],
)
def test_a_sound_recipe_passes(rate, schedule):
    found, lines = diagnosed(Set(partial(Adam, lr=rate), schedule))
    assert (found, lines["update_size"][:6]) == ([], "passed")


def test_a_long_run_may_go_slowly():
    found, lines = diagnosed(Set(partial(SGD, lr=1e-5)), trainer_options={"max_steps": 100_000})
    assert lines["update_size"].startswith("passed")
    assert not any("one batch" in finding.message for finding in found)
