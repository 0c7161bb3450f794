"""One fault each. `# here` marks the line that the finding must give."""

import copy
import math

import torch
import torch.nn.functional as F
from net import Net
from support import Manual, TwoOptimizers
from torch import nn
from torch.utils.checkpoint import checkpoint

FAULTS = []


def fault(check, subject, says="", *, onset=None, **trainer_options):
    def register(model):
        FAULTS.append((model, check, subject, says, onset, trainer_options))
        return model

    return register


class Between(Net):
    """Does something to the encoder's output."""

    def forward(self, x):
        return self.head(self.change(self.encoder(x)))


class WithTerm(Net):
    def training_step(self, batch):
        return super().training_step(batch) + self.term(self.encoder(batch[0]))


@fault("no_grad", "encoder", "`.data`", onset=0)
class Data(Between):
    def change(self, h):
        return h.data  # here


@fault("no_grad", "encoder", "`detach`", onset=0)
class ThroughNumpy(Between):
    def change(self, h):
        return torch.from_numpy(h.detach().cpu().numpy() * 2).to(h.device)  # here


@fault("no_grad", "encoder", "plain value", onset=0)
class ThroughList(Between):
    def change(self, h):
        return torch.tensor(h.tolist(), device=h.device)  # here


@fault("no_grad", "encoder", "new tensor", onset=0)
class Rewrapped(Between):
    def change(self, h):
        return torch.tensor(h)  # here


@fault("no_grad", "encoder", "comparison", onset=0)
class Comparison(Between):
    def change(self, h):
        return (h > 0).float()  # here


@fault("no_grad", "encoder", "`argmax`", onset=0)
class Argmax(Between):
    def change(self, h):
        return F.one_hot(h.argmax(1), 32).float()  # here


@fault("no_grad", "encoder", "switched off", onset=0)
class GradientsOff(Net):
    def forward(self, x):
        with torch.no_grad():  # here
            h = self.encoder(x)
        return self.head(h)


@fault("no_grad", "encoder", "reentrant", onset=0)
class Reentrant(Net):
    def forward(self, x):
        return self.head(checkpoint(self.encoder, x, use_reentrant=True))  # here


@fault("no_grad", "encoder", "never reaches the loss", onset=0)
class ResultDropped(Net):
    def forward(self, x):
        self.encoder(x)  # here
        return self.head(x.repeat(1, 4))


@fault("no_grad", "encoder", "never called")
class NotCalled(Net):
    def forward(self, x):
        return self.head(x.repeat(1, 4))


@fault("no_grad", "encoder", "`detach`", onset=13)
class CutLater(Between):
    def change(self, h):
        return h.detach() if self.global_step >= 13 else h  # here


@fault("no_grad", "encoder", "`detach`", onset=0, accumulate_grad_batches=5)
class CutUnderAccumulation(Between):
    def change(self, h):
        return h.detach()  # here


@fault("no_grad", "scale", "plain value", onset=0)
class ThroughMath(Between):
    def __init__(self):
        super().__init__()
        self.scale = nn.Parameter(torch.tensor(0.3))

    def change(self, h):
        scale = math.exp(self.scale)  # here
        return scale * h


@fault("no_grad", "encoder", "returns no gradient", onset=0)
class FunctionReturnsNone(Between):
    class Opaque(torch.autograd.Function):
        forward = staticmethod(lambda context, h: h * 2)
        backward = staticmethod(lambda context, grad: None)

    def change(self, h):
        return self.Opaque.apply(h)  # here


@fault("no_grad", "head", "requires_grad=False", onset=0)
class NothingToTrain(TwoOptimizers):
    def training_step(self, batch):
        for optimizer in self.optimizers():
            self.toggle_optimizer(optimizer)
            optimizer.zero_grad()
            self.manual_backward(self.loss([batch[0].requires_grad_(), batch[1]]))
            optimizer.step()


@fault("zero_grad", "encoder", "a single value", onset=0)
class SoftmaxOverOne(Between):
    def change(self, h):
        return h[..., None].softmax(-1)[..., 0]  # here


@fault("zero_grad", "encoder", "where it is flat")
class Clamped(Between):
    def change(self, h):
        return h.clamp(50, 60) / 50  # here


@fault("zero_grad", "encoder", "factor of 0")
class TimesZero(Between):
    def change(self, h):
        return 0 * h + 1  # here


