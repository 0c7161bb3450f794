"""Reads schedulers without stepping them, and finds those of a loop that does not show them."""

from __future__ import annotations

import gc
import math
import weakref
from collections import Counter
from collections.abc import Sequence
from itertools import compress
from typing import Any

from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler, ReduceLROnPlateau

from ..compat.modules import ids_held_by, last_rates
from ..record.setup import Schedule, SchedulerState
from .optimizers import OptimizerRegistry

_LENGTHS = ("total_steps", "T_max")
"""The attributes in which torch's schedulers hold the length of a schedule that is meant to span the run."""
_MAX_SEARCHES = 3


def state_of(scheduler: Any, in_use: Sequence[Any], scheduled: Sequence[Any]) -> SchedulerState | None:
    """`in_use` are the loop's optimizers, and `scheduled` those that are known to have a scheduler."""
    optimizer, position = getattr(scheduler, "optimizer", None), getattr(scheduler, "last_epoch", None)
    if not isinstance(optimizer, Optimizer) or not isinstance(position, (int, float)):
        return None
    groups = optimizer.param_groups
    at = max(range(len(groups)), key=lambda index: float(groups[index].get("initial_lr", 0)))
    own_rates, name = last_rates(scheduler), next((name for name in _LENGTHS if hasattr(scheduler, name)), "")
    return SchedulerState(
        name=type(scheduler).__name__,
        position=int(position),
        rate=float(groups[at].get("lr") or 0),
        own_rate=float(own_rates[at]) if at < len(own_rates) else math.nan,
        base_rate=float(groups[at].get("initial_lr", math.nan)),
        length=length if isinstance(length := getattr(scheduler, name, None), int) else None,
        length_name=name,
        best=float(scheduler.best) if isinstance(scheduler, ReduceLROnPlateau) else None,
        drives_another=_has_been_replaced(optimizer, in_use, scheduled),
    )


def _has_been_replaced(optimizer: Optimizer, in_use: Sequence[Any], scheduled: Sequence[Any]) -> bool:
    if any(other.param_groups[0] is optimizer.param_groups[0] for other in in_use):
        return False
    unscheduled = [other for other in in_use if "initial_lr" not in other.param_groups[0]]
    heirs = [other for other in unscheduled if not any(other is one for one in scheduled)]
    return any(ids_held_by(optimizer) & ids_held_by(other) for other in heirs)


def sole_schedulers(candidates: Sequence[Any], others: Sequence[Any] = ()) -> list[Any]:
    """A scheduler that the loop keeps to itself can be judged only where nothing else sets that optimizer's rate."""
    sharing = Counter(id(getattr(scheduler, "optimizer", None)) for scheduler in (*candidates, *others))
    return [scheduler for scheduler in candidates if sharing[id(scheduler.optimizer)] == 1]


class SchedulerSearch:
    """An optimizer does not know its schedulers, so they are looked for among the objects of the process."""

    def __init__(self, optimizers: OptimizerRegistry) -> None:
        self._optimizers = optimizers
        self._found: list[weakref.ref[LRScheduler]] = []
        self._searched: list[int] = []

    def schedule(self) -> Schedule:
        readers = self._optimizers.readers
        if len(readers) not in self._searched and len(self._searched) < _MAX_SEARCHES:
            self._searched.append(len(readers))
            objects = gc.get_objects()
            kinds = {kind for kind in set(map(type, objects)) if type.__subclasscheck__(LRScheduler, kind)}
            self._found = list(map(weakref.ref, compress(objects, map(kinds.__contains__, map(type, objects)))))
        in_use = [reader.optimizer for reader in readers if reader.history.last_step >= 0]
        alive = [found for found in (reference() for reference in self._found) if hasattr(found, "optimizer")]
        states = []
        for scheduler in sole_schedulers(alive):
            state, groups = state_of(scheduler, in_use, ()), scheduler.optimizer.param_groups
            if state and (state.drives_another or any(groups[0] is other.param_groups[0] for other in in_use)):
                states.append(state)
        return Schedule(tuple(states))
