"""Faults that `unexpected_change` must find, and look-alikes that it must leave alone."""

import torch
from net import Net
from support import fit, only_fault

from lightning_gradwatch import GradWatch


class WithBatchNorm(Net):
    def __init__(self):
        super().__init__()
        self.norm = torch.nn.BatchNorm1d(8).requires_grad_(False)

    def forward(self, x):
        return super().forward(self.norm(x))


def test_frozen_batch_norm_statistics_are_a_note_unless_listed():
    assert [(f.check, f.severity) for f in fit(WithBatchNorm()).findings] == [("unexpected_change", "note")]
    assert "norm.running_var" in only_fault(fit(WithBatchNorm(), GradWatch(frozen="norm"))).params
    module = WithBatchNorm()
    module.norm.eval()
    assert fit(module, GradWatch(frozen="norm")).findings == []


def test_frozen_forbids_training():
    assert only_fault(fit(Net(), GradWatch(frozen="*.bias"))).params == ("encoder.bias", "head.bias")
