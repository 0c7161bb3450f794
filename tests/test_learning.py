"""The checks on the rate, the loss, the mode, discarded results and the batch axis, with their look-alikes."""

import inspect
import math

import pytest
import torch
import torch.nn.functional as F
from net import Net
from support import both, faults, fit, only_fault
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from lightning_gradwatch import GradWatch, watch
from lightning_gradwatch.testing import assert_trains


class Scoring(Net):
    """Four scores for each sample, which `loss` gets with the classes and with a target for each score."""

    def __init__(self, loss):
        super().__init__()
        self.head, self.loss = nn.Linear(32, 4), loss

    def training_step(self, batch):
        x = batch[0]
        return self.loss(self(x), x[:, :4].argmax(1), x[:, :4])


def dice(scores, wanted):
    mask, predicted = (wanted > 0).float(), scores.sigmoid()
    return 2 * (predicted * mask).sum() / (predicted.sum() + mask.sum())


MISUSES = {
    "softmax twice": (lambda s, y, t: F.cross_entropy(s.softmax(1), y), "gets the result of `softmax`"),
    "softmax twice, by hand": (lambda s, y, t: -(s.softmax(1).log_softmax(1) * F.one_hot(y, 4)).mean(), "`softmax`"),
    "sigmoid twice": (
        lambda s, y, t: nn.BCEWithLogitsLoss()(s.sigmoid().flatten(), (t > 0).float().flatten()),
        "`sigmoid`",
    ),
    "logits for nll": (lambda s, y, t: F.nll_loss(s, y), "takes log-probabilities"),
    "wrong axis": (lambda s, y, t: F.nll_loss(s.log_softmax(0), y), "along axis 0"),
    "broadcast": (lambda s, y, t: F.l1_loss(s[:, :1], t[:, 0]), "to [16, 16]"),
    "broadcast target": (lambda s, y, t: (s.sum(1) - t[:, :1]).abs().mean(), "to [16, 16]"),
    "broadcast pinball": (lambda s, y, t: torch.maximum(e := t[:, :1] - s.sum(1), -0.3 * e).mean(), "to [16, 16]"),
    "out of reach": (lambda s, y, t: (s.sigmoid() - t).square().mean(), "between 0 and 1"),
    "labels of -1": (lambda s, y, t: F.binary_cross_entropy_with_logits(s, t.sign()), "range from -1 to 1"),
    "negated": (lambda s, y, t: -F.cross_entropy(s, y), "away from its target"),
    "negated error": (lambda s, y, t: -(s - t).square().mean(), "away from its target"),
    "likelihood": (lambda s, y, t: s.log_softmax(1).gather(1, y[:, None]).mean(), "away from its target"),
    "likelihood of labels": (lambda s, y, t: (s.log_softmax(1) * F.one_hot(y, 4)).mean(), "away from its target"),
    "dice score": (lambda s, y, t: dice(s, t), "away from its target"),
}


@pytest.mark.parametrize(("loss", "says"), MISUSES.values(), ids=MISUSES)
def test_a_misused_loss(loss, says):
    finding = only_fault(fit(Scoring(loss), steps=3))
    assert (finding.check, finding.severity, finding.since) == ("loss_misuse", "warning", 0)
    assert says in finding.cause
    assert finding.location.path == __file__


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


class Tuned(Net):
    def __init__(self, make, scale=1.0):
        super().__init__()
        self.make, self.scale = make, scale

    def training_step(self, batch):
        return self.scale * super().training_step(batch)

    def configure_optimizers(self):
        return self.make(self.parameters())


@pytest.mark.parametrize(
    ("module", "options", "says"),
    [
        (lambda: Tuned(lambda p: torch.optim.SGD(p, lr=1e-6)), {}, "at a learning rate of 1e-6"),
        (
            lambda: Tuned(lambda p: torch.optim.SGD(p, lr=0.1)),
            {"gradient_clip_val": 1e-4},
            "`gradient_clip_val=0.0001`",
        ),
        (lambda: Tuned(lambda p: torch.optim.Adam(p, lr=1e-3, eps=1.0), 1e-3), {}, "`eps` of 1"),
        (lambda: Tuned(lambda p: torch.optim.Adam(p, lr=0.02, weight_decay=100)), {"max_epochs": 3}, "decay of 100"),
    ],
)
def test_updates_of_the_wrong_size(module, options, says):
    found = faults(fit(module(), steps=40, **options))
    assert found
    assert all(says in finding.cause or "follows from" in finding.cause for finding in found), found
    assert all(finding.resolved_at is None for finding in found)


