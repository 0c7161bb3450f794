"""What the autograd engine knows and does not publish."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch.overrides import handle_torch_function, has_torch_function

next_node_number: Callable[[], int] = torch._C._autograd._get_sequence_nr
"""The sequence number that the next autograd node will get."""


def node_number(node: Any) -> int:
    return int(node._sequence_nr())


def inside_custom_function() -> bool:
    """Forward-mode gradients are off while the `forward` of a custom Function runs, and in inference mode."""
    return not torch._C._is_fwd_grad_enabled() and not torch.is_inference_mode_enabled()


def inside_backward() -> bool:
    return torch._C._current_graph_task_id() >= 0


def call_after_backward(function: Callable[[], Any]) -> None:
    torch.autograd.Variable._execution_engine.queue_callback(function)


def backward_through_modes(results: list[torch.Tensor], gradients: list[torch.Tensor]) -> None:
    """`torch.autograd.backward`, shown to the function modes. Older torch shows them only `Tensor.backward`."""
    if has_torch_function(results):
        handle_torch_function(torch.autograd.backward, results, results, gradients)
    else:
        torch.autograd.backward(results, gradients)
