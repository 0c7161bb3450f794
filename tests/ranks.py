"""Runs a function on two processes over loopback, with a time-out."""

import multiprocessing
import os
import pickle
import socket
import traceback
from pathlib import Path

import pytest

_CONTEXT = multiprocessing.get_context("forkserver")
_CONTEXT.set_forkserver_preload(["lightning", "pytorch_lightning", "torch._dynamo", "lightning_gradwatch.callbacks"])


def on_two_ranks(function, *args, timeout=120):
    """Returns the result of each rank."""
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    place = os.getcwd(), os.environ["INTERNAL_ERRORS_FILE"]
    processes = [_CONTEXT.Process(target=_rank, args=(rank, port, *place, function, args)) for rank in range(2)]
    for process in processes:
        process.start()
    try:
        for process in processes:
            process.join(timeout)
            if process.is_alive():
                pytest.fail("a rank hangs")
    finally:
        for process in processes:
            process.kill()
    outcomes = [pickle.loads(Path(f"rank{rank}.pickle").read_bytes()) for rank in range(2)]
    assert not any(error for error, _ in outcomes), "\n".join(error for error, _ in outcomes)
    return [result for _, result in outcomes]


def _rank(rank, port, folder, errors, function, args):
    import torch

    os.chdir(folder)
    os.environ["INTERNAL_ERRORS_FILE"] = errors
    os.environ.update(
        LOCAL_RANK=str(rank), RANK=str(rank), WORLD_SIZE="2", MASTER_ADDR="127.0.0.1", MASTER_PORT=str(port)
    )
    torch.set_num_threads(1)
    torch.manual_seed(0)
    try:
        outcome = "", function(*args)
    except BaseException:
        outcome = traceback.format_exc(), None
    Path(f"rank{rank}.pickle").write_bytes(pickle.dumps(outcome))
    os._exit(0)  # a process group that has failed may not shut down
