"""A healthy GAN. Each parameter is judged at its own optimizer's step, so the run passes strict mode."""

import lightning as L
import torch
import torch.nn.functional as F
from digits import loader
from torch import nn

from lightning_gradwatch import GradWatch


class Gan(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.automatic_optimization = False
        self.generator = nn.Sequential(nn.Linear(8, 64), nn.LeakyReLU(0.2), nn.Linear(64, 64), nn.Sigmoid())
        self.critic = nn.Sequential(nn.Linear(64, 64), nn.LeakyReLU(0.2), nn.Linear(64, 1))

    def training_step(self, batch):
        real, _ = batch
        for_generator, for_critic = self.optimizers()
        fake = self.generator(torch.randn(len(real), 8, device=self.device))
        self.descend(for_critic, F.softplus(-self.critic(real)).mean() + F.softplus(self.critic(fake.detach())).mean())
        self.descend(for_generator, F.softplus(-self.critic(fake)).mean())

    def descend(self, optimizer, loss):
        optimizer.zero_grad()
        self.manual_backward(loss)
        optimizer.step()

    def configure_optimizers(self):
        return [torch.optim.Adam(part.parameters(), lr=1e-3) for part in (self.generator, self.critic)]


L.Trainer(max_epochs=2, devices=1, callbacks=[GradWatch(strict="warning")]).fit(Gan(), loader())
