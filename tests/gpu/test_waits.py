"""On an ordinary step the host never waits for the device. On CUDA, torch itself raises if it does.

torch does not count the wait for an event. Only the simulator notices one that leaves the device idle.
"""

import lightning as L
import pytest
import support
import torch
from net import Net
from support import device, fit, scaled
from torch.optim.optimizer import register_optimizer_step_pre_hook

from lightning_gradwatch import watch

pytestmark = [
    pytest.mark.skipif(device().type == "cpu", reason="the CPU has nothing to wait for"),
    pytest.mark.usual_kernels,
]
ORDINARY_STEPS = range(22, 37)


class Guard:
    """Makes a wait an error while `is_on` is true."""

    is_on = False

    def switch(self, is_on):
        was_on, self.is_on = self.is_on, is_on
        if support.USES_A_GPU:
            torch.cuda.set_sync_debug_mode("error" if is_on else "default")
        elif (waits := support.SIMULATOR.meter.take()[1]).total() and was_on:
            raise RuntimeError(f"called a synchronizing operation: {waits}")


@pytest.fixture
def guard():
    yield (guard := Guard())
    guard.is_on = False
    guard.switch(False)


class Guarded(Net):
    """The guard is on from when a batch is on the device until the step is over, and so around all callbacks."""

    def __init__(self, guard, *, fused=False):
        super().__init__()
        self.guard, self.fused, self.guarded_steps = guard, fused, 0

    def on_after_batch_transfer(self, batch, dataloader_idx):
        self.guard.switch(self.global_step in ORDINARY_STEPS)
        return batch

    def on_before_optimizer_step(self, optimizer):
        if self.trainer.scaler and not self.fused:  # the scaler is about to wait, to decide whether to skip the update
            self.guard.switch(False)

    def update_starts(self, *args):
        self.guard.switch(self.global_step in ORDINARY_STEPS)

    def on_train_batch_end(self, *args):
        self.guarded_steps += self.guard.is_on
        self.guard.switch(False)

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters(), lr=1e-2, fused=self.fused or None)


@pytest.mark.parametrize("fused", [False, True])
@pytest.mark.parametrize("has_scaler", [False, True])
def test_a_trainer(guard, has_scaler, fused):
    module = Guarded(guard, fused=fused)
    with register_optimizer_step_pre_hook(module.update_starts):  # it runs before the watcher's hook
        assert fit(module, steps=40, **(scaled(64.0) if has_scaler else {})).findings == []
    assert module.guarded_steps == len(ORDINARY_STEPS)


@pytest.mark.parametrize(("has_scaler", "fused"), [(False, None), (False, True), (True, True)])
def test_a_plain_loop(guard, has_scaler, fused):
    model = Net().to(device())
    batches = [[part.to(device()) for part in batch] for batch in model.train_dataloader()]
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-2, fused=fused)
    scaler = torch.amp.GradScaler(device().type, init_scale=64.0, enabled=has_scaler)
    with watch(model) as watched:
        for step, batch in enumerate(batches):
            guard.switch(step in ORDINARY_STEPS)
            optimizer.zero_grad()
            scaler.scale(model.training_step(batch)).backward()
            scaler.step(optimizer)
            scaler.update()
    assert (watched.findings, watched.verdict.colour) == ([], "green")


def test_the_guard_notices_a_callback_that_waits(guard):
    class Reading(L.Callback):
        def on_before_backward(self, trainer, module, loss):
            loss.item()

    with pytest.raises(RuntimeError, match="synchronizing"):
        support.trainer_for(Reading(), steps=40).fit(Guarded(guard))