def test_a_model_that_predicts_well_may_be_polished():
    module = Tuned(lambda p: torch.optim.Adam(p, lr=1e-2))
    fit(module, steps=40)
    module.make = lambda p: torch.optim.Adam(p, lr=1e-7)
    assert fit(module, steps=40).findings == []


def test_a_warm_up_from_a_tiny_rate_is_not_blamed():
    def make(params):
        optimizer = torch.optim.Adam(params, lr=1e-3)
        warm_up = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: (step + 1) / 1e6)
        return [optimizer], [{"scheduler": warm_up, "interval": "step"}]

    assert assert_trains(Tuned(make), strict="warning") == []


def test_assert_trains_fails_on_any_open_warning():
    with pytest.raises(AssertionError, match="update_size"):
        assert_trains(Tuned(lambda p: torch.optim.Adam(p, lr=1e-7)))
    squashed = Scoring(MISUSES["softmax twice"][0])
    with pytest.raises(AssertionError, match="loss_misuse"):
        assert_trains(squashed, steps=3)
    assert [finding.check for finding in assert_trains(squashed, steps=3, strict=True)] == ["loss_misuse"]


def test_the_checks_work_in_a_plain_loop():
    model = nn.Sequential(nn.Linear(8, 4), nn.Dropout(0.1), nn.Softmax(1)).eval()
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-6)
    with watch(model, optimizer) as watched:
        for x in torch.randn(25, 16, 8):
            optimizer.zero_grad()
            x.clamp(-1, 1)
            F.cross_entropy(model(x), x[:, :4].argmax(1)).backward()
            optimizer.step()
    assert {finding.check for finding in faults(watched)} == {
        "discarded_result",
        "loss_misuse",
        "wrong_mode",
        "update_size",
    }


def test_a_plain_loop_says_that_its_scheduler_is_out_of_sight(capsys):
    model = nn.Linear(2, 1)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    torch.optim.lr_scheduler.StepLR(optimizer, 10)
    with watch(model, optimizer) as watched:
        model(torch.ones(2)).backward()
        optimizer.step()
    assert [(f.check, "lr_schedule is off" in f.cause) for f in watched.findings] == [("not_observed", True)]
    assert "not checked: lr_schedule" in capsys.readouterr().err


class Block(nn.Module):
    def __init__(self, counts=False):
        super().__init__()
        self.counts = counts
        self.register_buffer("total", torch.zeros(()))

    def forward(self, x):
        x = x * 2
        if self.counts:
            self.total += x.detach().sum()
        x = x.tanh()
        return x


class Statements(Net):
    def __init__(self, statement):
        super().__init__()
        self.statement, self.block, self.counter, self.taps = statement, Block(), Block(counts=True), []

    def forward(self, x):
        features = self.encoder(x)
        self.statement(self, features)
        return self.head(features + sum(self.taps.pop() for _ in [*self.taps]))


def by_a_method(module, features):
    features.clamp(-1, 1)


def by_a_module_of_ones_own(module, features):
    module.block(features)


def without_a_graph(module, features):
    module.head.weight.data.clamp(-1, 1)


def in_place(module, features):
    F.relu(features, inplace=True)


def for_its_count(module, features):
    module.counter(features)


def for_its_hook(module, features):
    handle = module.block.register_forward_hook(lambda layer, inputs, result: module.taps.append(result))
    module.block(features)
    handle.remove()


def for_the_log(module, features):
    module.log("mean", features.mean())


@pytest.mark.parametrize("statement", [by_a_method, by_a_module_of_ones_own, without_a_graph])
def test_a_discarded_result(statement):
    finding = only_fault(fit(Statements(statement), steps=3))
    assert (finding.check, finding.location.source) == (
        "discarded_result",
        inspect.getsource(statement).splitlines()[1].strip(),
    )


@pytest.mark.parametrize("statement", [in_place, for_its_count, for_its_hook, for_the_log])
def test_a_statement_with_an_effect(statement):
    assert fit(Statements(statement), steps=3).findings == []


