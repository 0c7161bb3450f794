"""What several checks do alike."""

import pytest
import torch
import torch.nn.functional as F
from faulty_models import Between
from learning_models import MISUSES, Scoring, Tuned
from net import Net
from support import faults, fit, only_fault
from torch import nn

from lightning_gradwatch import Finding, GradWatch, watch
from lightning_gradwatch.testing import assert_trains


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


def test_since_is_the_step_on_which_the_symptom_began():
    class CutLater(Between):
        def change(self, h):
            return h.detach() if self.global_step >= 13 else h

    finding = only_fault(fit(CutLater()))
    assert finding.since == 13 < finding.step
    assert "  since step 13" in str(finding).splitlines()
    assert Finding.from_dict(finding.to_dict()) == finding
