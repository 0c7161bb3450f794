"""The names of the checks, their levels and the job that each belongs to."""

from ..findings import Severity

LEVELS = {
    "no_grad": Severity.ERROR,
    "zero_grad": Severity.ERROR,
    "nonfinite_grad": Severity.ERROR,
    "grad_erased": Severity.ERROR,
    "stale_grad": Severity.ERROR,
    "not_optimized": Severity.ERROR,
    "not_updated": Severity.ERROR,
    "unexpected_change": Severity.ERROR,
    "unregistered": Severity.ERROR,
    "rank_mismatch": Severity.ERROR,
    "detached_loss": Severity.WARNING,
    "vanishing_grad": Severity.WARNING,
    "exploding_grad": Severity.WARNING,
    "dead_units": Severity.WARNING,
}
ABOUT_THE_WATCHER = ("not_observed", "internal_error")
ALL_NAMES = (*LEVELS, *ABOUT_THE_WATCHER)

CHANGE_CHECKS = ("not_optimized", "not_updated", "unexpected_change", "unregistered", "rank_mismatch")
HEALTH_CHECKS = tuple(name for name in LEVELS if name not in CHANGE_CHECKS)

STATISTICS, HEALTH, CHANGE = "gradient statistics", "gradient checks", "update and change checks"
CHECKS_OF_JOB: dict[str, tuple[str, ...]] = {STATISTICS: (), HEALTH: HEALTH_CHECKS, CHANGE: CHANGE_CHECKS}
