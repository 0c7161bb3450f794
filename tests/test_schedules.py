"""Schedulers that do not do their job, and resumed runs that are not the run that was saved."""

import pytest
import torch
from net import Net
from support import Manual, TwoOptimizers, faults, fit, only_fault, resumed, trainer_for
from torch import nn
from torch.optim import lr_scheduler as schedulers

from lightning_gradwatch import GradStatsMonitor, GradWatch
from lightning_gradwatch.testing import assert_trains


class Scheduled(Net):
    def __init__(self, make, interval="step"):
        super().__init__()
        self.make, self.interval = make, interval

    def configure_optimizers(self):
        optimizer = torch.optim.Adam(self.parameters(), lr=1e-2)
        return [optimizer], [{"scheduler": self.make(optimizer), "interval": self.interval}]


def warm_up(steps):
    return lambda optimizer: schedulers.LambdaLR(optimizer, lambda step: min(1, (step + 1) / steps))


@pytest.mark.parametrize(
    ("make", "interval", "says"),
    [
        (lambda o: schedulers.OneCycleLR(o, 1e-2, total_steps=2000), "step", "`total_steps` is 2,000"),
        (lambda o: schedulers.CosineAnnealingLR(o, 120), "epoch", "only 3 times, once per epoch"),
        (lambda o: schedulers.CosineAnnealingLR(o, 3, 1e-3), "step", "swings up and down"),
        (warm_up(30), "epoch", "would take 29 epochs"),
        (warm_up(1000), "step", "ended inside the warm-up"),
        (lambda o: schedulers.MultiStepLR(o, [8, 12], gamma=0.01), "step", "to nearly 0"),
    ],
)
def test_a_schedule_that_does_not_fit(make, interval, says):
    finding = only_fault(fit(Scheduled(make, interval), steps=40, max_epochs=3))
    assert (finding.check, finding.resolved_at) == ("lr_schedule", None)
    assert says in finding.cause


@pytest.mark.parametrize(
    ("make", "interval", "options"),
    [
        (lambda o: schedulers.OneCycleLR(o, 1e-2, total_steps=120), "step", {}),
        (lambda o: schedulers.CosineAnnealingWarmRestarts(o, 10), "step", {}),
        (warm_up(2), "epoch", {}),
        (lambda o: schedulers.OneCycleLR(o, 1e-2, total_steps=4000), "step", {"max_epochs": 100, "max_steps": 40}),
        (lambda o: schedulers.OneCycleLR(o, 1e-2, total_steps=400), "step", {"max_epochs": 10, "steps": 4}),
    ],
)
def test_a_schedule_that_fits_its_recipe(make, interval, options):
    assert fit(Scheduled(make, interval), **{"steps": 40, "max_epochs": 3, **options}).findings == []


def test_a_short_test_does_not_blame_the_schedule():
    assert assert_trains(Scheduled(lambda o: schedulers.OneCycleLR(o, 1e-2, total_steps=10**5)), strict="warning") == []


@pytest.mark.parametrize("steps_it", [False, True])
def test_a_scheduler_under_manual_optimisation(steps_it):
    class ByHand(Manual):
        def on_train_epoch_end(self):
            if steps_it:
                self.lr_schedulers().step()

        def configure_optimizers(self):
            optimizer = super().configure_optimizers()
            return [optimizer], [schedulers.StepLR(optimizer, 30)]

    assert [f.message for f in fit(ByHand(), steps=12, max_epochs=2).findings] == ["StepLR is never stepped"][steps_it:]


@pytest.mark.parametrize("until", [30, 1000])
def test_a_hook_that_writes_over_the_scheduler(until):
    class WarmedUp(Scheduled):
        def on_train_batch_start(self, batch, batch_idx):
            if self.global_step < until:
                self.optimizers().param_groups[0]["lr"] = 1e-2 * min(1, (self.global_step + 1) / 30)

    watch = fit(WarmedUp(lambda o: schedulers.ExponentialLR(o, 0.5), "epoch"), steps=20, max_epochs=4)
    assert [f.message for f in watch.findings] == (["ExponentialLR is overridden"] if until == 1000 else [])


def test_a_scheduler_that_is_left_on_a_replaced_optimizer():
    class Switching(Scheduled):
        def on_train_epoch_start(self):
            if self.current_epoch == 1:
                self.trainer.optimizers = [torch.optim.SGD(self.parameters(), lr=0.01)]

    finding = only_fault(fit(Switching(lambda o: schedulers.ExponentialLR(o, 0.99)), steps=5, max_epochs=2))
    assert (finding.message, finding.step) == ("ExponentialLR drives an optimizer that is not in use", 5)


