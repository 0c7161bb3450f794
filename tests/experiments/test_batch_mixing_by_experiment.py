import pytest
import torch
from net import Net
from support import diagnosed
from torch import nn
from torch.utils.data import DataLoader


class Through(Net):
    def __init__(self, step):
        super().__init__()
        self.step = step

    def forward(self, x):
        return self.head(self.step(self.encoder(x).tanh()))


class Sorting(Net):
    def __init__(self, remedy=""):
        super().__init__()
        self.remedy = remedy

    def training_step(self, batch):
        x, y = batch
        order = x[:, 2].argsort()
        predicted = self(x[order])
        predicted = predicted[order.argsort()] if self.remedy == "unsort" else predicted
        return (predicted - (y[order] if self.remedy == "targets" else y)).square().mean()


def test_a_reduction_without_its_axis():
    (finding,), _ = diagnosed(Through(lambda h: h / h.norm()))
    assert (finding.check, "`norm`" in finding.cause) == ("batch_mixing", True)
    assert "h.norm()" in finding.location.source


def test_a_sort_that_is_never_undone():
    (finding,), _ = diagnosed(Sorting())
    assert (finding.check, finding.location.source) == ("batch_mixing", "order = x[:, 2].argsort()")


def test_what_the_watched_fit_has_found_is_not_reported_again():
    (finding,), lines = diagnosed(Through(lambda h: h * h.softmax(0)))
    assert ("runs along that axis" in finding.cause, lines["batch_mixing"]) == (True, "failed")


class Mixup(Net):
    def training_step(self, batch):
        others = torch.randperm(len(batch[0]))
        return super().training_step([0.7 * field + 0.3 * field[others] for field in batch])


@pytest.mark.parametrize(
    "make",
    [
        lambda: Sorting("unsort"),
        lambda: Sorting("targets"),
        lambda: Through(nn.BatchNorm1d(32)),
        lambda: Through(nn.Dropout(0.2)),
        lambda: Through(lambda h: (h - h.mean(0)) / h.std(0)),
        lambda: Through(lambda h: h.view(16, -1)),
        Mixup,
    ],
)
def test_what_is_meant_passes(make):
    found, lines = diagnosed(make())
    assert (found, lines["batch_mixing"][:6]) == ([], "passed")


def test_the_rows_of_a_ready_made_batch_may_be_time():
    module = Through(lambda h: h.cumsum(0) / 4)
    found, lines = diagnosed(module, DataLoader(list(module.train_dataloader()), batch_size=None))
    assert (found, lines["batch_mixing"][:7]) == ([], "not run")
