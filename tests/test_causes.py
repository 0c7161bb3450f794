"""A cause and its help come from the evidence at hand, with figures."""

import math
import re
import sys

import pytest
import torch
import torch.nn.functional as F
from faulty_models import Between, WithTerm
from net import Net
from support import Manual, faults, fit, only_fault
from torch import nn

from lightning_gradwatch import GradWatch


def with_term(term, at=3):
    class Model(WithTerm):
        def term(self, h):
            return term(h) if self.global_step == at else 0.0

    return Model()


def between(change):
    return type("Model", (Between,), {"change": staticmethod(change)})()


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


@pytest.mark.parametrize(
    ("change", "check", "says"),
    [
        (lambda h: 1 + h * torch.zeros(32), "zero_grad", "is all zero, as `zeros` gives nothing else"),
        (lambda h: 1 + (h - 20).relu(), "zero_grad", r"`relu` gets values from -2\d\S* to -1\d\S*, where it is flat"),
        (lambda h: F.layer_norm(h[..., None], [1])[..., 0] + 1, "_grad", "`layer_norm` runs over a single value"),
        (lambda h: torch.cat([h, torch.ones_like(h)], 1).tanh()[:, 32:], "zero_grad", "slices away"),
        (lambda h: 1 + h * 1e-12, "vanishing_grad", "the factor is 1e-12"),
        (lambda h: 1 + h / 1e12, "vanishing_grad", "the divisor is 1e12"),
        (lambda h: (h - 30).sigmoid() + 1, "vanishing_grad", r"nearly flat at its input: values from -3"),
    ],
)
def test_a_lost_gradient_names_the_operand(change, check, says):
    finding = only_fault(fit(between(change)))
    assert check in finding.check
    assert re.search(says, finding.cause), finding.cause


class Deep(Net):
    """A ReLU network with one setting for each way to ruin it."""

    def __init__(
        self, *, lr=0.01, inputs=1.0, offset=0.0, weights=None, decay=0.0, adam=False, jump_at=None, bias=None
    ):
        super().__init__()
        self.encoder = nn.Sequential(nn.Linear(8, 32), nn.ReLU(), nn.Linear(32, 32), nn.ReLU())
        self.settings, self.adam = {"lr": lr, "weight_decay": decay}, adam
        self.inputs, self.offset, self.jump_at = inputs, offset, jump_at
        for param in self.parameters() if weights else ():
            nn.init.normal_(param, std=weights)
        if bias:
            nn.init.constant_(self.encoder[0].bias[:28], bias)

    def forward(self, x):
        return self.head(self.encoder(self.inputs * x + self.offset))

    def on_train_batch_start(self, batch, batch_idx):
        if batch_idx == self.jump_at:
            self.optimizers().param_groups[0]["lr"] *= 300

    def configure_optimizers(self):
        return (torch.optim.Adam if self.adam else torch.optim.SGD)(self.parameters(), **self.settings)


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


def test_a_nan_points_to_the_explosion_before_it():
    explosion, nan = faults(fit(Deep(lr=3.0)))
    assert (explosion.check, nan.check) == ("exploding_grad", "nonfinite_grad")
    assert f"follows from the `exploding_grad` finding of step {explosion.step}" in nan.cause
    assert explosion.since <= explosion.step <= nan.step


def test_one_bad_batch_is_not_blamed_on_the_rate():
    class Outlier(Net):
        def training_step(self, batch):
            return super().training_step([batch[0], batch[1] + 1e5 * (self.global_step == 20)])

    finding = only_fault(fit(Outlier(), steps=40))
    assert (finding.check, finding.since) == ("exploding_grad", 20)
    assert "the batch of step 20" in finding.cause
    assert "rate" not in finding.cause + finding.help


def test_a_weight_that_starts_as_nan_was_not_made_so_by_an_update():
    module = Net()
    module.head.weight.data[0, 0] = math.nan
    finding = only_fault(fit(module, steps=3))
    assert finding.params == ("head.weight",)
    assert "before the first update" in finding.cause
    assert "rate" not in finding.help


def test_a_result_that_is_only_logged_is_blamed_where_it_is_computed():
    class OnlyLogged(Net):
        def __init__(self):
            super().__init__()
            self.side = nn.Linear(8, 1)

        def training_step(self, batch):
            extra = F.mse_loss(self.side(batch[0]), batch[1])
            self.log("extra", extra)
            return super().training_step(batch)

    finding = only_fault(fit(OnlyLogged(), steps=8))
    assert "only logged" in finding.cause
    assert finding.location.source.startswith("extra =")


@pytest.mark.parametrize("logged", [lambda norm: norm, torch.Tensor.item], ids=["tensor", "number"])
def test_logging_a_gradient_does_not_excuse_erasing_it(logged):
    class Wasteful(Manual):
        def training_step(self, batch, batch_idx):
            self.optimizers().zero_grad()
            self.manual_backward(self.loss(batch))
            self.log("norm", logged(self.head.weight.grad.norm()))
            if batch_idx % 4 == 3:
                self.optimizers().step()

    assert only_fault(fit(Wasteful())).check == "grad_erased"


def test_a_penalty_on_a_gradient_needs_a_graph():
    class Penalised(Net):
        def training_step(self, batch):
            x = batch[0].clone().requires_grad_()
            (slope,) = torch.autograd.grad(self(x).sum(), x)
            return super().training_step(batch) + slope.square().mean()

    assert "create_graph=True" in only_fault(fit(Penalised(), steps=4)).help


@pytest.mark.parametrize("layers", [1, 2, 3, 9])
def test_a_headline_fits_on_a_line(layers):
    class Verbose(Net):
        def __init__(self):
            super().__init__()
            for index in range(layers):
                inner = nn.ModuleDict({"relative_position_encoder": nn.ModuleDict({"projection": nn.Linear(2, 2)})})
                inner["relative_position_encoder"]["kept"] = nn.Linear(2, 2).requires_grad_(False)
                self.add_module(f"a_module_with_a_remarkably_long_name_{'x' * index}", inner)

    finding = only_fault(fit(Verbose(), GradWatch(patience=5), steps=6))
    assert len(finding.headline) <= 120
    assert "projection" in finding.headline
    assert len(finding.params) == 2 * layers


def test_the_derivative_is_probed_without_the_global_generator():
    """Putting its state back would repeat the numbers of a thread that draws meanwhile."""

    class Signed(Net):
        def forward(self, x):
            return self.head(self.encoder(x).sign())

        def on_train_start(self):
            sys.setprofile(lambda frame, event, argument: calls.add(frame.f_code.co_name))

    calls = set()
    try:
        finding = only_fault(fit(Signed(), steps=5))
    finally:
        sys.setprofile(None)
    assert "sign" in finding.cause
    assert calls & {"training_step", "set_rng_state", "manual_seed", "fork_rng"} == {"training_step"}
