"""Random models with one planted fault or none, against an oracle that copies everything on every step."""

import lightning as L
import pytest
import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from support import digest, faults, fit, trainer_for
from torch import nn

OPTIMIZERS = {
    "sgd": lambda params: torch.optim.SGD(params, lr=0.05),
    "nesterov": lambda params: torch.optim.SGD(params, lr=0.02, momentum=0.9, nesterov=True, foreach=True),
    "adam": lambda params: torch.optim.Adam(params, lr=0.02),
    "fused": lambda params: torch.optim.Adam(params, lr=0.02, fused=True),
    "rmsprop": lambda params: torch.optim.RMSprop(params, lr=0.003),
}
EXPECTED = {
    "detach": "no_grad",
    "skip": "no_grad",
    "round": "zero_grad",
    "leave_out": "not_optimized",
    "freeze": None,
    None: None,
}


class RandomModel(L.LightningModule):
    def __init__(self, blocks, optimizer, fault, at):
        super().__init__()
        self.plan, self.optimizer, self.fault, self.at = blocks, optimizer, fault, at % len(blocks)
        self.blocks = nn.ModuleList(
            nn.Sequential(nn.Linear(6, 6, bias=bias), activation(), nn.LayerNorm(6) if norm else nn.Identity())
            for bias, activation, norm, _ in blocks
        )
        self.head = nn.Linear(6, 1)
        self.blocks[self.at].requires_grad_(fault != "freeze")

    def training_step(self, batch):
        x = batch
        for position, (block, (*_, residual)) in enumerate(zip(self.blocks, self.plan, strict=True)):
            fault = self.fault if position == self.at else None
            if fault != "skip":
                h = {"detach": torch.detach, "round": torch.round}.get(fault, lambda h: h)(4 * block(x)) / 4
                x = x + h if residual else h
        return (self.head(x)[:, 0] - batch[:, 0]).square().mean()

    def configure_optimizers(self):
        left_out = f"blocks.{self.at}." if self.fault == "leave_out" else "nothing"
        return OPTIMIZERS[self.optimizer]([p for name, p in self.named_parameters() if not name.startswith(left_out)])

    def train_dataloader(self):
        return torch.utils.data.DataLoader(torch.randn(44 * 8, 6), batch_size=8)


class Oracle(L.Callback):
    def __init__(self):
        self.grads, self.weights = [], []

    def on_before_optimizer_step(self, trainer, module, optimizer):
        named = [(name, param) for name, param in module.named_parameters() if param.requires_grad]
        self.grads.append({name: None if p.grad is None else p.grad.double().clone() for name, p in named})
        self.weights.append({name: p.detach().clone() for name, p in named})

    def symptoms(self):
        found = {}
        for name in self.grads[0]:
            grads = [step[name] for step in self.grads]
            if all(grad is None for grad in grads):
                found[name] = "no_grad"
            elif not any(grad.any() for grad in grads):
                found[name] = "zero_grad"
            elif self.weights[0][name].equal(self.weights[-1][name]):
                found[name] = "not_optimized"
        return found


block = st.tuples(
    st.booleans(), st.sampled_from([nn.Tanh, nn.GELU, nn.SiLU, nn.Identity]), st.booleans(), st.booleans()
)


@settings(max_examples=60, derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck))
@given(
    model=st.tuples(
        st.lists(block, min_size=1, max_size=4),
        st.sampled_from(list(OPTIMIZERS)),
        st.sampled_from(list(EXPECTED)),
        st.integers(0, 3),
    ),
    precision=st.sampled_from(["32-true", "64-true", "bf16-mixed"]),
    accumulate=st.integers(1, 2),
    seed=st.integers(0, 1000),
)
def test_against_the_oracle(model, precision, accumulate, seed):
    options = {"precision": precision, "accumulate_grad_batches": accumulate, "steps": 22 * accumulate}
    torch.manual_seed(seed)
    trainer_for(oracle := Oracle(), **options).fit(plain := RandomModel(*model))
    unwatched = digest(plain)
    torch.manual_seed(seed)
    watch = fit(module := RandomModel(*model), **options)

    assert digest(module) == unwatched
    assert set(oracle.symptoms().values()) == {EXPECTED[model[2]]} - {None}
    assert {name: finding.check for finding in faults(watch) for name in finding.params} == oracle.symptoms()
    for name, stats in watch.stats.items():
        grad = oracle.grads[-1][name]
        assert stats.norm == pytest.approx(0 if grad is None else grad.norm().item(), rel=1e-6)
