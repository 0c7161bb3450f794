"""Models with a slip in the loss, the rate or the mode, which the tests of several checks share."""

import torch
import torch.nn.functional as F
from net import Net
from torch import nn


class Scoring(Net):
    """Four scores for each sample, which `loss` gets with the classes and with a target for each score."""

    def __init__(self, loss):
        super().__init__()
        self.head, self.loss = nn.Linear(32, 4), loss

    def training_step(self, batch):
        x = batch[0]
        return self.loss(self(x), x[:, :4].argmax(1), x[:, :4])


def dice(scores, wanted):
    mask, predicted = (wanted > 0).float(), scores.sigmoid()
    return 2 * (predicted * mask).sum() / (predicted.sum() + mask.sum())


MISUSES = {
    "softmax twice": (lambda s, y, t: F.cross_entropy(s.softmax(1), y), "gets the result of `softmax`"),
    "softmax twice, by hand": (lambda s, y, t: -(s.softmax(1).log_softmax(1) * F.one_hot(y, 4)).mean(), "`softmax`"),
    "sigmoid twice": (
        lambda s, y, t: nn.BCEWithLogitsLoss()(s.sigmoid().flatten(), (t > 0).float().flatten()),
        "`sigmoid`",
    ),
    "logits for nll": (lambda s, y, t: F.nll_loss(s, y), "takes log-probabilities"),
    "wrong axis": (lambda s, y, t: F.nll_loss(s.log_softmax(0), y), "along axis 0"),
    "broadcast": (lambda s, y, t: F.l1_loss(s[:, :1], t[:, 0]), "to [16, 16]"),
    "broadcast target": (lambda s, y, t: (s.sum(1) - t[:, :1]).abs().mean(), "to [16, 16]"),
    "broadcast pinball": (lambda s, y, t: torch.maximum(e := t[:, :1] - s.sum(1), -0.3 * e).mean(), "to [16, 16]"),
    "out of reach": (lambda s, y, t: (s.sigmoid() - t).square().mean(), "between 0 and 1"),
    "labels of -1": (lambda s, y, t: F.binary_cross_entropy_with_logits(s, t.sign()), "range from -1 to 1"),
    "negated": (lambda s, y, t: -F.cross_entropy(s, y), "away from its target"),
    "negated error": (lambda s, y, t: -(s - t).square().mean(), "away from its target"),
    "likelihood": (lambda s, y, t: s.log_softmax(1).gather(1, y[:, None]).mean(), "away from its target"),
    "likelihood of labels": (lambda s, y, t: (s.log_softmax(1) * F.one_hot(y, 4)).mean(), "away from its target"),
    "dice score": (lambda s, y, t: dice(s, t), "away from its target"),
}


class Tuned(Net):
    def __init__(self, make, scale=1.0):
        super().__init__()
        self.make, self.scale = make, scale

    def training_step(self, batch):
        return self.scale * super().training_step(batch)

    def configure_optimizers(self):
        return self.make(self.parameters())