@pytest.mark.parametrize("name", ["train_acc", "terrain_iou", "val/glossAccuracy"])
@pytest.mark.parametrize("mode", ["min", "max"])
def test_a_plateau_scheduler_that_watches_an_accuracy(mode, name):
    class Plateau(Net):
        def on_train_epoch_end(self):
            self.log(name, 0.5)

        def configure_optimizers(self):
            optimizer = super().configure_optimizers()
            plateau = schedulers.ReduceLROnPlateau(optimizer, mode, patience=0)
            return {"optimizer": optimizer, "lr_scheduler": {"scheduler": plateau, "monitor": name}}

    helps = [finding.help for finding in fit(Plateau(), steps=4, max_epochs=4).findings]
    assert ['mode="max"' in text for text in helps] == [True] * (mode == "min")


def test_two_schedulers_on_one_of_two_optimizers():
    class Copied(TwoOptimizers):
        def configure_optimizers(self):
            optimizers = super().configure_optimizers()
            return optimizers, [schedulers.ExponentialLR(optimizers[0], 0.9) for _ in optimizers]

    assert only_fault(fit(Copied(), steps=3)).message == "ExponentialLR drives the wrong optimizer"


class Projected(Net):
    def __init__(self, keep):
        super().__init__()
        keep(self, torch.randn(8, 8))
        self.preview = torch.randn(4, 8)  # no step reads it

    def forward(self, x):
        return super().forward(x @ self.projection)


@pytest.mark.parametrize(
    ("keep", "lost"),
    [
        (lambda module, value: module.register_buffer("projection", value, persistent=False), True),
        (lambda module, value: setattr(module, "projection", value), True),
        (lambda module, value: module.register_buffer("projection", value), False),
        (lambda module, value: setattr(module, "projection", torch.eye(8)), False),
    ],
)
def test_a_random_tensor_that_the_checkpoint_lacks(keep, lost):
    watch = resumed(lambda: Projected(keep), steps=3)
    assert [(f.check, f.params) for f in watch.findings] == [("resume_mismatch", ("projection",))] * lost


class Reinitialised(Net):
    def on_fit_start(self):
        self.encoder.reset_parameters()


class Rebuilt(Net):
    def on_train_start(self):
        self.trainer.strategy.setup_optimizers(self.trainer)


class OwnScheduler(Net):
    def configure_optimizers(self):
        optimizer = super().configure_optimizers()
        self.decay = schedulers.LambdaLR(optimizer, lambda step: 0.8**step)
        return optimizer

    def on_train_batch_end(self, *args):
        self.decay.step()


class RateReset(Net):
    def on_train_start(self):
        self.optimizers().param_groups[0]["lr"] *= 2


@pytest.mark.parametrize(
    ("model", "message"),
    [
        (Reinitialised, "encoder is not as the checkpoint had it"),
        (Rebuilt, "the optimizer has lost its state"),
        (OwnScheduler, "the schedule has started again"),
        (RateReset, "the learning rate has changed"),
    ],
)
def test_a_resume_that_is_undone(model, message):
    finding = only_fault(resumed(model, steps=8))
    assert finding.check == "resume_mismatch"
    assert finding.message.startswith(message)


def test_what_the_module_edits_in_the_checkpoint_is_meant():
    class SecondStage(Net):
        def on_load_checkpoint(self, checkpoint):
            checkpoint["state_dict"]["head.weight"] = nn.Linear(32, 1).weight
            checkpoint["optimizer_states"][0]["state"] = {}
            checkpoint["optimizer_states"][0]["param_groups"][0]["lr"] = 1e-3

    assert resumed(SecondStage, steps=4).findings == []


def test_a_preview_before_the_first_batch_may_move_running_statistics():
    class Previewing(Net):
        def __init__(self):
            super().__init__()
            self.encoder = nn.Sequential(nn.utils.spectral_norm(self.encoder), nn.BatchNorm1d(32))

        def on_train_start(self):
            self(torch.randn(4, 8))

    assert resumed(Previewing, steps=4).findings == []


def test_a_checkpoint_without_signatures_has_nothing_to_compare():
    assert faults(resumed(Reinitialised, first=GradStatsMonitor(), steps=4)) == []


def test_a_resume_in_mid_epoch():
    class Saving(Reinitialised):
        def on_train_batch_end(self, outputs, batch, batch_idx):
            if batch_idx == 2:
                self.trainer.save_checkpoint("middle.ckpt")

    fit(Saving(), steps=6)
    trainer_for(watch := GradWatch(), steps=6).fit(Reinitialised(), ckpt_path="middle.ckpt")
    assert only_fault(watch).check == "resume_mismatch"
