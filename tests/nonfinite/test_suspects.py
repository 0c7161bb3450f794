"""A NaN on a step that was not traced names the lines of an earlier trace that could have made it."""

import re

import pytest
import torch
import torch.nn.functional as F
from net import Net
from support import faults, fit

BAD_STEP = 12


class Fragile(Net):
    """The term gets the hidden values, and a mask of the rows that is empty on one step."""

    def __init__(self, term):
        super().__init__()
        self.term = term

    def training_step(self, batch):
        x, y = batch
        hidden, rows = self.encoder(x), y[:, 0] > (100 if self.global_step == BAD_STEP else -100)
        return (self.head(hidden) - y).square().mean() + self.term(hidden, rows)


def suspects(module):
    finding = next(finding for finding in faults(fit(module, steps=15)) if finding.check == "nonfinite_grad")
    assert (finding.step, finding.location) == (BAD_STEP, None)
    return [(int(line), risk) for line, risk in re.findall(r"test_suspects.py:(\d+), if ([^;]+)", finding.help)]


@pytest.mark.parametrize(
    ("term", "risk"),
    [
        (lambda h, rows: (h[:, 0] * rows).sum() / rows.sum(), "the divisor is 0"),
        (lambda h, rows: (h[:, 0].square() * rows).sqrt().sum(), "`sqrt` gets 0 or less"),
        (lambda h, rows: (h[:, 0].square() * rows).pow(0.3).sum(), "`pow` gets 0 or less"),
        (lambda h, rows: (h[:, 0].sigmoid() * rows).log().sum(), "`log` gets 0 or less"),
        (
            lambda h, rows: (1 - h[:, 0].sigmoid() * rows).clamp(-2, 2).acos().sum(),
            "the input of `acos` reaches -1 or 1",
        ),
        (lambda h, rows: h[rows].square().mean() * h.sum(), "`mean` gets an empty selection"),
        (
            lambda h, rows: h.T.masked_fill(~rows, -torch.inf).softmax(1)[0] @ h[:, 0],
            "a whole row of `softmax` is masked",
        ),
        (
            lambda h, rows: F.cross_entropy(h, torch.where(rows & (torch.arange(16).to(h) > 0), 1, -100)) * h.sum(),
            "`cross_entropy` ignores every target of the batch",
        ),
    ],
)
def test_each_kind_of_operation(term, risk):
    assert suspects(Fragile(term)) == [(term.__code__.co_firstlineno, risk)]


def test_guarded_operations_are_left_out():
    def term(h, rows):
        total = (h.square().mean(1) + 1e-6).rsqrt().sum()
        total += h.sum() / rows.sum().clamp(min=1)
        total += (h.square().sum() + 1e-8).sqrt().log()
        total += h.tanh().clamp(-0.99, 0.99).acos().sum()
        total += h[:, :16].masked_fill(h.new_ones(16, 16).triu(1).bool(), -torch.inf).softmax(1).square().sum()
        total += (h / h.new_full((32,), 3.0)).sum() / 7
        return 1e-3 * total + h.sum() / rows.sum()

    assert [line - term.__code__.co_firstlineno for line, _ in suspects(Fragile(term))] == [7]


def test_an_operation_on_another_branch_is_left_out():
    class Branched(Fragile):
        def __init__(self):
            super().__init__(lambda h, rows: h.sum() / rows.sum())
            self.other = torch.nn.Linear(8, 1)

        def training_step(self, batch):
            return super().training_step(batch) + self.other(batch[0]).square().sqrt().mean()

    assert [risk for _, risk in suspects(Branched())] == ["the divisor is 0"]


def test_more_than_three_are_no_help():
    def term(h, rows):
        total = h.square().sqrt().mean()
        total += h.sigmoid().log().mean()
        total += (1 / h.exp()).mean()
        return total + h.sum() / rows.sum()

    assert suspects(Fragile(term)) == []


def test_bad_data_needs_no_suspect():
    class Fed(Fragile):
        def on_after_batch_transfer(self, batch, _):
            batch[0][0, 0] *= torch.nan if self.global_step == BAD_STEP else 1
            return batch

    assert suspects(Fed(lambda h, rows: h.square().sqrt().mean())) == []
