"""Adds to the finding on a non-finite gradient the ranks on which it began, and captures the step."""

from __future__ import annotations

from dataclasses import dataclass, replace
from itertools import compress

import numpy as np

from ..analysis.nonfinite import first_nonfinite
from ..core.naming import listing
from ..core.notices import warn
from ..core.record import NonFinite
from ..findings import Finding, without_password
from ..observe.run import Run
from ..observe.state import CurrentStep, LiveModel
from ..outputs.capture_file import capture_name, write_capture
from ..outputs.files import Folder, free_name
from .entry import Entry

_MOST_SHARED = 3


@dataclass(frozen=True)
class _Account:
    """What one rank knows of the step."""

    began: bool
    finding: Finding | None
    folder: str
    """Of the reports. Only rank 0 can tell."""
    taken: set[str]
    """The files that were in that folder before any rank wrote its capture."""


class FailingSteps:
    """After averaging every rank has the bad gradient, and only those whose own batch made it know the cause."""

    def __init__(self, live: LiveModel, step: CurrentStep) -> None:
        self._live = live
        self._step = step
        self._seen = 0
        self._capture_is_due = self._live.options.capture

    def follow_up(self, event: NonFinite, entry: Entry | None, on_every_rank: bool) -> None:
        """`entry` is the one that the event has just opened on this rank, if it has."""
        run, self._seen = self._live.run, self._seen + 1
        rank = run.ranks.rank if run.ranks else 0
        folder = self._folder() if self._capture_is_due and (rank == 0 or not on_every_rank) else ""
        at_fault, taken = [rank], _names_in(folder)
        if run.ranks and on_every_rank and self._seen <= _MOST_SHARED:
            own = _Account(_began_here(event), entry.finding if entry else None, folder, taken)
            accounts = run.ranks.share(f"nonfinite/{self._seen}", own)
            began = {rank: account for rank, account in enumerate(accounts) if account and account.began}
            at_fault = list(began) or list(range(run.ranks.size))
            folder, taken = (accounts[0].folder, accounts[0].taken) if accounts[0] else ("", set())
            if entry and began:
                _adopt(entry, began)
        if self._capture_is_due:
            self._capture_is_due = False
            if rank in at_fault:
                self._capture(folder or self._folder(), rank, entry)
            elif entry and folder:
                _point_to(
                    entry, f"{folder}/{free_name(capture_name(self._step.number, at_fault[0]), taken)}", self._live.run
                )

    def _folder(self) -> str:
        batches = self._live.run.batches
        try:
            return batches.folder() if batches else ""
        except Exception:  # a logger may need its server for that
            return "gradwatch"

    def _capture(self, folder: str, rank: int, entry: Entry | None) -> None:
        params = self._live.params
        if self._live.run.batches is None:
            return
        sizes = dict(compress(zip(params.names, params.size.tolist(), strict=True), ~params.is_buffer))
        try:
            content = self._live.run.batches.for_capture()
            name = write_capture(
                folder, self._step.number, rank, content, self._live.run.model, sizes if self._live.run.shards else None
            )
        except Exception as error:
            warn(
                f"GradWatch could not capture step {self._step.number}, and goes on without: "
                f"{type(error).__name__}: {error}"
            )
            return
        if entry:
            _point_to(entry, f"{folder}/{name}", self._live.run)


def _names_in(folder: str) -> set[str]:
    try:
        return Folder(folder).names() if folder else set()
    except Exception:  # writing the capture fails too, and says why
        return set()


def _began_here(event: NonFinite) -> bool:
    traced = event.trace is not None and first_nonfinite(event.trace, np.flatnonzero(event.params).tolist()) is not None
    return traced or (event.batch is not None and event.batch.is_bad)


def _adopt(entry: Entry, began: dict[int, _Account]) -> None:
    known = [account.finding for account in began.values() if account.finding]
    theirs = next((finding for finding in known if finding.location), known[0] if known else entry.finding)
    ranks = f"{'rank' if len(began) == 1 else 'ranks'} {listing(list(map(str, began)), most=8)}"
    entry.finding = replace(theirs, cause=f"{theirs.cause}; it began on {ranks}")


def _point_to(entry: Entry, path: str, run: Run) -> None:
    without = ", without the weights, which are sharded" if run.shards else ""
    entry.finding = replace(
        entry.finding, help=f"{entry.finding.help}; the step is saved for `replay` in {without_password(path)}{without}"
    )
