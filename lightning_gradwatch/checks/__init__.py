"""One check a file: records in, suspicions out. The docstring of each class is its page in the manual."""

from collections.abc import Collection, Mapping, Sequence

from ..errors import INTERNAL_ERROR
from ..ledger.check import Check, Memory
from ..record.facts import Job
from ..record.params import Params
from .batch_mixing import BatchMixing
from .collapsed_output import CollapsedOutput
from .dead_units import DeadUnits
from .degenerate_batches import DegenerateBatches
from .detached_loss import DetachedLoss
from .discarded_result import DiscardedResult
from .exploding_grad import ExplodingGrad
from .grad_erased import GradErased
from .loss_misuse import LossMisuse
from .lr_schedule import LrSchedule
from .no_grad import NoGrad
from .no_progress import NoProgress
from .nonfinite_grad import NonFiniteGrad
from .not_observed import NotObserved
from .not_optimized import NotOptimized
from .not_updated import NotUpdated
from .rank_mismatch import RankMismatch
from .resume_mismatch import ResumeMismatch
from .stale_grad import StaleGrad
from .unexpected_change import UnexpectedChange
from .unregistered import Unregistered
from .update_size import UpdateSize
from .validation_gap import ValidationGap
from .vanishing_grad import VanishingGrad
from .wrong_mode import WrongMode
from .zero_grad import ZeroGrad

# A root in `EXPLAINS` runs before its dependents, so that it is known when both are confirmed on one step.
CHECKS: tuple[type[Check], ...] = (
    *(DegenerateBatches, GradErased, NoGrad, StaleGrad, ExplodingGrad, NonFiniteGrad, DeadUnits, ZeroGrad),
    *(NotOptimized, NotUpdated, UnexpectedChange, Unregistered, RankMismatch),
    *(DetachedLoss, VanishingGrad, ResumeMismatch, LrSchedule, WrongMode),
    *(DiscardedResult, BatchMixing, LossMisuse, UpdateSize, CollapsedOutput),
    *(NoProgress, ValidationGap, NotObserved),
)
LABEL_LEAK, WRONG_GRADIENT = ONLY_BY_EXPERIMENT = "label_leak", "wrong_gradient"
ALL_NAMES = (*(check.name for check in CHECKS), *ONLY_BY_EXPERIMENT, INTERNAL_ERROR)


def checks_of(jobs: Collection[Job]) -> list[type[Check]]:
    own = [check for check in CHECKS if check.job in jobs]
    return [*own, NotObserved] if own else []


def build_checks(kinds: Sequence[type[Check]], params: Params, patience: Mapping[str, int]) -> list[Check]:
    checks = [kind(Memory(params, patience[kind.name])) for kind in kinds if kind is not NotObserved]
    return [*checks, NotObserved(Memory(params, patience[NotObserved.name]), kinds)] if checks else []