@fault("zero_grad", "encoder", "cancel", onset=0)
class Cancelling(Between):
    def change(self, h):
        return 1 + h * 2 - 2 * h  # here


@fault("zero_grad", "down", "both zero", onset=0)
class Deadlock(Between):
    def __init__(self):
        super().__init__()
        self.down, self.up = nn.Parameter(torch.zeros(32, 2)), nn.Parameter(torch.zeros(2, 32))

    def change(self, h):
        return h + h @ self.down @ self.up  # here


@fault("vanishing_grad", "encoder", "`tanh`")
class Saturated(Between):
    not_simulated = "float64 when it plays MPS"

    def change(self, h):
        return torch.tanh(h.double() / 100 + 12).float()  # here


@fault("vanishing_grad", "encoder", "does not depend")
class NormOfOneValue(Net):
    only_on_the_cpu = "it needs the rounding noise of that kernel"

    def __init__(self):
        super().__init__()
        self.norm = nn.LayerNorm(1)

    def forward(self, x):
        return self.norm(super().forward(x))  # here


@fault("vanishing_grad", "shift", "rounding noise")
class NoiseThatAdamMoves(Between):
    def __init__(self):
        super().__init__()
        self.shift = nn.Linear(4, 32, bias=False)

    def change(self, h):
        shifted = h + self.shift(h.new_ones(len(h), 4))  # here
        return F.batch_norm(shifted, None, None, training=True)


@fault("zero_grad", "side", "factor of 0")
class SpectralNormTimesZero(Between):
    def __init__(self):
        super().__init__()
        self.side = nn.utils.spectral_norm(nn.Linear(32, 32, bias=False))

    def change(self, h):
        return h + 0 * self.side(h)  # here


@fault("exploding_grad", "encoder", "`exp`")
class RunsAwayDownwards(WithTerm):
    def term(self, h):
        return -(5 * h).exp().mean() / 100  # here


@fault("dead_units", "encoder", "unread")
class MostUnitsUnread(Between):
    def change(self, h):
        return h[:, :4].repeat(1, 8)  # here


@fault("nonfinite_grad", "encoder", "forward pass", onset=17)
class LogOfNegative(Between):
    def change(self, h):
        return F.dropout(torch.sqrt(h + (100 if self.global_step != 17 else 0)) / 10, 0.1)  # here


@fault("nonfinite_grad", "encoder", "forward pass", onset=9)
class WhereTrap(WithTerm):
    def term(self, h):
        root = (h + 100 * (self.global_step != 9)).sqrt()  # here
        return torch.where(h > 0, root, 0).mean() / 100


@fault("nonfinite_grad", "encoder", "the data", onset=7, accumulate_grad_batches=3)
class NanInData(Net):
    def on_before_batch_transfer(self, batch, dataloader_idx):
        self.seen = getattr(self, "seen", 0) + 1
        return batch[0], batch[1] * (math.nan if self.seen == 23 else 1)

    def training_step(self, batch):
        return ((self(batch[0]) - batch[1]) ** 2).nanmean()  # here


@fault("nonfinite_grad", "encoder", "optimizer's update", onset=0, precision="16-true")
class HalfPrecisionAdam(Between):
    def change(self, h):
        return h / 1000


@fault("detached_loss", "", "new tensor", onset=0)
class TermRebuilt(WithTerm):
    def term(self, h):
        return torch.tensor([h.abs().mean(), h.std()]).sum()  # here


@fault("detached_loss", "", "whatever its input", onset=0)
class TermWithoutSlope(WithTerm):
    def term(self, h):
        return h.sign().abs().mean()  # here


@fault("detached_loss", "", "`detach`", onset=11)
class TermAddedLater(Net):
    def training_step(self, batch):
        loss = super().training_step(batch)
        return loss if self.global_step < 11 else loss + self.head.weight.norm().detach()  # here


@fault("grad_erased", "head", "before the optimizer's step", onset=0)
class ClearedBetweenTwoSteps(TwoOptimizers):
    def training_step(self, batch):
        first, second = self.optimizers()
        self.manual_backward(self.loss(batch))
        first.step()
        self.zero_grad()  # here
        second.step()


@fault("grad_erased", "encoder", "wasted")
class ClearedWhileAccumulating(Manual):
    def training_step(self, batch, batch_idx):
        self.optimizers().zero_grad()  # here
        self.manual_backward(self.loss(batch))
        if batch_idx % 4 == 3:
            self.optimizers().step()


