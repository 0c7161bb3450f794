"""Configures the callback from YAML. Run with `python cli.py fit --config cli.yaml`."""

from digits import Classifier
from lightning.pytorch.cli import LightningCLI

LightningCLI(Classifier)
