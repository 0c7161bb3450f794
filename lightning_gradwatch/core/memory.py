"""What a check remembers from one step to the next, and a checkpoint keeps."""

from __future__ import annotations

from typing import Any

import numpy.typing as npt

from .arrays import Mask
from .params import Params, padded


class Memory:
    """One check's numbers for each tensor (`columns`), and its records about anything else (`history`)."""

    def __init__(self, params: Params, patience: int) -> None:
        self.patience = patience
        self.columns: dict[str, tuple[npt.NDArray[Any], bool | float]] = {}
        self.history: dict[str, Any] = {}
        """The values are instances of the check's `history_type`."""
        self._params = params

    def column(self, name: str, fill: bool | float) -> npt.NDArray[Any]:
        """Return a value for each tensor, which starts as `fill`. Fetch it on each step, as the model may grow."""
        values = self.columns[name][0] if name in self.columns else None
        if values is None or len(values) < len(self._params.names):
            self.columns[name] = padded(values, len(self._params), fill), fill
        return self.columns[name][0]

    @property
    def ignored(self) -> Mask:
        """The tensors that `ignore` covers for this check. The ledger writes this column."""
        return self.column("ignored", False)

    @property
    def settled(self) -> Mask:
        """The tensors that are ignored, or reported at the check's own severity. The ledger writes this column."""
        return self.column("settled", False)

    @property
    def dismissed(self) -> Mask:
        """The tensors that the check has finished with, so that they are no longer measured for it."""
        return self.column("dismissed", False)
