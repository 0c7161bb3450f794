"""Models that train as they should, although many look like a fault."""

import copy

import pytest
import torch
import torch.nn.functional as F
from faulty_models import Between, WithTerm
from lightning.pytorch.callbacks import ModelPruning, StochasticWeightAveraging
from net import Net
from support import Manual, TwoOptimizers, scripted
from torch import nn
from torch.utils.checkpoint import checkpoint

HEALTHY = []


def healthy(model=None, **options):
    if model is None:
        return lambda model: healthy(model, **options)
    HEALTHY.append(pytest.param(model, options, id=model.__name__))
    return model


class Through(Between):
    """Passes the encoder's output through the layer that `make` returns."""

    def __init__(self):
        super().__init__()
        self.layer = self.make()

    def change(self, h):
        return self.layer(h)


healthy(TwoOptimizers)


@healthy
class BlankInputs(Net):
    def forward(self, x):
        return super().forward(F.pad(x[:, :2], (0, 6)))


@healthy
class FewEmbeddingRows(Through):
    def make(self):
        return nn.Embedding(500, 32, max_norm=1.0, padding_idx=0)

    def change(self, h):
        return h + self.layer(torch.randint(5, (len(h),), device=h.device))


@healthy
class BiasBeforeBatchNorm(Through):
    def make(self):
        return nn.BatchNorm1d(32)


@healthy
class ZeroGate(Between):
    def __init__(self):
        super().__init__()
        self.down, self.up = nn.Linear(32, 2), nn.Linear(2, 32, bias=False)
        self.gate = nn.Parameter(torch.full((32,), 1e-6))
        nn.init.zeros_(self.up.weight)

    def change(self, h):
        return h + self.gate * self.up(self.down(h)) + self.up(self.down(h))


@healthy
class RareExpert(Through):
    def make(self):
        return nn.Linear(32, 32)

    def change(self, h):
        return self.layer(h) if self.global_step in (0, 9) else h


@healthy
class AnnealedTerm(Through):
    def make(self):
        return nn.Linear(32, 1)

    def change(self, h):
        return h + max(0, self.global_step - 15) / 100 * self.layer(h)


@healthy
class StraightThrough(Between):
    def change(self, h):
        return h + (h.sign() - h).detach()


@healthy
class HarmlessTerms(WithTerm):
    def term(self, h):
        self.log("size", h.abs().mean().item())
        return 3.0 + 0 * h.mean() + F.relu(h.abs().mean() - 100)


@healthy
class WarmUpAndDecay(Net):
    def configure_optimizers(self):
        optimizer = super().configure_optimizers()
        schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: max(0, min(step / 10, (38 - step) / 28)))
        return [optimizer], [{"scheduler": schedule, "interval": "step"}]


@healthy
class Teacher(Net):
    def __init__(self):
        super().__init__()
        self.teacher = copy.deepcopy(self.encoder)

    def training_step(self, batch):
        with torch.no_grad():
            target = self.teacher(batch[0])
        return super().training_step(batch) + F.mse_loss(self.encoder(batch[0]), target)

    @torch.no_grad()
    def on_train_batch_end(self, *args):
        for slow, fast in zip(self.teacher.parameters(), self.encoder.parameters(), strict=True):
            slow.lerp_(fast, 0.1)


@healthy
class TargetNetwork(Teacher):
    def on_train_batch_end(self, outputs, batch, batch_idx):
        if batch_idx % 15 == 14:
            self.teacher.load_state_dict(self.encoder.state_dict())


@healthy
class Constraints(Net):
    def on_train_batch_end(self, *args):
        self.head.weight.data.clamp_(-0.01, 0.01)
        self.encoder.weight.data = F.normalize(self.encoder.weight.data)


@healthy(steps=10, max_epochs=4)
class SwapAndRestore(Net):
    def on_train_epoch_end(self):
        backup = copy.deepcopy(self.state_dict())
        self.load_state_dict({name: torch.zeros_like(value) for name, value in backup.items()})
        self.load_state_dict(backup)


@healthy(steps=10, max_epochs=4)
class Pruned(Net):
    def configure_callbacks(self):
        return ModelPruning("l1_unstructured", amount=0.3)


@healthy(steps=6, max_epochs=9)
class LotteryTicket(Net):
    def configure_callbacks(self):
        return ModelPruning("l1_unstructured", amount=0.2, apply_pruning=lambda epoch: epoch in (3, 5, 7))


@healthy(steps=6, max_epochs=6)
class LotteryTicketResampled(Net):
    def configure_callbacks(self):
        return ModelPruning("l1_unstructured", amount=0.2, resample_parameters=True)


@healthy(steps=8, max_epochs=10)
class LotteryTicketFromTheModulesOwnHook(Net):
    """In the end, the units that keep a bias are no longer read."""

    def configure_callbacks(self):
        self.pruning = ModelPruning("l1_unstructured", amount=0.3, resample_parameters=True)
        return self.pruning

    def on_train_epoch_end(self):
        self.pruning.apply_lottery_ticket_hypothesis()


@healthy
class SmallGradientThatAdamMoves(Through):
    def make(self):
        return nn.Linear(32, 32)

    def change(self, h):
        return h + 1e-6 * self.layer(h)


@healthy
class BiasOfItsOwnBeforeBatchNorm(BiasBeforeBatchNorm):
    def __init__(self):
        super().__init__()
        self.offset = nn.Parameter(torch.zeros(32))

    def change(self, h):
        return self.layer(h.roll(1, 0) + h.flip(0).tanh() + self.offset)


@healthy
class ZeroTokenBeforeLayerNorm(Through):
    def make(self):
        self.token = nn.Parameter(torch.zeros(32))
        return nn.LayerNorm(32, eps=1e-12)

    def change(self, h):
        return h + self.layer(self.token)

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), lr=1e-3)


