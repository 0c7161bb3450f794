import gc
import logging
import os
import runpy
from pathlib import Path
from unittest.mock import patch

os.environ.update(
    WANDB_MODE="offline",
    WANDB_ERROR_REPORTING="false",
    WANDB_SILENT="true",
    MLFLOW_DISABLE_TELEMETRY="true",
    HF_HUB_DISABLE_TELEMETRY="1",
    HF_HUB_OFFLINE="1",
    DO_NOT_TRACK="1",
    MASTER_ADDR="127.0.0.1",
    GLOO_SOCKET_IFNAME="lo",
    NCCL_SOCKET_IFNAME="lo",
    OMP_NUM_THREADS="1",
)
os.environ["PYTHONPATH"] = os.pathsep.join(
    filter(None, [str(Path(__file__).parent / "startup"), os.environ.get("PYTHONPATH")])
)

import numpy as np
import pytest
import torch

pytest.register_assert_rewrite("support")
import support  # noqa: E402

for variable in [name for name in os.environ if name.startswith("GRADWATCH")]:
    del os.environ[variable]
runpy.run_path(str(Path(__file__).parent / "startup" / "sitecustomize.py"))
for package in ("lightning.pytorch", "pytorch_lightning"):
    logging.getLogger(package).setLevel(logging.ERROR)


def pytest_addoption(parser):
    parser.addoption("--simulate", choices=["cuda", "mps", "arc"], help="train on the simulated accelerator")
    parser.addoption("--gpu", action="store_true", help="train on the first CUDA device")


def pytest_configure(config):
    if config.getoption("--simulate"):
        import simdevice  # which cannot be undone

        support.SIMULATOR = simdevice
    if not config.getoption("--gpu"):
        os.environ["CUDA_VISIBLE_DEVICES"] = ""  # `diagnose` and `assert_trains` would take a GPU by themselves
        return
    os.environ["CUBLAS_WORKSPACE_CONFIG"] = ":4096:8"  # for results that repeat
    if not torch.cuda.is_available():
        raise pytest.UsageError(f"--gpu needs a CUDA device, and torch {torch.__version__} finds none")
    support.USES_A_GPU = True


def pytest_runtest_setup(item):
    model = getattr(item, "callspec", None) and item.callspec.params.get("model")
    if support.device().type != "cpu" and (reason := getattr(model, "only_on_the_cpu", "")):
        pytest.skip(reason)
    marker = item.get_closest_marker("not_simulated")
    if support.SIMULATOR and (lacking := marker.args[0] if marker else getattr(model, "not_simulated", "")):
        pytest.skip(f"the simulated accelerator has no {lacking}")


@pytest.fixture
def one_rank():
    """A process group of this process alone, which is enough to take the distributed routes."""
    if support.USES_A_GPU:
        torch.cuda.set_device(support.device())
    backend = "nccl" if support.USES_A_GPU else "gloo"
    torch.distributed.init_process_group(backend, store=torch.distributed.HashStore(), rank=0, world_size=1)
    with patch.dict(os.environ):  # a strategy writes its ranks there
        yield
    torch.distributed.destroy_process_group()


@pytest.fixture(autouse=True)
def clean_run(request, tmp_path, tmp_path_factory, monkeypatch):
    """Every test runs in a folder of its own, and fails on an internal error or on anything left attached."""
    monkeypatch.chdir(tmp_path)
    torch.set_num_threads(1)
    torch.manual_seed(0)
    errors = tmp_path_factory.mktemp("internal") / "errors.txt"
    monkeypatch.setenv("INTERNAL_ERRORS_FILE", str(errors))
    if support.SIMULATOR:
        support.SIMULATOR.profile(request.config.getoption("--simulate"))
    if support.USES_A_GPU:  # many tests compare two runs bit by bit
        torch.use_deterministic_algorithms(not request.node.get_closest_marker("usual_kernels"), warn_only=True)
    before = support.attachments()
    with np.errstate(all="raise"):  # as a user who hunts a NaN may have set it
        yield
    if errors.exists() and not request.node.get_closest_marker("breaks_the_watcher"):
        pytest.fail(errors.read_text(encoding="utf-8"), pytrace=False)
    assert support.attachments() == before


@pytest.fixture(autouse=True)
def _small_heap():
    """Many tests collect garbage, which takes a second once the libraries' millions of objects count."""
    gc.collect()
    gc.freeze()
