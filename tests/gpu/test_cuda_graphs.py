"""A CUDA graph writes each loss into the memory of the last, and frees that when a short batch needs a new graph.

Without a GPU the loss is only compiled, which keeps these tests running and proves nothing about the graphs.
"""

import math

import pytest
import support
import torch
from net import Net
from support import device, faults, fit
from torch.utils.data import DataLoader, TensorDataset

from lightning_gradwatch import watch

pytestmark = [pytest.mark.usual_kernels, pytest.mark.not_simulated("compiler")]
EPOCHS = 3


def ending_in_a_short_batch(rows):
    x = torch.randn(rows, 8)
    return DataLoader(TensorDataset(x, x[:, :1] + x[:, 1:2].sin()), batch_size=16)


@pytest.fixture
def loss_of():
    def loss_of(model, x, y):
        return (model(x) - y).square().mean()

    torch.compiler.reset()
    how = {"mode": "reduce-overhead"} if support.USES_A_GPU else {"backend": "aot_eager"}
    yield torch.compile(loss_of, dynamic=False, **how)
    torch.compiler.reset()


def test_the_loss_curve_of_a_plain_loop(loss_of):
    model, batches, losses = Net().to(device()), ending_in_a_short_batch(325), []
    optimizer = model.configure_optimizers()
    with watch(model) as watched:
        for x, y in [*batches] * EPOCHS:
            torch.compiler.cudagraph_mark_step_begin()
            optimizer.zero_grad()
            loss = loss_of(model, x.to(device()), y.to(device()))
            losses.append(loss.detach().clone())
            loss.backward()
            optimizer.step()
    assert faults(watched) == []
    assert [row["loss"] for row in watched.history] == pytest.approx(torch.stack(losses).tolist(), rel=1e-5)


@pytest.mark.parametrize(("factor", "checks"), [(1.0, []), (math.nan, ["validation_gap"])])
def test_a_loss_that_validation_returns(loss_of, factor, checks):
    class Graphed(Net):
        def training_step(self, batch):
            torch.compiler.cudagraph_mark_step_begin()
            return loss_of(self, *batch)

        def validation_step(self, batch, batch_idx):
            torch.compiler.cudagraph_mark_step_begin()
            return loss_of(self, batch[0], batch[1] * (factor if batch_idx == 1 else 1))

        def train_dataloader(self):
            return ending_in_a_short_batch(325)

        def val_dataloader(self):
            return ending_in_a_short_batch(85)

    assert [finding.check for finding in faults(fit(Graphed(), max_epochs=EPOCHS))] == checks
