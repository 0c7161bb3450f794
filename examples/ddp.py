"""Two processes on the CPU. The encoder is unfrozen after DDP has wrapped the model, so the ranks drift apart."""

import lightning as L
from digits import Classifier

from lightning_gradwatch import GradWatch


class LateUnfreezing(Classifier):
    def __init__(self):
        super().__init__()
        self.encoder.requires_grad_(False)

    def on_train_epoch_start(self):
        self.encoder.requires_grad_(self.current_epoch > 0)


if __name__ == "__main__":
    trainer = L.Trainer(max_epochs=2, accelerator="cpu", devices=2, strategy="ddp", callbacks=[GradWatch()])
    trainer.fit(LateUnfreezing())
