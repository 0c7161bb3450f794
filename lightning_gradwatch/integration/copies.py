"""What a trial on a copy of a module needs: the copy, without its compiled code, and a quiet Trainer."""

from __future__ import annotations

from copy import deepcopy
from typing import Any

import torch
from torch import nn

from ..compat.modules import buffers_of, uncompiled, without_compiling


def eager_copy(module: nn.Module, memo: dict[int, Any] | None = None) -> Any:
    """A deep copy whose compiled methods are the original ones. `memo` is that of `copy.deepcopy`."""
    if memo is None:
        # `deepcopy` refuses an attribute that is the result of an operation, which is one of the faults to be found.
        values = (value for part in module.modules() for value in (*vars(part).values(), *buffers_of(part).values()))
        results = [value for value in values if isinstance(value, torch.Tensor) and not value.is_leaf]
        memo = {id(value): value.detach().clone().requires_grad_().clone() for value in results}
    copied = deepcopy(module, memo)
    # A compiled method is a plain function, which would go on calling the original module.
    for part in copied.modules():
        for name, value in vars(part).items():
            if (original := uncompiled(value)) is not None and part is without_compiling(part):
                vars(part)[name] = deepcopy(original, memo)
    return copied


QUIET_TRAINER = {
    "num_sanity_val_steps": 0,
    "logger": False,
    "enable_checkpointing": False,
    "enable_progress_bar": False,
    "enable_model_summary": False,
}
"""For a Trainer that writes and prints nothing."""
