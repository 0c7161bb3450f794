"""Correct practice that looks like a fault."""

import re

import pytest
import torch
from healthy_models import HEALTHY, AnnealedTerm, BiasBeforeBatchNorm, TargetNetwork, Teacher, WarmUpAndDecay, ZeroGate
from net import Net
from support import check_snapshot, digest, faults, fit, trainer_for

from lightning_gradwatch import GradWatch


@pytest.mark.parametrize(("model", "options"), HEALTHY)
def test_no_alarm_and_no_change(model, options, request):
    options = {"steps": 40, **options}
    trainer_for(**options).fit(plain := model())
    unwatched = digest(plain)
    torch.manual_seed(0)
    watch = fit(watched := model(), **options)
    assert faults(watch) == []
    assert len(watch.findings) <= 2
    assert digest(watched) == unwatched
    check_snapshot(watch, request)


@pytest.mark.parametrize("steps", [1, 3])
@pytest.mark.parametrize("model", [ZeroGate, AnnealedTerm, Teacher, TargetNetwork, WarmUpAndDecay, BiasBeforeBatchNorm])
def test_a_very_short_strict_run_passes(model, steps):
    assert faults(fit(model(), GradWatch(strict="warning"), steps=steps)) == []


def test_a_healthy_run_prints_one_line(capsys):
    fit(Net())
    out, err = capsys.readouterr()
    assert out == ""
    assert re.fullmatch(r"GradWatch: no faults found in 30 steps \(4 of 4 tensors trained, loss \S+ to \S+\)\n", err)
