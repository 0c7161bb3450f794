"""Models whose fault has a known cause, which the tests of several checks share."""

import torch
from net import Net
from torch import nn


class Deep(Net):
    """A ReLU network with one setting for each way to ruin it."""

    def __init__(
        self, *, lr=0.01, inputs=1.0, offset=0.0, weights=None, decay=0.0, adam=False, jump_at=None, bias=None
    ):
        super().__init__()
        self.encoder = nn.Sequential(nn.Linear(8, 32), nn.ReLU(), nn.Linear(32, 32), nn.ReLU())
        self.settings, self.adam = {"lr": lr, "weight_decay": decay}, adam
        self.inputs, self.offset, self.jump_at = inputs, offset, jump_at
        for param in self.parameters() if weights else ():
            nn.init.normal_(param, std=weights)
        if bias:
            nn.init.constant_(self.encoder[0].bias[:28], bias)

    def forward(self, x):
        return self.head(self.encoder(self.inputs * x + self.offset))

    def on_train_batch_start(self, batch, batch_idx):
        if batch_idx == self.jump_at:
            self.optimizers().param_groups[0]["lr"] *= 300

    def configure_optimizers(self):
        return (torch.optim.Adam if self.adam else torch.optim.SGD)(self.parameters(), **self.settings)
