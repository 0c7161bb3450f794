"""The base class of the checks, the memory that a checkpoint keeps for each, and what they all build on."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Mapping, Set
from dataclasses import dataclass
from functools import cache
from typing import Any, ClassVar, TypeVar

import numpy as np
import numpy.typing as npt

from ..findings import Severity
from ..record.arrays import NO_SLOTS, Ints, Mask
from ..record.facts import Fact, Job
from ..record.params import Params, padded
from ..record.step import StepRecord
from ..record.suspicion import Cause, Confidence, Observation, Suspicion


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


K = TypeVar("K", bound=Hashable)


class Check(ABC):
    """A check says which symptoms it sees in a record. The ledger decides when they become findings.

    The docstring of a subclass is its page in the manual. Checkpoints keep its `memory`, and no other attribute.
    """

    name: ClassVar[str]
    severity: ClassVar[Severity] = Severity.WARNING
    """The highest level of its findings. Facts are errors, and judgements from a threshold are warnings."""
    job: ClassVar[Job | None] = Job.HEALTH
    """The monitor that runs the check. With None it runs beside any other check, and has no flag."""
    needs: ClassVar[frozenset[Fact]] = frozenset({Fact.GRADIENTS})
    """Where a setup hides one of these facts, the check is off, and a note says so."""
    needs_in_part: ClassVar[frozenset[Fact]] = frozenset()
    """Where a setup hides one of these facts, only some of the check's rules work, and a note says so."""
    uses: ClassVar[frozenset[Fact]] = frozenset()
    """These facts give the findings a line, or prevent false alarms."""
    support: ClassVar[Mapping[str, str]] = {}
    """The check's cells in the table of setups, where they are not the yes or no that follows from `needs`."""
    history_type: ClassVar[type | None] = None
    """The dataclass of the values in `memory.history`."""
    runs_on_nonfinite_weights: ClassVar[bool] = False
    """Once the weights are non-finite, most measurements mean nothing."""
    doubts: ClassVar[frozenset[str]] = frozenset()
    """The kinds of cause of which even a note turns the verdict grey."""
    can_be_accepted: ClassVar[bool] = True
    """The findings say how to silence them."""
    names_lie_outside_the_model: ClassVar[bool] = False
    """An `ignore` pattern for this check cannot be compared with the model's names."""

    def __init__(self, memory: Memory) -> None:
        self.memory = memory

    @classmethod
    @cache
    def facts(cls) -> frozenset[Fact]:
        """All the evidence that the check reads."""
        return cls.needs | cls.needs_in_part | cls.uses

    @abstractmethod
    def inspect(self, record: StepRecord) -> Iterable[Observation]:
        """Look at a step that is over."""

    def interrupt(self, record: StepRecord) -> Iterable[Observation]:
        """Look at a step that is about to crash or do harm."""
        return ()

    def rules_out(self, record: StepRecord, kind: str) -> Mask | bool:
        """Whether the record would have shown this kind of cause, so that a symptom which was not raised is gone.

        A mask answers for each tensor. It rules out no symptom that has another subject.
        """
        return False

    def locate(self, record: StepRecord, slots: Ints) -> Iterable[Suspicion]:
        """Find the causes of a fault that was reported without a line, in a later or a replayed `record.trace`."""
        return ()


class TraceCheck(Check):
    """A check for a fault that has no outward sign. Only a trace shows it, or that it has gone."""

    needs = frozenset({Fact.TRACE})

    def rules_out(self, record: StepRecord, kind: str) -> bool:
        return has_backward_trace(record)


@dataclass(frozen=True)
class Verdict:
    """What a check made of one tensor on a traced step, for use on the steps that follow."""

    confidence: Confidence
    cause: Cause
    times: int = 1
    """The symptom must be seen this often before the verdict holds."""


EXCUSED = Verdict(Confidence.EXCUSED, Cause("unknown", "", ""))


def proven(symptom: str, cause: Cause, slots: Ints = NO_SLOTS, **details: Any) -> Suspicion:
    """A suspicion that becomes a fault. The `details` are its keyword fields, such as `confirm` and `since`."""
    return Suspicion(slots, Confidence.PROVEN, symptom, cause, **details)


def unproven(symptom: str, cause: Cause, slots: Ints = NO_SLOTS, **details: Any) -> Suspicion:
    """A suspicion that is a note until `patience` runs out."""
    return Suspicion(slots, Confidence.UNPROVEN, symptom, cause, **details)


def harmless(symptom: str, cause: Cause, slots: Ints = NO_SLOTS, **details: Any) -> Suspicion:
    """A suspicion that becomes a note."""
    return Suspicion(slots, Confidence.HARMLESS, symptom, cause, **details)


def turned_off(checks: Iterable[type[Check]], hidden: Set[Fact]) -> list[str]:
    """Name the checks that cannot work without these facts, wholly or in part."""
    affected = (check for check in checks if check.job and (check.needs | check.needs_in_part) & hidden)
    return [check.name if check.needs & hidden else f"most of {check.name}" for check in affected]


def has_backward_trace(record: StepRecord) -> bool:
    return record.trace is not None and bool(record.trace.passes)


def grouped(chosen: Mask, key: Callable[[int], K]) -> list[tuple[K, Ints]]:
    groups: defaultdict[K, list[int]] = defaultdict(list)
    for slot in np.flatnonzero(chosen).tolist():
        groups[key(slot)].append(slot)
    return [(value, np.array(slots, np.int64)) for value, slots in groups.items()]


def how_to_find(record: StepRecord) -> str:
    """The help for a symptom whose cause no trace has shown."""
    return record.untraceable or "follow the gradient from the loss back to {subject} with `Tensor.register_hook`"


def with_hint(advice: str, record: StepRecord) -> str:
    return f"{advice}; {record.untraceable}" if record.untraceable else advice
