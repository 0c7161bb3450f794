"""How closely one step is measured."""

from __future__ import annotations

from dataclasses import dataclass


@dataclass(frozen=True)
class Plan:
    """What the observer does on one step."""

    check: bool = True
    """Take the norms."""
    review: bool = False
    """Run the checks, even if nothing has changed."""
    audit: bool = False
    """Take full statistics and fingerprints, and follow each gradient's life."""
    trace: bool = False
    anchor: bool = False
    """Fingerprint the weights after the update, because the next step is audited."""
    log: bool = False
    shared: bool = True
    """Every rank checks this step, whatever it suspects."""
    compare: bool = False
    """Every rank audits this step."""


ORDINARY = Plan()
SKIPPED = Plan(check=False, shared=False)
