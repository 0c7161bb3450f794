"""What a check hands to the ledger: the symptoms that it sees now, and requests for closer measurements."""

from __future__ import annotations

from dataclasses import KW_ONLY, dataclass, replace
from enum import IntEnum, auto

from ..findings import Severity
from .arrays import Ints, Mask
from .trace import NOWHERE, Where

SHORT_FIT = 20
"""A fit of fewer steps proves little about what is absent."""
A_FEW_STEPS = 5
"""A symptom that lasts this long is not due to an odd batch, or to a zero initialisation that is still opening."""


class Confidence(IntEnum):
    """How sure a check is that a symptom is a fault."""

    EXCUSED = auto()
    """Nothing is reported."""
    HARMLESS = auto()
    """The symptom becomes a note."""
    UNPROVEN = auto()
    """The symptom is a note for now, and a fault once it has lasted for `patience` steps."""
    PROVEN = auto()
    """The symptom becomes a fault."""


class Need(IntEnum):
    """How closely a step is measured. Each level includes those before it."""

    NOTHING = 0
    REVIEW = 1
    """The checks run on the gradient norms."""
    AUDIT = 2
    """The weights and the life cycle of the gradients are measured too."""
    TRACE = 3
    """Each torch operation is recorded too."""


@dataclass(frozen=True)
class Cause:
    """Why a symptom occurs and what to do. Suspicions of one kind at one line become one finding."""

    kind: str
    """Checkpoints store the kind, so it must not change."""
    text: str
    """The text may hold `{subject}`, and `{one|many}` for words that depend on the subject's number."""
    help: str
    where: Where = NOWHERE
    may_follow: bool = False
    """Another fault can bring this cause about. `EXPLAINS` says which."""
    behind: str = ""
    """The deeper reason, such as a setting. A finding that explains this one takes its place."""


@dataclass(frozen=True)
class Confirm:
    """What a symptom must do before it is reported."""

    times: int = 1
    """The symptom must be seen this often without being ruled out in between."""
    steps: int = 0
    """The symptom must last this many steps."""
    on: Need = Need.REVIEW
    """The ledger asks for steps of this kind until it knows. With `TRACE`, only traced steps count."""
    or_at_end: bool = False
    """The symptom is also reported if the fit ends before it is confirmed or ruled out."""


AT_ONCE = Confirm()
ON_A_TRACE = Confirm(on=Need.TRACE)
ON_TWO_TRACES = Confirm(times=2, on=Need.TRACE, or_at_end=True)
"""One trace shows a fault in the code, and the second shows that this code does not run just once."""


@dataclass(frozen=True)
class Suspicion:
    """A symptom and its cause. The subject is some tensors (`slots`), things with `names`, or else the line."""

    slots: Ints
    confidence: Confidence
    symptom: str
    cause: Cause
    _: KW_ONLY
    names: tuple[str, ...] = ()
    """Subjects without a slot, such as a module, an optimizer or an unregistered tensor."""
    confirm: Confirm = AT_ONCE
    lasted: Ints | None = None
    """How often the symptom has been measured in a row, for each slot. If this is left out, the ledger counts."""
    since: int | None = None
    """The step on which the symptom began. If this is left out, it is the step on which it was first raised."""
    severity: Severity | None = None
    """A lower severity than the check's own."""

    def narrowed(self, chosen: Mask) -> Suspicion:
        """Return the same suspicion for some of its slots."""
        if not len(self.slots):
            return self
        return replace(self, slots=self.slots[chosen], lasted=None if self.lasted is None else self.lasted[chosen])


@dataclass(frozen=True)
class Request:
    """A check needs a closer measurement before it can name a symptom's cause."""

    need: Need
    tensors: Mask | Ints | None = None
    """The request is dropped if it names tensors and all of them are ignored or reported already."""
    in_steps: int = 1
    across_epochs: bool = False
    """The measurement is due at the next epoch boundary, whatever `in_steps` says."""


Observation = Suspicion | Request
