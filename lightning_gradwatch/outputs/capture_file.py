"""The file that `capture=True` writes and `replay` reads. `docs/nan.md` lists its fields."""

from __future__ import annotations

import os
from collections import UserDict
from collections.abc import Mapping
from functools import partial
from typing import Any

import fsspec
import torch
from torch import Tensor, nn

from ..compat.modules import unwrapped
from ..measure.readable import is_ordinary
from .files import Folder

FORMAT = 1
_MARK = "gradwatch_capture"
_PLAIN = (bool, int, float, complex, str, bytes, type(None), torch.dtype)
_FIELDS = {
    "loop": str,
    "batches": list,
    "precision": str,
    "step": int,
    "shapes": dict,
    "trainable": list,
    "in_eval_mode": list,
}


def capture_name(step: int, rank: int) -> str:
    return f"capture_step{step}_rank{rank}.pt"


def write_capture(
    folder: str, step: int, rank: int, content: dict[str, Any], model: nn.Module, sizes: Mapping[str, int] | None
) -> str:
    """Returns the file's name. A sharded model has only its `sizes` saved, as no rank holds the weights."""
    tensors = named_tensors(model) if sizes is None else {}
    content = {
        **content,
        _MARK: FORMAT,
        "step": step,
        "rank": rank,
        "batches": _storable(content["batches"]),
        "weights": {name: tensor.detach().cpu() for name, tensor in tensors.items()} if sizes is None else None,
        "shapes": {name: list(t.shape) for name, t in tensors.items()}
        if sizes is None
        else {name: [size] for name, size in sizes.items()},
        "trainable": [unwrapped(name) for name, param in model.named_parameters() if param.requires_grad],
        "in_eval_mode": [unwrapped(name) for name, module in model.named_modules() if not module.training],
    }
    return Folder(folder).write_new(capture_name(step, rank), partial(torch.save, content))


def read_capture(path: str | os.PathLike[str]) -> dict[str, Any]:
    with fsspec.open(os.fspath(path), "rb") as file:
        try:
            content = torch.load(file, map_location="cpu", weights_only=True)
        except Exception as error:  # the unpickler and the zip reader each have their own
            raise ValueError(f"{path} is damaged, or is no capture: {type(error).__name__}") from error
    if not isinstance(content, dict) or not isinstance(content.get(_MARK), int):
        raise ValueError(f"{path} is not a file that `capture=True` wrote")
    if content[_MARK] > FORMAT:
        raise ValueError(
            f"{path} has format {content[_MARK]}, and this version reads format {FORMAT}: upgrade the package"
        )
    if bad := [name for name, kind in _FIELDS.items() if not isinstance(content.get(name), kind)]:
        raise ValueError(f"{path} is damaged: its field {bad[0]!r} is missing or of the wrong type")
    return content


def named_tensors(model: nn.Module) -> dict[str, Tensor]:
    """Also the buffers that `state_dict` leaves out."""
    found = (*model.named_parameters(), *model.named_buffers())
    return {unwrapped(name): tensor for name, tensor in found if is_ordinary(tensor)}


def _storable(value: Any) -> Any:
    """What `weights_only=True` loads. A view is copied, or all of the data set behind it would be saved."""
    if type(value) in _PLAIN:
        return value
    if type(value) in (Tensor, nn.Parameter):
        return value.detach().to("cpu", copy=True).requires_grad_(value.requires_grad)
    if type(value) in (list, tuple):
        return type(value)(map(_storable, value))
    if isinstance(value, (dict, UserDict)):
        return {_storable(key): _storable(item) for key, item in value.items()}
    raise TypeError(f"the batch holds a {type(value).__name__}, which `weights_only=True` could not load")
