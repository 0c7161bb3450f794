"""Fine-tunes the last stage of a pretrained ResNet-50, and makes sure that the rest stays as it was.

`requires_grad_(False)` does not stop BatchNorm statistics from moving, so the first run is flagged.
"""

import os

import lightning as L
import torch
import torch.nn.functional as F
from digits import Classifier
from transformers import AutoModel

from lightning_gradwatch import GradWatch

RESNET = os.environ.get("RESNET", "microsoft/resnet-50")  # or a folder that holds any ResNet
FIXED = ["encoder.embedder", "encoder.encoder.stages.0", "encoder.encoder.stages.1", "encoder.encoder.stages.2"]


class FineTuner(Classifier):
    def __init__(self, hold_statistics):
        encoder = AutoModel.from_pretrained(RESNET)
        super().__init__(width=encoder.config.hidden_sizes[-1])
        self.encoder = encoder.train()
        for name in FIXED:
            self.get_submodule(name).requires_grad_(False).train(not hold_statistics)

    def forward(self, images):
        images = F.interpolate(images.view(-1, 1, 8, 8), size=32).expand(-1, 3, -1, -1)
        return self.head(self.encoder(images).pooler_output.flatten(1))

    def configure_optimizers(self):
        return torch.optim.AdamW([param for param in self.parameters() if param.requires_grad], lr=1e-4)


for hold_statistics in (False, True):
    watch = GradWatch(frozen=FIXED)
    trainer = L.Trainer(max_steps=4, devices=1, logger=False, enable_checkpointing=False, callbacks=[watch])
    trainer.fit(FineTuner(hold_statistics))
