"""Flags, findings, the gradient-flow picture and histograms in TensorBoard. View with `tensorboard --logdir logs`."""

import lightning as L
from digits import Detached
from lightning.pytorch.loggers import TensorBoardLogger

from lightning_gradwatch import GradWatch

watch = GradWatch(histograms=True, log_every_n_steps=10)
L.Trainer(max_epochs=2, devices=1, logger=TensorBoardLogger("logs"), callbacks=[watch]).fit(Detached())
