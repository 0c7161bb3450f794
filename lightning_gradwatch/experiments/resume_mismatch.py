"""Trains a module, loads its checkpoint into a fresh one, and compares how the two go on with the same batch."""

from __future__ import annotations

import gc
import tempfile
from collections.abc import Callable, Iterator
from functools import wraps
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor

from ..compat.modules import parameters_of, plain_attributes
from ..compat.packages import Callback, package_of
from ..ledger.check import proven
from ..measure.fingerprints import fingerprint
from ..measure.readable import holds_values
from ..measure.walk import walk
from ..naming import is_a
from ..nonfinite.guards import random_state_setter
from ..record.arrays import Floats
from ..record.suspicion import Cause, Suspicion
from .batch import Batch
from .bench import NotRun

if TYPE_CHECKING:
    import lightning.pytorch as pl

_EPOCHS_SAVED, _STEPS_AN_EPOCH = 2, 3
_SAME_UPDATES = 1e-3
_ADVICE = {
    "module": "keep {it|them} in a buffer, save {it|them} in `on_save_checkpoint`, or use `global_step`",
    "optimizer": "keep what the optimizer remembers in `self.state`, which checkpoints hold",
    "callback": "return {it|them} from `state_dict`, and restore {it|them} in `load_state_dict`",
}


def run(build: Callable[[], Any] | None, fit: Callable[..., Any], batch: Batch, accumulates: int) -> Suspicion | str:
    """`fit` takes a module, further callbacks, a checkpoint to resume, and further arguments for the Trainer."""
    if build is None:
        raise NotRun("it needs a fresh module, so pass `diagnose` a function that builds one")
    module, reset = build(), random_state_setter(next((t.device for t in batch.fields.values()), torch.device("cpu")))
    unbroken, resumed = _Follower(batch, reset), _Follower(batch, reset)
    length = {"max_epochs": _EPOCHS_SAVED + 1, "limit_train_batches": _STEPS_AN_EPOCH * accumulates}
    with tempfile.TemporaryDirectory() as folder:
        saver = package_of(module).callbacks.ModelCheckpoint(
            folder, every_n_epochs=_EPOCHS_SAVED, save_on_train_epoch_end=True
        )
        fit(module, [unbroken, saver], None, **length, enable_checkpointing=True)
        del module
        gc.collect()  # a Trainer and its module refer to each other, and the next needs the memory
        if unbroken.weights:
            fit(build(), [resumed], saver.best_model_path, **length)
    if not (steps := [step for step in unbroken.weights if step in resumed.weights][1:]):
        raise NotRun("the data runs out before the third epoch")
    start, end = unbroken.weights[min(unbroken.weights)], unbroken.weights[steps[-1]]
    gap, moved = np.linalg.norm(resumed.weights[steps[-1]] - end), np.linalg.norm(end - start)
    if gap <= _SAME_UPDATES * moved:
        return "a resumed run goes on as the unbroken one does"
    lost = [key for key in {**unbroken.state, **resumed.state} if unbroken.state.get(key) != resumed.state.get(key)]
    if not lost:
        raise NotRun("a resumed run goes on differently, but no state shows why, so the step may draw its own numbers")
    text = (
        "{it has another value|they have other values} in a fresh module that has loaded the checkpoint, "
        f"and the next updates differ by {gap / moved:.1%} from those of the unbroken run"
    )
    cause = Cause("lost", text, _ADVICE[lost[0][0]])
    names = tuple(name for _, name in lost)
    return proven("{subject} {is|are} lost in a resume", cause, names=names)


class _Follower(Callback):
    """Gives every step one batch and one random state, and notes what happens after the point of the checkpoint."""

    def __init__(self, batch: Batch, reset_random_state: Callable[[], None]) -> None:
        self._batch, self._reset_random_state = batch, reset_random_state
        self.state: dict[tuple[str, str], str] = {}
        """A digest of each attribute, by the kind of its owner and its name."""
        self.weights: dict[int, Floats] = {}
        """A sample of the weights, by `global_step`."""

    def on_fit_start(self, trainer: pl.Trainer, module: Any) -> None:
        # Under `max_steps`, Lightning itself adds a step to the resumed epoch. The schedulers have read it by now.
        trainer.fit_loop.epoch_loop.max_steps = -1
        step = module.training_step

        @wraps(step)
        def on_the_batch(batch: Any, *rest: Any) -> Any:
            self._reset_random_state()
            return step(self._batch.fresh()[0], *rest)

        module.training_step = on_the_batch

    def on_train_batch_start(self, trainer: pl.Trainer, module: Any, batch: Any, batch_idx: int) -> None:
        if trainer.current_epoch == _EPOCHS_SAVED and not self.state:
            self.state = {(kind, name): _digest(value) for kind, name, value in _attributes(trainer, self)}
            self.on_train_batch_end(trainer, module, None, batch, batch_idx)

    def on_train_batch_end(self, trainer: pl.Trainer, module: Any, outputs: Any, batch: Any, batch_idx: int) -> None:
        if self.state:
            self.weights[trainer.global_step] = fingerprint([p for p in module.parameters() if holds_values(p)]).values


def _attributes(trainer: Any, follower: _Follower) -> Iterator[tuple[str, str, Any]]:
    for path, part in trainer.lightning_module.named_modules():
        if not is_a(part, "Metric"):
            for name, value in {**plain_attributes(part), **parameters_of(part)}.items():
                yield "module", f"{path}.{name}".lstrip("."), None if callable(value) else value
    callbacks = [one for one in trainer.callbacks if one is not follower and not is_a(one, "Checkpoint")]
    schedulers = [config.scheduler for config in trainer.lr_scheduler_configs]
    for kind, owners in (("optimizer", trainer.optimizers), ("callback", [*schedulers, *callbacks])):
        for owner in owners:
            for name, value in vars(owner).items():
                if not callable(value) and name not in ("param_groups", "defaults", "_opt_called", "_step_count"):
                    yield kind, f"{type(owner).__name__}.{name}", value


def _digest(value: Any) -> str:
    leaves = [leaf for _, leaf in walk(value) if holds_values(leaf) or isinstance(leaf, (int, float, np.ndarray))]
    return repr([leaf.detach().sum().item() if isinstance(leaf, Tensor) else leaf for leaf in leaves])