@healthy
class SlopeWithNothingToActOn(Through):
    def make(self):
        return nn.PReLU()

    def change(self, h):
        return self.layer(h + 20) - 20


@healthy
class ConstantBuffer(WithTerm):
    def __init__(self):
        super().__init__()
        self.register_buffer("zero", torch.tensor(0.0))

    def term(self, h):
        return self.zero.requires_grad_()


@healthy(max_epochs=3)
class HeldByAGradientOfNone(Net):
    def on_after_backward(self):
        self.head.weight.grad = None


@healthy
class AnOptimizerForEachParameter(Manual):
    def __init__(self):
        super().__init__()
        self.encoder = nn.Sequential(self.encoder, *(nn.LayerNorm(32) for _ in range(8)))
        self.own = [torch.optim.Adam([param]) for param in self.parameters()]

    def training_step(self, batch):
        self.zero_grad()
        self.loss(batch).backward()
        for optimizer in self.own:
            optimizer.step()

    def configure_optimizers(self):
        return self.own[0]


@healthy(steps=10, max_epochs=4)
class Averaged(BiasBeforeBatchNorm):
    def configure_callbacks(self):
        return StochasticWeightAveraging(1e-2, swa_epoch_start=2)


@healthy
class StagedUnfreezing(Net):
    def configure_optimizers(self):
        self.encoder.requires_grad_(False)
        return torch.optim.Adam(self.head.parameters())

    def on_train_batch_start(self, batch, batch_idx):
        if batch_idx == 12:
            self.trainer.optimizers[0].add_param_group({"params": self.encoder.requires_grad_().parameters()})


@healthy
class SharpnessAware(Manual):
    def training_step(self, batch):
        self.zero_grad()
        self.manual_backward(self.loss(batch))
        offsets = [0.01 * param.grad.sign() for param in self.parameters()]
        self.shift(offsets, 1)
        self.zero_grad()
        self.manual_backward(self.loss(batch))
        self.shift(offsets, -1)
        self.optimizers().step()

    @torch.no_grad()
    def shift(self, offsets, sign):
        for param, offset in zip(self.parameters(), offsets, strict=True):
            param.add_(offset, alpha=sign)


@healthy
class AccumulatedByHand(Manual):
    def training_step(self, batch, batch_idx):
        self.manual_backward(self.loss(batch))
        if batch_idx % 4 == 3:
            self.optimizers().step()
            self.optimizers().zero_grad()


@healthy
class RawCalls(Manual):
    def training_step(self, batch):
        optimizer = self.optimizers(use_pl_optimizer=False)
        optimizer.zero_grad()
        self.loss(batch).backward()
        optimizer.step()


@healthy
class OptimizerOfALibrary(Manual):
    def training_step(self, batch):
        self.own = getattr(self, "own", None) or torch.optim.SGD(self.parameters(), lr=0.01)
        self.own.zero_grad()
        self.loss(batch).backward()
        self.own.step()

    def configure_optimizers(self):
        return None


@healthy
class OwnOptimizerStep(Net):
    def optimizer_step(self, epoch, batch_idx, optimizer, closure):
        closure()
        optimizer.optimizer.step()


@healthy
class Lbfgs(Net):
    def configure_optimizers(self):
        return torch.optim.LBFGS(self.parameters(), lr=0.1, max_iter=4, line_search_fn="strong_wolfe")


@healthy
class SkippedBatches(Net):
    def training_step(self, batch, batch_idx):
        return super().training_step(batch) if batch_idx % 7 > 2 else None


@healthy
class AssignedGradient(Between):
    def change(self, h):
        return h.detach()

    def on_before_optimizer_step(self, optimizer):
        for param in self.encoder.parameters():
            param.grad = torch.randn_like(param) / 100


@healthy
class CleanedGradients(Net):
    def training_step(self, batch, batch_idx):
        return super().training_step(batch) * (torch.nan if batch_idx == 8 else 1)

    def on_before_optimizer_step(self, optimizer):
        for param in self.parameters():
            param.grad.nan_to_num_()


@healthy
class Checkpointed(Through):
    def make(self):
        return nn.Sequential(nn.Linear(32, 32), nn.Dropout(0.1))

    def change(self, h):
        return checkpoint(self.layer, checkpoint(self.layer, h, use_reentrant=True), use_reentrant=False)


@healthy
class Scripted(Through):
    def make(self):
        return scripted(nn.Sequential(nn.Linear(32, 32), nn.BatchNorm1d(32)))


@healthy
class Lazy(Through):
    def make(self):
        return nn.LazyLinear(32)


@healthy
class FrozenTransformerOnItsFastPath(Net):
    not_simulated = "nested tensors"

    def __init__(self):
        super().__init__()
        layer = nn.TransformerEncoderLayer(4, 2, 8, batch_first=True)
        self.context = nn.TransformerEncoder(layer, 1).eval().requires_grad_(False)

    def forward(self, x):
        padding = torch.tensor([False, True], device=x.device).expand(len(x), 2)
        return super().forward(F.pad(self.context(x.view(-1, 2, 4), src_key_padding_mask=padding).flatten(1), (0, 0)))


@healthy(max_epochs=8)
class ConvergesAboveZero(Net):
    def __init__(self):
        super().__init__()
        self.encoder, self.head, self.data = nn.Identity(), nn.Linear(8, 1), (torch.randn(64, 8), torch.randn(64, 1))

    def training_step(self, batch):
        return F.mse_loss(self.head(self.data[0].to(self.device)), self.data[1].to(self.device))

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.3)


@healthy(max_epochs=3)
class TinyUnits(Net):
    def training_step(self, batch):
        return 1e-12 * super().training_step(batch)

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), lr=1e-2, eps=1e-20)