@fault("grad_erased", "encoder", "before the optimizer's step", onset=12)
class ClearedBeforeAnyHook(Net):
    def backward(self, loss):
        loss.backward()
        if self.global_step >= 12:
            self.zero_grad()  # here


@fault("stale_grad", "head", "not cleared", onset=0, gradient_clip_val=0.01)
class NeverClearedButClipped(Net):
    def optimizer_zero_grad(self, *args):
        pass


@fault("stale_grad", "head", "another optimizer", onset=0)
class LeftOver(TwoOptimizers):
    def training_step(self, batch):
        for_encoder, for_head = self.optimizers()
        self.manual_backward(self.loss(batch))
        for_encoder.step()
        for_encoder.zero_grad()
        self.manual_backward(F.mse_loss(self.head(self.encoder(batch[0]).detach()), batch[1]))
        for_head.step()
        for_head.zero_grad()


@fault("not_optimized", "encoder", "new tensor", onset=14)
class ReplacedByAlteredCopy(Net):
    def on_train_batch_start(self, batch, batch_idx):
        if batch_idx == 14:
            pruned = copy.deepcopy(self.encoder)
            pruned.weight.data[0] = 0
            self.encoder = pruned  # here


@fault("not_optimized", "encoder", "built without", onset=12)
class UnfrozenTooLate(Net):
    def configure_optimizers(self):
        self.encoder.requires_grad_(False)
        return torch.optim.Adam(self.head.parameters())

    def on_train_batch_start(self, batch, batch_idx):
        self.encoder.requires_grad_(batch_idx >= 12)


@fault("not_updated", "encoder", "learning rate has been 0", onset=0)
class RateZero(Net):
    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.0)


@fault("not_updated", "norm", "rounds away in bfloat16", onset=0, precision="bf16-true")
class RoundsAway(Between):
    def __init__(self):
        super().__init__()
        self.norm = nn.LayerNorm(32, bias=False)

    def change(self, h):
        return self.norm(h)

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters(), lr=1e-3)


@fault("not_updated", "head", "never stepped")
class NeverStepped(TwoOptimizers):
    def training_step(self, batch):
        loss = self.loss(batch)
        for optimizer in self.optimizers():  # under FSDP, only this way and at this point clears them
            optimizer.zero_grad()
        self.manual_backward(loss)
        self.optimizers()[0].step()


@fault("unexpected_change", "reference", "shares its storage", onset=0)
class SharedStorage(Net):
    only_on_the_cpu = "moving the module gives each parameter memory of its own"

    def __init__(self):
        super().__init__()
        self.reference = nn.Parameter(self.head.weight.detach(), requires_grad=False)


@fault("unexpected_change", "encoder", "between two epochs", onset=10, steps=10, max_epochs=3)
class ResetEachEpoch(Net):
    def on_train_epoch_start(self):
        self.encoder.reset_parameters()  # here


@fault("unexpected_change", "head", "`load_state_dict`")
class RareOverwrite(Net):
    def on_train_start(self):
        self.first = copy.deepcopy(self.head.state_dict())

    def on_train_batch_end(self, outputs, batch, batch_idx):
        if batch_idx % 9 == 8:
            self.head.load_state_dict(self.first)  # here


@fault("unexpected_change", "table", "although frozen", onset=0)
class InPlaceOnFrozen(Between):
    def __init__(self):
        super().__init__()
        self.table = nn.Parameter(torch.zeros(32), requires_grad=False)

    def change(self, h):
        offset = self.table
        offset += 0.01  # here
        return h + offset


@fault("unexpected_change", "encoder", "steps twice", onset=15)
class SteppedAgain(Net):
    def on_train_batch_end(self, outputs, batch, batch_idx):
        if batch_idx >= 15:
            self.trainer.optimizers[0].step()  # here


@fault("unregistered", "extra", "plain attribute", onset=0)
class InPlainDict(Between):
    def __init__(self):
        super().__init__()
        self.extra = {"mix": nn.Linear(32, 32)}

    def change(self, h):
        return self.extra["mix"].to(h.device)(h)


@fault("unregistered", "", "built anew", onset=0)
class BuiltInForward(Between):
    def change(self, h):
        return nn.PReLU(device=h.device)(h)  # here


class TermOnRankOne(Net):
    def training_step(self, batch):
        return super().training_step(batch) + (self.head.weight.norm().item() if self.global_rank else 0)
