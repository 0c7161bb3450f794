import logging
import os

os.environ.update(
    WANDB_MODE="offline",
    WANDB_ERROR_REPORTING="false",
    WANDB_SILENT="true",
    MLFLOW_DISABLE_TELEMETRY="true",
    HF_HUB_DISABLE_TELEMETRY="1",
    DO_NOT_TRACK="1",
    MASTER_ADDR="127.0.0.1",
    GLOO_SOCKET_IFNAME="lo",
    OMP_NUM_THREADS="1",
)
os.environ.pop("GRADWATCH", None)

import pytest
import torch
from support import attachments

from lightning_gradwatch import watcher

for package in ("lightning.pytorch", "pytorch_lightning"):
    logging.getLogger(package).setLevel(logging.ERROR)


@pytest.fixture(autouse=True)
def clean_run(request, tmp_path, monkeypatch):
    """Every test runs in a folder of its own, and fails on an internal error or on anything left attached."""
    monkeypatch.chdir(tmp_path)
    torch.set_num_threads(1)
    torch.manual_seed(0)
    errors, report = [], watcher.internal_error
    monkeypatch.setattr(watcher, "internal_error", lambda *args: errors.append(args[1]) or report(*args))
    before = attachments()
    yield
    if errors and not request.node.get_closest_marker("breaks_the_watcher"):
        raise errors[0]
    assert attachments() == before
