"""`diagnose` raises no alarm over TF32, cuDNN, fused attention or a Triton kernel, none of which repeats exactly."""

import lightning as L
import pytest
import support
import torch
import torch.nn.functional as F
from support import diagnosed, on_the_device
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

pytestmark = [pytest.mark.usual_kernels, pytest.mark.not_simulated("place in a trial's Trainer")]
TOKENS = 20


@pytest.fixture(autouse=True)
def tf32():
    torch.set_float32_matmul_precision("high")
    yield
    torch.set_float32_matmul_precision("highest")


class Learner(L.LightningModule):
    def training_step(self, batch):
        return F.cross_entropy(self(batch[0]).flatten(0, -2), batch[1].flatten())

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), 3e-3)


class Convolutional(Learner):
    def __init__(self):
        super().__init__()
        blocks = [(nn.Conv2d(inputs, 32, 3, padding=1), nn.BatchNorm2d(32), nn.ReLU()) for inputs in (3, 32)]
        self.body, self.head = nn.Sequential(*blocks[0], *blocks[1]), nn.Linear(32, 3)

    def forward(self, images):
        return self.head(self.body(images).mean((2, 3)))

    def train_dataloader(self):
        labels = torch.randint(3, (640,), generator=(generator := torch.Generator().manual_seed(0)))
        images = torch.randn(640, 3, 8, 8, generator=generator) + F.one_hot(labels)[..., None, None]
        return DataLoader(TensorDataset(images, labels), batch_size=16)


class LanguageModel(Learner):
    def __init__(self):
        super().__init__()
        self.embedding, self.head = nn.Embedding(TOKENS, 64), nn.Linear(64, TOKENS)

    def forward(self, tokens):
        return self.head(self.mix(self.embedding(tokens)))

    def train_dataloader(self):
        text = torch.randint(1, 3, (640, 17), generator=torch.Generator().manual_seed(0)).cumsum(1) % TOKENS
        return DataLoader(TensorDataset(text[:, :-1], text[:, 1:]), batch_size=16)


class Recurrent(LanguageModel):
    def __init__(self):
        super().__init__()
        self.lstm = nn.LSTM(64, 64, num_layers=2, batch_first=True)

    def mix(self, x):
        return self.lstm(x)[0]


class Attending(LanguageModel):
    def __init__(self, is_causal=True):
        super().__init__()
        self.projections, self.is_causal = nn.ModuleList(nn.Linear(64, 3 * 64) for _ in range(2)), is_causal

    def mix(self, x):
        for projection in self.projections:
            heads = projection(F.layer_norm(x, (64,))).unflatten(2, (3, 2, 32)).permute(2, 0, 3, 1, 4)
            x = x + F.scaled_dot_product_attention(*heads, is_causal=self.is_causal).transpose(1, 2).flatten(2)
        return x


def outcome(build):
    """The checks that report a fault, and the experiments that have passed."""
    found, lines = diagnosed(build, trainer_options=on_the_device())
    return [finding.check for finding in found], {name for name in lines if lines[name].startswith("passed")}


@pytest.mark.parametrize("build", [Convolutional, Recurrent, Attending])
def test_a_healthy_model_passes(build):
    checks, passed = outcome(build)
    assert checks == []
    assert passed >= {"batch_mixing", "update_size", "wrong_gradient", "resume_mismatch"}
    assert "label_leak" in passed or build is Convolutional


def test_attention_to_later_tokens_is_still_found():
    assert "label_leak" in outcome(lambda: Attending(is_causal=False))[0]


@pytest.mark.parametrize("is_right", [True, False])
def test_a_triton_kernel(is_right, monkeypatch):
    if not support.USES_A_GPU:
        monkeypatch.setenv("TRITON_INTERPRET", "1")  # which runs the kernels on the CPU
    pytest.importorskip("triton")
    from triton_silu import silu

    class Fused(Learner):
        train_dataloader = Convolutional.train_dataloader

        def __init__(self):
            super().__init__()
            self.encoder, self.head = nn.Linear(192, 32), nn.Linear(32, 3)

        def forward(self, images):
            return self.head(silu(self.encoder(images.flatten(1)), is_right))

    checks, passed = outcome(Fused)
    assert (checks, "wrong_gradient" in passed) == ([] if is_right else ["wrong_gradient"], is_right)
