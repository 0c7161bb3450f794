"""What a check hands to the ledger."""

from __future__ import annotations

from dataclasses import dataclass
from enum import Enum, IntEnum, auto

from .arrays import Ints
from .where import NOWHERE, Where

SHORT_FIT = 20
"""A fit of fewer steps proves little about what is absent."""


class Confidence(Enum):
    PENDING = auto()
    """Too early to say anything."""
    HARMLESS = auto()
    UNPROVEN = auto()
    """A note for now, and a fault once patience runs out."""
    PROVEN = auto()


class Need(IntEnum):
    """What a later step should measure. Each includes those before it."""

    NOTHING = 0
    REVIEW = 1
    AUDIT = 2
    TRACE = 3


@dataclass(frozen=True)
class Cause:
    kind: str
    text: str
    """May hold `{subject}`, and `{one|many}` for words that depend on its number."""
    help: str
    where: Where = NOWHERE


UNKNOWN = Cause("unknown", "", "")


@dataclass(frozen=True)
class Suspicion:
    slots: Ints
    confidence: Confidence
    symptom: str = ""
    cause: Cause = UNKNOWN
    lasted: Ints | None = None
    """For each parameter, the observed steps that an unproven suspicion has held."""
    never_any: bool = False
    """The parameters have never had a gradient, which counts even in a short fit."""
    names: tuple[str, ...] = ()
    """For tensors that have no slot."""
    need: Need = Need.NOTHING
    wait: int = 1
    """In how many steps the need is due."""
    at_epoch_end: bool = False
    """The need is due across the next epoch boundary instead."""
    amends: bool = False
    """It looks for, or brings, the line of a fault that was reported without one."""
