"""Faults that `batch_mixing` must find, and look-alikes that it must leave alone."""

import pytest
import torch
import torch.nn.functional as F
from net import Net
from support import faults, fit, only_fault
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from lightning_gradwatch import watch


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
