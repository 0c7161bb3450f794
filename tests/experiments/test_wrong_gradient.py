import ctypes

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from net import Net
from support import diagnosed
from torch import nn
from torch.utils.checkpoint import checkpoint


def function(name, forward, slope):
    def run(ctx, x):
        ctx.save_for_backward(x)
        return forward(x)

    def backward(ctx, gradient):
        return gradient * slope(ctx.saved_tensors[0])

    methods = {"forward": staticmethod(run), "backward": staticmethod(backward)}
    return type(name, (torch.autograd.Function,), methods).apply


right_sine = function("Right", torch.sin, torch.cos)
wrong_leak = function("Wrong", lambda x: torch.where(x > 0, x, 0.3 * x), lambda x: (x > 0).to(x))


class Through(Net):
    def __init__(self, first, second=torch.tanh):
        super().__init__()
        self.first, self.second, self.middle = first, second, nn.Linear(32, 32)

    def forward(self, x):
        return self.head(self.second(self.middle(self.first(self.encoder(x)))))


@pytest.mark.parametrize(
    ("functions", "layers"),
    [((wrong_leak, right_sine), {"encoder"}), ((right_sine, wrong_leak), {"encoder", "middle"})],
)
def test_the_wrong_one_of_two_functions_is_named(functions, layers):
    (finding,), _ = diagnosed(Through(*functions))
    assert (finding.check, "`Wrong`" in finding.cause) == ("wrong_gradient", True)
    assert {name.partition(".")[0] for name in finding.params} == layers
    assert "self.first(" in finding.location.source


def by_item(x):
    return x.tanh() / x.std().item()


def by_numpy(x):
    return x.tanh() + torch.from_numpy(np.sin(x.detach().numpy()))


@pytest.mark.parametrize(("trip", "name"), [(by_item, "`item`"), (by_numpy, "`numpy`")])
def test_a_value_that_leaves_torch_and_comes_back(trip, name):
    (finding,), _ = diagnosed(Through(trip), ignore="batch_mixing")
    assert (finding.check, name in finding.cause) == ("wrong_gradient", True)
    assert (finding.params, finding.location.function) == (("encoder.weight", "encoder.bias"), trip.__name__)


def without_gradients(x):
    with torch.no_grad():
        scale = x.numpy().std()
    return x / scale


def with_a_hook(x):
    x.register_hook(lambda gradient: 0.5 * gradient)
    return x.tanh()


MEANT = {
    "right": right_sine,
    "stop_gradient": lambda x: x / x.detach().std(),
    "detached_item": lambda x: x / x.detach().std().item(),
    "no_grad": without_gradients,
    "straight_through": lambda x: x + (x.round() - x).detach(),
    "step": function("Step", lambda x: torch.where(x > 0, 1.0, -1.0), torch.ones_like),
    "quantiser": function("Quantise", lambda x: (8 * x / x.max()).round() * x.max() / 8, torch.ones_like),
    "view": function("Scale", lambda x: x.view_as(x), lambda x: 0.5),
    "identity": function("Scale", lambda x: x, lambda x: 0.5),
    "hook": with_a_hook,
    "gumbel": lambda x: F.gumbel_softmax(3 * x, hard=True),
    "kink": F.relu,
    "half_precision": lambda x: x.bfloat16().tanh().float(),
    "maximum": lambda x: x - x.max(1, keepdim=True)[0],
    "dropout": lambda x: F.dropout(x, 0.2),
    "checkpoint": lambda x: checkpoint(torch.tanh, x, use_reentrant=True),
}


@pytest.mark.parametrize("name", MEANT)
def test_what_is_meant_passes(name):
    found, lines = diagnosed(Through(MEANT[name]), ignore="batch_mixing")
    assert (found, lines["wrong_gradient"][:6]) == ([], "passed"), lines


def test_a_weight_of_the_loss_may_come_from_item():
    class Balanced(Net):
        def training_step(self, batch):
            loss = super().training_step(batch)
            return loss / (1 + loss.item())

    assert diagnosed(Balanced())[0] == []


@pytest.mark.parametrize("blank", [torch.zeros_like, torch.empty_like])
@pytest.mark.parametrize("is_right", [True, False])
def test_a_kernel_that_writes_through_a_pointer(is_right, blank):
    def sine(x):  # as Triton does it
        result = blank(x := x.contiguous())
        with torch._C.DisableTorchFunction():
            values = x.sin()
            ctypes.memmove(result.data_ptr(), values.data_ptr(), values.nbytes)
        return result

    kernel = function("Kernel", sine, torch.cos if is_right else torch.sin)
    line = diagnosed(Through(kernel))[1]["wrong_gradient"]
    assert line == ("passed: 6 tensors agree with finite differences" if is_right else "failed")
