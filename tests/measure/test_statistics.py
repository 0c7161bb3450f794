import math

import numpy as np
import pytest
import torch
from net import Net
from support import MemoryLogger, device, fit, trainer_for
from torch import nn

from lightning_gradwatch import GradStatsMonitor, GradWatch, watch


def as_array(tensor):
    tensor = tensor.detach().cpu().to_dense()
    return tensor.to(torch.complex128 if tensor.is_complex() else torch.float64).numpy().ravel().copy()


def reference(grad, before, after):
    size, magnitudes = max(1, grad.size), np.abs(grad)
    return {
        "norm": np.linalg.norm(grad),
        "rms": np.linalg.norm(grad) / math.sqrt(size),
        "mean": grad.real.sum() / size,
        "max_abs": magnitudes.max(initial=0),
        "zero_fraction": (magnitudes == 0).sum() / size,
        "weight_norm": np.linalg.norm(before),
        "update_ratio": np.linalg.norm(after - before) / np.linalg.norm(before) if grad.size else math.nan,
    }


def some_zeros(*shape, scale=1.0, dtype=torch.float32):
    return (
        torch.randn(shape, dtype=torch.complex64 if dtype.is_complex else torch.float32)
        * (torch.rand(shape) > 0.3)
        * scale
    ).to(dtype)


GRADIENTS = {
    "plain": lambda: some_zeros(7, 5),
    "scalar": lambda: torch.tensor(-2.0),
    "empty": lambda: torch.zeros(0, 4),
    "large": lambda: some_zeros(600, 700),
    "half": lambda: some_zeros(50, 50, scale=5e3, dtype=torch.float16),
    "bfloat16": lambda: some_zeros(50, 50, dtype=torch.bfloat16),
    "double": lambda: some_zeros(9, dtype=torch.float64),
    "complex": lambda: some_zeros(4, 3, dtype=torch.complex64),
    "underflowing": lambda: some_zeros(20, scale=1e-30),
    "overflowing": lambda: some_zeros(20, scale=1e25),
    "transposed": lambda: some_zeros(6, 9).T,
    "channels_last": lambda: some_zeros(2, 3, 4, 4).to(memory_format=torch.channels_last),
    "sparse": lambda: torch.sparse_coo_tensor([[1, 1, 4]], torch.randn(3, 5), (8, 5)),
}


@pytest.mark.parametrize("kind", GRADIENTS)
def test_against_float64(kind):
    if device().type != "cpu" and kind in ("double", "sparse"):
        pytest.skip("the simulated accelerator lacks these")
    grad = GRADIENTS[kind]().to(device())
    param = nn.Parameter(torch.randn_like(grad.to_dense()))
    model, before = nn.ParameterDict({"p": param}), as_array(param)
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-4 if kind == "half" else 0.1)
    with watch(model, optimizer, verbose=False) as watched:
        param.grad = grad
        optimizer.step()
    expected, stats = reference(as_array(grad), before, as_array(param)), dict(watched.stats["p"])
    ratio = pytest.approx(expected.pop("update_ratio"), rel=0.05 if kind == "large" else 1e-5, nan_ok=True)
    assert stats.pop("update_ratio") == ratio
    assert stats == pytest.approx(expected, rel=1e-6 if device().type == "cpu" else 1e-5, abs=0)
    assert not any(finding.check in ("nonfinite_grad", "zero_grad") for finding in watched.findings)


class Recording(Net):
    """Has a lazy layer and a tied weight, and keeps what its last step saw."""

    def __init__(self):
        super().__init__()
        self.lazy, self.first, self.second = nn.LazyLinear(8), nn.Linear(8, 8), nn.Linear(8, 8)
        self.second.weight = self.first.weight

    def forward(self, x):
        return super().forward(self.second(self.first(self.lazy(x))))

    def on_before_optimizer_step(self, optimizer):
        self.seen = {name: (as_array(param.grad), as_array(param)) for name, param in self.named_parameters()}

    def expected(self, prefix):
        rows = [
            (*self.seen[name], as_array(param)) for name, param in self.named_parameters() if name.startswith(prefix)
        ]
        return reference(*map(np.concatenate, zip(*rows, strict=True)))


@pytest.mark.parametrize("options", [{}, {"accumulate_grad_batches": 4}, {"gradient_clip_val": 1e-3}], ids=str)
def test_parameters_layers_and_total(options):
    module, logger = Recording(), MemoryLogger()
    stats = fit(module, GradWatch(detail="parameter"), steps=10, logger=logger, **options).stats
    assert list(stats) == [name for name, _ in module.named_parameters()]
    assert stats["second.weight"] == stats["first.weight"]
    for name in stats:
        assert dict(stats[name]) == pytest.approx(module.expected(name), rel=1e-5)
    last = logger.rows[-1][1]
    for template, prefix in (("{}", ""), ("layers/{}/lazy", "lazy."), ("params/{}/head.bias", "head.bias")):
        for stat, value in module.expected(prefix).items():
            key = stat if stat in ("weight_norm", "update_ratio") else f"grad_{stat}"
            assert last["gradwatch/" + template.format(key)] == pytest.approx(value, rel=1e-5)


def test_epoch_summary_covers_every_step():
    norms = []

    class Noting(Net):
        def on_before_optimizer_step(self, optimizer):
            norms.append(math.hypot(*(param.grad.norm().item() for param in self.parameters())))

    logger = MemoryLogger()
    trainer_for(GradStatsMonitor(), steps=12, max_epochs=2, logger=logger).fit(Noting())
    for name, reduce in (("mean", np.mean), ("min", min), ("max", max)):
        expected = {11: reduce(norms[:12]), 23: reduce(norms[12:])}
        assert logger.curve(f"gradwatch/epoch/grad_norm_{name}") == pytest.approx(expected, rel=1e-5)
