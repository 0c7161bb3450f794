"""The fits that `make test-gpu` times can run. Their times belong to the benchmark."""

from functools import partial

import pytest
import torch
import whole_fit
from support import device

pytestmark = pytest.mark.not_simulated("name that a Trainer takes")


@pytest.mark.parametrize("setup", ["CSV", "watch"])
def test_a_small_gpt2_trains_alike_unwatched_watched_and_strict(setup):
    pytest.importorskip("transformers")
    nets = []

    def build():
        nets.append(whole_fit.Gpt2(n_layer=1, n_head=2, n_embd=16, vocab_size=1000))
        return nets[-1]

    data = partial(whole_fit.counting, length=8, vocabulary=1000)
    task = whole_fit.TASKS["gpt2"]._replace(build=build, data=data, epochs=1, steps_in_an_epoch=5)
    whole_fit.best_seconds(task, setup, ["GradWatch", "strict"], device().type, rounds=1)
    unwatched, *watched = (torch.nn.utils.parameters_to_vector(net.parameters()) for net in nets)
    assert [torch.allclose(weights, unwatched, atol=1e-5) for weights in watched] == [True, True]
