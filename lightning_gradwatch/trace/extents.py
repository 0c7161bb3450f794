"""Measures traced tensors as they pass, and fetches all the figures at once."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor

from ..measure.blocks import stored_values, to_host, widest
from .facts import Extent

_MOST_TO_COUNT = 1 << 24  # counting may allocate a mask as large as the tensor


class Extents:
    def __init__(self) -> None:
        self._waiting: list[tuple[Extent, int, int]] = []
        self._figures: list[Tensor] = []

    def measure(self, extent: Extent, tensors: Sequence[Tensor | None], *, count: bool = False) -> None:
        """Arrange for `extent` to cover these tensors once `fetch` has run."""
        # An extra operation would confuse a dispatch mode that matches up operations, as selective checkpointing does.
        if torch._C._len_torch_dispatch_stack():
            return
        for tensor in tensors:
            if tensor is None or not is_ordinary(tensor):
                continue
            values = stored_values(tensor.detach())
            if values.numel() == 0:
                extent.known = True
                continue
            if values.is_complex():
                values = torch.view_as_real(values.resolve_conj())
            elif values.is_floating_point() and values.element_size() == 1:
                continue
            wide = widest(values)
            low, high = values.amin().to(wide), values.amax().to(wide)
            counted = count and values.numel() <= _MOST_TO_COUNT
            self._figures.append(torch.stack([low, high, values.count_nonzero().to(wide) if counted else high]))
            self._waiting.append((extent, values.numel(), counted))

    def fetch(self) -> None:
        rows = to_host(self._figures).reshape(-1, 3).tolist()
        for (extent, size, counted), (low, high, nonzero) in zip(self._waiting, rows, strict=True):
            if not extent.known:
                extent.low, extent.high, extent.known = low, high, True
            elif not extent.has_nan:
                extent.low, extent.high = min(low, extent.low), max(high, extent.high)
            extent.filled = max(extent.filled, nonzero / size if counted else 1.0)
        self._waiting, self._figures = [], []


def is_ordinary(tensor: Tensor) -> bool:
    """Whether a tensor has values that can be read without side effects."""
    if torch.nn.parameter.is_lazy(tensor):
        return False
    if type(tensor).__torch_dispatch__ is not Tensor.__torch_dispatch__:
        return False
    return not (tensor.is_meta or tensor.is_nested or tensor.is_quantized or tensor.is_mkldnn)
