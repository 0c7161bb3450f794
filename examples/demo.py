"""Trains a digit classifier with three planted faults. Its loss falls as if nothing were wrong."""

import lightning as L
import torch
from digits import Classifier
from lightning.pytorch.loggers import TensorBoardLogger
from torch import nn

from lightning_gradwatch import GradWatch


class Faulty(Classifier):
    def __init__(self):
        super().__init__()
        self.edges = nn.Sequential(nn.Conv2d(1, 4, 3), nn.GELU(), nn.Flatten(), nn.Linear(144, 64))
        self.gate = nn.Linear(64, 64)
        self.mixer = nn.Sequential(nn.Linear(64, 64), nn.GELU())

    def forward(self, images):
        edges = self.edges(images.view(-1, 1, 8, 8)).detach()  # left over from debugging
        keep = torch.sigmoid(self.gate(images)).round()  # a hard gate has no slope
        return self.head(self.mixer(keep * self.encoder(images) + edges))

    def on_train_epoch_start(self):
        if self.current_epoch == 3:
            self.head = nn.Linear(64, 10, device=self.device)  # the optimizer keeps the old head


if __name__ == "__main__":
    L.seed_everything(0)
    logger = TensorBoardLogger("logs", name="demo", default_hp_metric=False)
    trainer = L.Trainer(
        max_epochs=6,
        devices=1,
        logger=logger,
        log_every_n_steps=10,
        enable_checkpointing=False,
        enable_model_summary=False,
        callbacks=[GradWatch()],
    )
    trainer.fit(Faulty())
    print("\nTo see the flags: .venv/bin/tensorboard --logdir logs")