class Sequences(Net):
    """Batches of 8 samples with 8 positions of 8 features, so that no shape gives the batch axis away."""

    def __init__(self, pool, collate=None):
        super().__init__()
        self.encoder, self.head, self.pool, self.collate = nn.Linear(8, 8), nn.Linear(8, 1), pool, collate
        self.time_first = nn.GRU(8, 8).requires_grad_(False)
        self.attention = nn.MultiheadAttention(8, 2).requires_grad_(False)

    def forward(self, x):
        return self.head(self.pool(self, self.encoder(x)))

    def train_dataloader(self):
        x = torch.randn(32, 8, 8)
        return DataLoader(TensorDataset(x, x[:, 0, :1]), batch_size=8, collate_fn=self.collate)


@pytest.mark.parametrize(
    ("pool", "says"),
    [
        (lambda m, h: (h * h.softmax(0)).sum(1), "runs along that axis"),
        (lambda m, h: (h * h.transpose(0, 2).softmax(-1).permute(2, 1, 0)).sum(1), "axis 2 holds"),
        (lambda m, h: m.time_first(h)[0][:, -1], "`gru` gets"),
        (lambda m, h: m.attention(h, h, h)[0].mean(1), "the attention gets"),
        (lambda m, h: h[:, :2].transpose(0, 1).reshape(8, -1)[:, ::2], "parts of several samples"),
    ],
)
def test_a_slip_that_mixes_samples(pool, says):
    finding = only_fault(fit(Sequences(pool), steps=3))
    assert finding.check == "batch_mixing"
    assert says in finding.cause


def time_first(samples):
    inputs, targets = zip(*samples, strict=True)
    return torch.stack(inputs, 1), torch.stack(targets)


@pytest.mark.parametrize(
    ("pool", "collate"),
    [
        (lambda m, h: (h * h.softmax(1)).sum(1), None),
        (lambda m, h: m.time_first(h.transpose(0, 1))[1][0], None),
        (lambda m, h: m.attention(*[torch.einsum("btc->tbc", h)] * 3)[0].mean(0), None),
        (lambda m, h: h.flatten(0, 1).tanh().view(8, 8, 8).softmax(-1)[:, 0], None),
        (lambda m, h: h.view(2, 4, 64).std(0).mean() + h[:, 0], None),
        (lambda m, h: (h - h.mean(0))[:, 0] + h[:, 1], None),
        (lambda m, h: m.time_first(h)[0][-1], time_first),
    ],
)
def test_samples_that_are_kept_apart_or_mixed_on_purpose(pool, collate):
    assert faults(fit(Sequences(pool, collate), steps=3)) == []


@pytest.mark.parametrize(
    ("shape", "change", "mixes"),
    [
        ((6, 4, 8), lambda m, x: m.time_first(m.encoder(x))[0][:, -1], True),
        ((6, 4, 8), lambda m, x: m.encoder(x.reshape(4, 6, 8)).mean(0), True),
        ((6, 16), lambda m, x: torch.cat([m.encoder(x[:, :8]), m.encoder(x[:, 8:])]).view(6, -1)[:, ::2], True),
        ((4, 6, 8), lambda m, x: m.time_first(m.encoder(x))[0][-1], False),
        ((6, 8), lambda m, x: m.time_first(m.encoder(x)[:, None])[0][:, 0], False),
    ],
    ids=["recurrent", "reshaped", "joined", "time first", "one sequence"],
)
def test_the_target_tells_the_batch_axis_where_the_loader_does_not(shape, change, mixes):
    class Prebatched(Sequences):
        def forward(self, x):
            return self.head(change(self, x))[:, 0]

        def train_dataloader(self):
            return DataLoader([(torch.randn(shape), torch.randn(6))] * 3, batch_size=None)

    assert [finding.check for finding in faults(fit(Prebatched(None), steps=3))] == ["batch_mixing"] * mixes


def test_the_batch_axis_in_a_plain_loop():
    model = nn.Sequential(nn.Linear(8, 8), nn.Softmax(0), nn.Linear(8, 4))
    optimizer = torch.optim.Adam(model.parameters())
    with watch(model, optimizer) as watched:
        for x in torch.randn(3, 16, 8):
            optimizer.zero_grad()
            F.cross_entropy(model(x), x[:, :4].argmax(1)).backward()
            optimizer.step()
    assert only_fault(watched).check == "batch_mixing"


def test_predictions_and_targets_in_different_orders():
    class Tagger(Sequences):
        def training_step(self, batch):
            scores = self.head(self.encoder(batch[0].transpose(0, 1)))
            return F.mse_loss(scores.flatten(), batch[0][..., 0].flatten())

    assert "different orders" in only_fault(fit(Tagger(None), steps=3)).cause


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


