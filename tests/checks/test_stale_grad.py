"""Faults that `stale_grad` must find, and look-alikes that it must leave alone."""

import pytest
import torch
from support import Manual, faults, fit


@pytest.mark.parametrize("clears", [False, True])
def test_a_closure_must_clear_its_gradients(clears):
    class Lbfgs(Manual):
        def training_step(self, batch):
            def closure():
                if clears:
                    self.zero_grad()
                self.manual_backward(loss := self.loss(batch))
                return loss

            self.zero_grad()
            self.optimizers().step(closure=closure)

        def configure_optimizers(self):
            return torch.optim.LBFGS(self.parameters(), lr=0.01, max_iter=3)

    found = faults(fit(Lbfgs(), steps=4))
    assert [(f.check, "closure" in f.help, f.since) for f in found[:1]] == ([] if clears else [("stale_grad", True, 0)])
