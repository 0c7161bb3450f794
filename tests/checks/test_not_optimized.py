"""Faults that `not_optimized` must find, and look-alikes that it must leave alone."""

import pytest
import torch
from net import Net
from support import fit, only_fault


class HeadOnly(Net):
    def __init__(self, joins_at=None):
        super().__init__()
        self.joins_at = joins_at

    def on_train_batch_start(self, batch, batch_idx):
        if batch_idx == self.joins_at:
            self.encoder.zero_grad()
            self.trainer.optimizers[0].add_param_group({"params": self.encoder.parameters()})

    def configure_optimizers(self):
        return torch.optim.Adam(self.head.parameters(), lr=1e-2)


@pytest.mark.parametrize(("steps", "reported_at"), [(1, 0), (10, 1)])
def test_it_takes_two_audits_or_the_end_of_the_fit(steps, reported_at):
    finding = only_fault(fit(HeadOnly(), steps=steps))
    assert (finding.check, finding.step, finding.since) == ("not_optimized", reported_at, 0)


def test_it_is_resolved_when_the_layer_joins_the_optimizer():
    assert 10 <= only_fault(fit(HeadOnly(joins_at=10))).resolved_at < 20


def test_a_layer_that_joins_after_one_step_is_no_fault():
    assert fit(HeadOnly(joins_at=1)).findings == []
