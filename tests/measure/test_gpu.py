"""Real kernels and real autocast give the findings and the figures that the CPU gives."""

import re

import lightning as L
import pytest
import support
import torch
from net import Net, Validated
from support import QUIET, Cut, NanAt, both, faults, fit, only_fault

from lightning_gradwatch import GradWatch

GPU = {"accelerator": "cuda", "devices": 1} if support.USES_A_GPU else {}


@pytest.mark.parametrize("precision", ["32-true", "16-mixed", "bf16-mixed"])
def test_a_healthy_run_is_quiet_and_unchanged(precision):
    assert faults(both(Validated, GradWatch(histograms=True), precision=precision, **GPU)[2]) == []


@pytest.mark.parametrize("model", [Cut, lambda: NanAt(9)])
def test_a_fault_has_its_line(model):
    assert re.search("detach|sqrt", only_fault(fit(model(), GradWatch(explain="replay"), **GPU)).location.source)


def test_a_nan_that_arrives_late_keeps_its_step_and_its_batch():
    finding = only_fault(fit(NanAt(9), **GPU))
    assert (finding.check, finding.step) == ("nonfinite_grad", 9)
    assert "epoch 0, batch 9" in finding.cause


def test_statistics_are_those_of_the_cpu():
    L.Trainer(callbacks=(on_the_cpu := GradWatch()), max_steps=1, **QUIET).fit(Net())
    torch.manual_seed(0)
    found = fit(Net(), steps=1, **GPU).stats["head.weight"]
    assert dict(found) == pytest.approx(dict(on_the_cpu.stats["head.weight"]), rel=1e-3)
