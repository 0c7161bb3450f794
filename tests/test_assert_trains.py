import os

import pytest
import torch
from common_mistakes import CastAfterWrapping
from faulty_models import TermRebuilt
from healthy_models import RawCalls
from net import Net
from support import Cut, TwoOptimizers, digest
from torch.utils.data import DataLoader

from lightning_gradwatch.testing import assert_trains


@pytest.mark.parametrize("model", [Net, TwoOptimizers, RawCalls])
def test_a_healthy_module_passes_and_is_left_alone(model, capsys):
    module = model()
    before = digest(module)
    assert assert_trains(module, module.train_dataloader(), steps=50) == []
    assert (digest(module), os.listdir(), capsys.readouterr().out) == (before, [], "")


def test_it_runs_the_steps_that_it_is_asked_to():
    steps = []

    class Counting(TwoOptimizers):
        def on_train_batch_end(self, *args):
            steps.append(1)

    assert_trains(Counting(), DataLoader([(torch.randn(8), torch.randn(1))] * 3), steps=7)
    assert len(steps) == 7


@pytest.mark.parametrize(
    ("model", "says"),
    [(Cut, "encoder gets no gradient"), (TermRebuilt, "detached_loss"), (CastAfterWrapping, "contrast")],
)
def test_a_fault_fails_the_test(model, says):
    with pytest.raises(AssertionError, match=says):
        assert_trains(model(), steps=5)


def test_options_narrow_what_fails():
    assert [finding.check for finding in assert_trains(TermRebuilt(), strict=True)] == ["detached_loss"]
    assert assert_trains(Cut(), ignore="encoder") == []


def test_a_module_that_does_nothing_fails():
    class Idle(Net):
        def __init__(self):
            super().__init__()
            self.automatic_optimization = False

    with pytest.raises(AssertionError, match="no optimizer step"):
        assert_trains(Idle())


def test_the_modules_own_error_is_not_hidden():
    with pytest.raises(RuntimeError, match="shapes cannot be multiplied"):
        assert_trains(Net(), DataLoader([(torch.ones(3), torch.ones(1))]))
