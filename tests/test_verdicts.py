"""An all-clear is true: a finding lasts as long as the harm, and the last line says what is known."""

import json
import re
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from faulty_models import Between
from net import Net
from support import Cut, Manual, NanAt, TwoOptimizers, faults, fit, only_fault
from torch import nn

from lightning_gradwatch import Finding, GradWatch


class Flickering(Between):
    """All units are off from step 5 on, but for one step in six, and until step `ends`."""

    ends = 10_000

    def change(self, h):
        is_dead = 5 <= self.global_step < self.ends and self.global_step % 6
        return 0.1 + (h - 100 * bool(is_dead)).relu()


def test_a_gradient_that_flickers_is_dead():
    finding = only_fault(fit(Flickering(), GradWatch(patience=40), steps=40, max_epochs=2))
    assert (finding.check, finding.severity, finding.resolved_at) == ("zero_grad", "warning", None)
    assert finding.since in (5, 7)
    assert "on most steps" in finding.message


def test_it_is_resolved_when_the_gradient_is_back_for_good():
    module = Flickering()
    module.ends = 66
    assert 66 < only_fault(fit(module, GradWatch(patience=40), steps=40, max_epochs=2)).resolved_at <= 72


def test_a_stray_gradient_resolves_nothing():
    class OneStray(Between):
        def change(self, h):
            return 0.1 + (h - 100 * (self.global_step != 39)).relu()

    assert only_fault(fit(OneStray(), GradWatch(patience=10), steps=40)).resolved_at is None


def test_a_mask_that_seldom_opens_is_no_fault():
    class RareLabel(Between):
        def __init__(self):
            super().__init__()
            self.rare = nn.Linear(32, 32)

        def change(self, h):
            return h + self.rare(h) * torch.tensor(self.global_step % 6 == 0)

    assert faults(fit(RareLabel(), GradWatch(patience=40), steps=40, max_epochs=2)) == []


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


class Decaying(Net):
    def __init__(self, gamma, delay):
        super().__init__()
        self.gamma, self.delay = gamma, delay

    def training_step(self, batch):
        return super().training_step(next(iter(self.train_dataloader())))

    def configure_optimizers(self):
        optimizer = torch.optim.Adam(self.parameters(), lr=1e-2 if self.delay else 1e-3)
        decay = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: self.gamma ** max(0, step - self.delay))
        return [optimizer], [{"scheduler": decay, "interval": "step"}]


def test_updates_that_round_to_zero_early_are_a_warning():
    watch = fit(Decaying(0.01, delay=0), GradWatch(strict=True), steps=40)
    finding = next(finding for finding in faults(watch) if finding.check == "not_updated")
    assert (finding.severity, finding.resolved_at) == ("warning", None)
    assert re.search(r"the scheduler has taken the learning rate from 0.001 to \de-\d\d", finding.cause)


def test_updates_that_end_after_the_loss_has_fallen_are_not():
    assert faults(fit(Decaying(0.01, delay=30), steps=40, max_epochs=2)) == []


def test_the_warning_gives_way_to_an_error_once_the_rate_is_zero():
    found = [
        f.severity for f in faults(fit(Decaying(1e-10, delay=0), steps=40, max_epochs=2)) if f.check == "not_updated"
    ]
    assert found == ["warning", "error"]


@pytest.mark.parametrize("clears", [False, True])
def test_a_closure_must_clear_its_gradients(clears):
    class Lbfgs(Manual):
        def training_step(self, batch):
            def closure():
                if clears:
                    self.zero_grad()
                self.manual_backward(loss := self.loss(batch))
                return loss

            self.zero_grad()
            self.optimizers().step(closure=closure)

        def configure_optimizers(self):
            return torch.optim.LBFGS(self.parameters(), lr=0.01, max_iter=3)

    found = faults(fit(Lbfgs(), steps=4))
    assert [(f.check, "closure" in f.help, f.since) for f in found[:1]] == ([] if clears else [("stale_grad", True, 0)])


def test_a_pass_for_an_optimizer_that_it_misses_wastes_nobody_elses_gradient():
    class CutOff(TwoOptimizers):
        def forward(self, x):
            return self.head(self.encoder(x).detach())

    assert only_fault(fit(CutOff())).check == "no_grad"


def last_line(capsys):
    return capsys.readouterr().err.splitlines()[-1]


class Counting(Net):
    """Its loss is 100 less the step."""

    def training_step(self, batch):
        loss = super().training_step(batch)
        return loss - loss.detach() + 100 - self.global_step


@pytest.mark.parametrize("accumulate", [1, 4])
def test_the_last_line_of_a_healthy_run(capsys, accumulate):
    module = Counting()
    module.encoder.bias.requires_grad_(False)
    fit(module, GradWatch(report="out"), steps=8 * accumulate, accumulate_grad_batches=accumulate)
    summary = "no faults found in 8 steps (3 of 4 tensors trained, loss 100 to 93); 1 frozen"
    assert last_line(capsys) == f"GradWatch: {summary}; report: out/report.html"
    report = json.loads(Path("out/report.json").read_text())
    assert (report["verdict"], report["parameters"]) == (summary, {"total": 4, "trained": 3, "frozen": 1})
    assert report["loss"] == pytest.approx({"first": 100, "last": 93})
    page = Path("out/report.html").read_text()
    assert "3 trained and 1 frozen" in page
    assert "from 100 to 93" in page


def test_the_last_loss_is_a_mean_over_the_last_steps(capsys):
    fit(Counting(), steps=40)
    assert "loss 100 to 62.5)" in last_line(capsys)


def test_the_last_line_comes_after_the_open_faults(capsys):
    fit(Cut())
    *_, headline, last = capsys.readouterr().err.splitlines()
    assert "error[no_grad]" in headline
    assert last.startswith("GradWatch: 1 error in 30 steps (2 of 4 tensors trained, loss ")


def test_a_loss_that_ends_as_nan_is_shown_so(capsys):
    fit(NanAt(3), steps=8)
    assert " to NaN)" in last_line(capsys)


def test_what_could_not_be_checked_is_said(capsys):
    fit(Net(), GradWatch(explain=False), steps=3)
    assert "; not checked: detached_loss" in last_line(capsys)


def test_manual_optimisation_has_its_loss_too(capsys):
    class Scaled(Manual):
        def loss(self, batch):
            return F.mse_loss(self(batch[0]), self(batch[0]).detach() + 3)

    fit(Scaled(), steps=8)
    assert "loss 9 to 9)" in last_line(capsys)


def test_since_is_the_step_on_which_the_symptom_began():
    class CutLater(Between):
        def change(self, h):
            return h.detach() if self.global_step >= 13 else h

    finding = only_fault(fit(CutLater()))
    assert finding.since == 13 < finding.step
    assert "  since step 13" in str(finding).splitlines()
    assert Finding.from_dict(finding.to_dict()) == finding
