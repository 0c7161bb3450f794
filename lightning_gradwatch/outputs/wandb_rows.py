"""Adds rows to a W&B run without moving its step counter.

W&B counts every committed row as a step, and drops a row whose `step=` lies behind that count. So a row of ours is
merged into the one that Lightning commits for the same step. Those that find none are written when the fit is over.
"""

from __future__ import annotations

import pickle
import tempfile
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

from ..compat.loggers import wandb_axis, wandb_key
from ..core.notices import warn

_MOST_BYTES_IN_MEMORY = 4 << 20


class _Preceded:
    """Takes the place of an object's method, and calls a function first. Pickles of the object get the plain method."""

    def __init__(self, owner: Any, name: str, first: Callable[..., None]) -> None:
        self._owner, self._name, self._first, self._method = owner, name, first, getattr(owner, name)
        self._was_replaced = name in vars(owner)
        setattr(owner, name, self)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        try:
            self._first(*args, **kwargs)
        except Exception as error:
            warn(f"GradWatch cannot write to WandbLogger, and goes on without: {type(error).__name__}: {error}")
        return self._method(*args, **kwargs)

    def __reduce__(self) -> tuple[Any, ...]:
        return partial, (getattr(type(self._owner), self._name), self._owner)

    def remove(self) -> None:
        if vars(self._owner).get(self._name) is self:
            delattr(self._owner, self._name)
            if self._was_replaced:
                setattr(self._owner, self._name, self._method)


class WandbRows:
    """Listens to a `WandbLogger` from its first row until the logger is finalized or its run is finished."""

    def __init__(self, logger: Any) -> None:
        self._logger, self._run = logger, logger.experiment
        self._step = -1
        self._row: dict[str, Any] = {}
        self._media: dict[str, Any] = {}
        self._latest: dict[str, float] = {}
        self._held = tempfile.SpooledTemporaryFile(_MOST_BYTES_IN_MEMORY)  # noqa: SIM115 (`_flush` closes it)
        self._patches = [
            _Preceded(logger, "log_metrics", self._join),
            # Both come after the last hook in which the user could log.
            _Preceded(logger, "finalize", self._flush),
            _Preceded(self._run, "finish", self._flush),
        ]

    def add(self, values: Mapping[str, Any], step: int, *, in_summary: Mapping[str, float]) -> None:
        if step != self._step:
            self._hold()
        self._step = step
        self._row.update(self._named(values))
        self._latest.update(self._named(in_summary))

    def add_media(self, key: str, value: Any) -> None:
        """A table or a picture belongs to no step, so it goes with Lightning's next row."""
        self._media[key] = value

    def _named(self, values: Mapping[str, Any]) -> dict[str, Any]:
        return {wandb_key(self._logger, key): value for key, value in values.items()}

    def _hold(self) -> None:
        if self._row:
            pickle.dump({**self._row, wandb_axis(self._logger): self._step}, self._held)
            self._row = {}

    def _join(self, metrics: Any, step: int | None = None) -> None:
        row, self._media = self._named(self._media), {}
        if step == self._step:
            row, self._row = {**row, **self._row}, {}
        if row:
            self._run.log(row, commit=False)

    def _flush(self, *args: Any, **kwargs: Any) -> None:
        for patch in self._patches:
            patch.remove()
        with self._held:
            size = self._held.tell()
            self._held.seek(0)
            while self._held.tell() < size:
                self._run.log(pickle.load(self._held))
        if last := {**self._named(self._media), **self._row}:
            # It is left open, which takes no step. W&B stores it with the next row, or when the run is finished.
            self._run.log({**last, wandb_axis(self._logger): self._step}, commit=False)
        self._run.summary.update(self._latest)  # the rows that were held back are not the latest
