"""Lists the tensors of a batch, and asks the data loader whether their first axis counts the samples."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from torch import Tensor
from torch.utils.data import DataLoader, default_collate

from ..measure.readable import is_ordinary
from ..measure.walk import walk

if TYPE_CHECKING:
    import lightning.pytorch as pl


def tensors_of(trainer: pl.Trainer, batch: Any) -> tuple[list[Tensor], bool]:
    """Any other `collate_fn` than torch's may put time first, or join graphs."""
    loader = trainer.train_dataloader
    tensors = [t for _, t in walk(batch, depth=3) if isinstance(t, Tensor) and is_ordinary(t) and t.ndim]
    if not isinstance(loader, DataLoader):
        return tensors, False
    size = loader.batch_size or getattr(loader.batch_sampler, "batch_size", None)
    unmistakable = all(tensor.shape[1:2] != (size,) for tensor in tensors)
    return tensors, all(len(t) == size for t in tensors) and (loader.collate_fn is default_collate or unmistakable)
