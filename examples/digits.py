"""The data and the healthy model that the examples share: scikit-learn's 8 x 8 images of handwritten digits."""

import lightning as L
import torch
import torch.nn.functional as F
from sklearn.datasets import load_digits
from torch import nn
from torch.utils.data import DataLoader, TensorDataset


def loader(batch_size=32):
    images, labels = load_digits(return_X_y=True)
    data = TensorDataset(torch.tensor(images / 16, dtype=torch.float32), torch.tensor(labels))
    return DataLoader(data, batch_size=batch_size, shuffle=True, drop_last=True)


class Classifier(L.LightningModule):
    def __init__(self, width: int = 64):
        super().__init__()
        self.encoder = nn.Sequential(nn.Linear(64, width), nn.GELU())
        self.head = nn.Linear(width, 10)

    def forward(self, images):
        return self.head(self.encoder(images))

    def training_step(self, batch):
        images, labels = batch
        loss = F.cross_entropy(self(images), labels)
        self.log("loss", loss)
        return loss

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters(), lr=3e-3)

    def train_dataloader(self):
        return loader()


class Detached(Classifier):
    """The same model with one mistake. Its loss still falls."""

    def forward(self, images):
        features = self.encoder(images).detach()
        return self.head(features)
