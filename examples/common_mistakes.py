"""Ten common mistakes, each a small change to a healthy classifier, and what GradWatch says about it."""

import logging
import warnings

import lightning as L
import torch
import torch.nn.functional as F
from digits import Classifier
from torch import nn

from lightning_gradwatch import GradWatch


class ForgottenLayer(Classifier):
    """A layer is defined and never called."""

    def __init__(self):
        super().__init__()
        self.projection = nn.Linear(64, 64)


class SignOfWeights(Classifier):
    """Weights are binarised with a function that has no slope."""

    def forward(self, images):
        return F.linear(self.encoder(images), self.head.weight.sign() / 8, self.head.bias)


class CopyThroughData(Classifier):
    """A quantised copy of a weight is refreshed through `.data`, so that neither of the two learns."""

    def __init__(self):
        super().__init__()
        self.exact = nn.Parameter(torch.randn(10, 64) / 8)

    def forward(self, images):
        self.head.weight.data = (self.exact.data * 4).round() / 4
        return super().forward(images)


class CastAfterWrapping(Classifier):
    """`.float()` on a parameter of another dtype returns a plain tensor."""

    def __init__(self):
        super().__init__()
        self.contrast = nn.Parameter(torch.ones(64, dtype=torch.float64)).float()

    def forward(self, images):
        return super().forward(images * self.contrast)


class ReplacedParameter(Classifier):
    """A parameter is replaced in mid-run, and the optimizer keeps the old one."""

    def on_train_batch_start(self, batch, batch_idx):
        if batch_idx == 10:
            self.head.bias = nn.Parameter(torch.zeros(10))


class ClearedTooEarly(Classifier):
    """Gradients are cleared between `backward` and `step`."""

    def __init__(self):
        super().__init__()
        self.automatic_optimization = False

    def training_step(self, batch):
        self.manual_backward(super().training_step(batch))
        self.optimizers().zero_grad()
        self.optimizers().step()


class InvertedMask(Classifier):
    """A mask is the wrong way round, and blanks the scores of every valid image."""

    def forward(self, images):
        valid = images.sum(1, keepdim=True) > 0
        return super().forward(images).masked_fill(valid, 0.0)


class ReadAfterPadding(Classifier):
    """An LSTM is read out after a long run of padding, by when it has forgotten the image."""

    def __init__(self):
        super().__init__(width=16)
        self.lstm = nn.LSTM(2, 16, batch_first=True)

    def forward(self, images):
        sequence = F.pad(self.encoder(images).view(-1, 8, 2), (0, 0, 0, 80))
        return self.head(self.lstm(sequence)[0][:, -1])


class HistogramPenalty(Classifier):
    """A penalty is made with `histc`, which has no gradient."""

    def training_step(self, batch):
        counts = torch.histc(self.encoder(batch[0]), bins=8)
        return super().training_step(batch) + 1e-4 * counts.std()


class FrozenButMoving(Classifier):
    """A layer is frozen while its gradients are zeros rather than None, so AdamW keeps moving it."""

    def on_train_batch_start(self, batch, batch_idx):
        self.encoder.requires_grad_(batch_idx < 10)

    def optimizer_zero_grad(self, epoch, batch_idx, optimizer):
        optimizer.zero_grad(set_to_none=False)


MISTAKES = [
    *(ForgottenLayer, SignOfWeights, CopyThroughData, CastAfterWrapping, ReplacedParameter),
    *(ClearedTooEarly, InvertedMask, ReadAfterPadding, HistogramPenalty, FrozenButMoving),
]


def diagnose(mistake):
    torch.manual_seed(0)
    watch = GradWatch(verbose=False)
    quiet = {
        "logger": False,
        "enable_checkpointing": False,
        "enable_progress_bar": False,
        "enable_model_summary": False,
    }
    L.Trainer(max_steps=25, accelerator="cpu", callbacks=[watch], **quiet).fit(mistake())
    return [finding for finding in watch.findings if finding.severity != "note"]


if __name__ == "__main__":
    logging.disable(logging.INFO)
    warnings.simplefilter("ignore")
    for mistake in MISTAKES:
        print(f"\n=== {mistake.__doc__}\n", *diagnose(mistake), sep="\n")