class Moded(Net):
    def __init__(self, validate=lambda module, x: module(x), dropout=lambda module, h: h):
        super().__init__()
        self.encoder = nn.Sequential(nn.Linear(8, 32, bias=False), nn.BatchNorm1d(32), nn.Dropout(0.1))
        self.validate, self.dropout = validate, dropout

    def forward(self, x):
        return self.head(self.dropout(self, self.encoder(x)))

    def validation_step(self, batch):
        self.result = self.validate(self, batch[0])

    def val_dataloader(self):
        return self.train_dataloader()


BRIEFLY = {"steps": 4, "limit_val_batches": 2, "num_sanity_val_steps": 0}


def test_eval_mode_that_is_left_on_is_seen_at_once_and_resolved():
    class Forgetful(Moded):
        def on_train_batch_end(self, outputs, batch, batch_idx):
            if batch_idx in (24, 33):
                self.train(batch_idx == 33)

    finding = only_fault(fit(Forgetful(), steps=40, limit_val_batches=0))
    assert (finding.check, finding.step, finding.resolved_at) == ("wrong_mode", 28, 35)


def test_frozen_parts_and_norm_layers_may_stay_in_eval_mode():
    frozen, held = Moded(), Moded()
    frozen.encoder.eval().requires_grad_(False)
    held.encoder[1].eval()
    assert [fit(module, **BRIEFLY).findings for module in (frozen, held)] == [[], []]


@pytest.mark.parametrize(
    ("options", "says"),
    [
        ({"dropout": lambda module, h: F.dropout(h, 0.1)}, ["not told the mode"]),
        ({"dropout": lambda module, h: nn.Dropout(0.1)(h)}, ["scores are random"]),
        ({"validate": lambda module, x: module.train()(x)}, ["running statistics"]),
        ({"dropout": lambda module, h: F.dropout(h, 0.1, training=module.training)}, []),
        ({"dropout": lambda module, h: F.dropout(h, 0.1, training=True)}, []),
        ({"validate": lambda module, x: module.encoder[2].train() and module(x)}, []),
    ],
)
def test_validation_in_train_mode(options, says):
    plain, watched, callback = both(lambda: Moded(**options), **BRIEFLY)
    assert torch.equal(plain.result, watched.result)
    assert [(f.check, text in f.cause) for f, text in zip(faults(callback), says, strict=True)] == [
        ("wrong_mode", True)
    ] * len(says)


def test_a_validation_step_that_raises_leaves_nothing_behind():
    with pytest.raises(ValueError, match="math domain error"):
        fit(Moded(validate=lambda module, x: math.log(0)), GradWatch(), **BRIEFLY)


@pytest.mark.parametrize(
    ("drop", "severity"),
    [
        (lambda h: F.dropout(h - h.mean(1, keepdim=True), 0.3), "warning"),  # constrains overfitting
        (lambda h: F.dropout(h, 0.3, True), "note"),
        (lambda h: F.dropout(h, p=0.3, training=True), "note"),
    ],
)
def test_only_the_training_argument_makes_dropout_in_validation_deliberate(drop, severity):
    class Dropping(Net):
        def forward(self, x):
            return self.head(drop(self.encoder(x).tanh()))

        def validation_step(self, batch):
            self(batch[0])

        val_dataloader = Net.train_dataloader

    (finding,) = fit(Dropping(), max_epochs=2, limit_val_batches=1).findings
    assert (finding.severity, "training=self.training" in finding.help) == (severity, severity == "warning")


def test_a_nan_loss_is_found_when_checks_are_spaced_out():
    class Odd(Net):
        def training_step(self, batch):
            return super().training_step(batch) + (torch.nan if 11 <= self.global_step <= 21 else 0)

    assert only_fault(fit(Odd(), GradWatch(check_every_n_steps=10), steps=40, max_epochs=2)).check == "loss_misuse"


def test_a_discarded_result_is_resolved_when_the_statement_no_longer_runs():
    class Early(Net):
        def forward(self, x):
            hidden = self.encoder(x)
            if self.global_step < 3:
                hidden.tanh()
            return self.head(hidden.tanh())

    finding = only_fault(fit(Early(), max_epochs=2))
    assert (finding.check, finding.resolved_at) == ("discarded_result", 30)
