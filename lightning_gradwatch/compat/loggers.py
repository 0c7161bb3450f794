"""What Lightning's loggers know and do not publish."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any


def wandb_key(logger: Any, key: str) -> str:
    """The name under which a `WandbLogger` logs a key."""
    return f"{logger._prefix}{logger.LOGGER_JOIN_CHAR}{key}" if logger._prefix else key


def only_forwards_to_torchs_writer(logger: Any) -> bool:
    """Whether a `TensorBoardLogger` hands scalars unchanged to torch's `SummaryWriter`, and does nothing else."""
    is_lightnings_method = logger.log_metrics.__module__.endswith("fabric.loggers.tensorboard")
    is_torchs_writer = type(logger.experiment).__module__ == "torch.utils.tensorboard.writer"
    return is_lightnings_method and is_torchs_writer and not logger._prefix


def write_as_one_event(logger: Any, values: Mapping[str, float], step: int) -> None:
    """`add_scalar` writes an event for each value, and the checksum of each, which takes eight times as long."""
    from tensorboard.compat.proto.summary_pb2 import Summary

    summary = Summary(value=[Summary.Value(tag=tag, simple_value=value) for tag, value in values.items()])
    logger.experiment._get_file_writer().add_summary(summary, step)
