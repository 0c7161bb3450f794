"""What every check is."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator
from typing import ClassVar, TypeVar

import numpy as np

from ..core.arrays import Ints, Mask
from ..core.record import StepRecord
from ..core.suspicion import Confidence, Need, Suspicion

K = TypeVar("K", bound=Hashable)
NO_SLOTS: Ints = np.zeros(0, np.int64)


class Check(ABC):
    name: ClassVar[str]
    runs_on_nonfinite_weights: ClassVar[bool] = False
    """It still runs once the weights are non-finite, when every other symptom is a mere consequence."""
    rests_on_traces: ClassVar[bool] = False
    """A trace that does not show one of its findings again resolves it."""

    def __init__(self, patience: int) -> None:
        self.patience = patience

    @abstractmethod
    def inspect(self, record: StepRecord) -> Iterable[Suspicion]:
        """Look at a step that is over."""

    def interrupt(self, record: StepRecord) -> Iterable[Suspicion]:
        """Look at a step that is about to crash or do harm."""
        return ()

    def recovered(self, record: StepRecord, kind: str) -> Mask:
        """The parameters that evidently no longer suffer from this kind of cause."""
        return record.params.nothing()

    def tally(self, record: StepRecord, name: str, seen: Mask, cleared: Mask) -> Ints:
        """For each parameter, how often something has been seen since it was last ruled out."""
        counts: Ints = record.params.column(f"{self.name}_{name}", 0)
        counts[cleared & ~seen] = 0
        counts[seen] += 1
        return counts


def look_again(chosen: Mask | Ints, need: Need, wait: int = 1, *, at_epoch_end: bool = False) -> Iterator[Suspicion]:
    """Ask for a measurement on behalf of some parameters, if there are any."""
    slots = np.flatnonzero(chosen) if chosen.dtype == bool else chosen.astype(np.int64)
    if len(slots):
        yield Suspicion(slots, Confidence.PENDING, need=need, wait=max(1, wait), at_epoch_end=at_epoch_end)


def grouped(chosen: Mask, key: Callable[[int], K]) -> list[tuple[K, Ints]]:
    groups: defaultdict[K, list[int]] = defaultdict(list)
    for slot in np.flatnonzero(chosen).tolist():
        groups[key(slot)].append(slot)
    return [(value, np.array(slots, np.int64)) for value, slots in groups.items()]


def with_hint(advice: str, record: StepRecord) -> str:
    return f"{advice}; {record.untraceable}" if record.untraceable else advice
