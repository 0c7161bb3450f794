"""A findings table, an alert, the gradient-flow picture and histograms in W&B. Drop `offline=True` to upload them."""

import lightning as L
from digits import Detached
from lightning.pytorch.loggers import WandbLogger

from lightning_gradwatch import GradWatch

logger = WandbLogger(project="gradwatch-example", offline=True)
watch = GradWatch(histograms=True, log_every_n_steps=10)
L.Trainer(max_epochs=2, devices=1, logger=logger, callbacks=[watch]).fit(Detached())
logger.experiment.finish()
