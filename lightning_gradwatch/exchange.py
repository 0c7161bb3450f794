"""Lets the ranks of a DDP run compare weights and share findings, with collectives that all of them make."""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from .ledger import Case, Ledger
from .measure.blocks import Mask
from .observe.base import Observer
from .peers import Peers
from .record import StepRecord
from .run import Replicas


class Exchange:
    def __init__(self, peers: Peers, replicas: Replicas, observer: Observer, ledger: Ledger) -> None:
        self.active = True
        self.rank = peers.rank
        self._peers, self._replicas, self._observer, self._ledger = peers, replicas, observer, ledger
        self._copies: dict[tuple[int, int], Case] = {}

    def make_sure_of_the_others(self, record: StepRecord) -> None:
        """If only this rank lacks a gradient, the others are stuck in DDP's own collective and must not meet ours."""
        if record.fatal_unused is not None and record.fatal_unused.any():
            self.active = self._peers.all_arrive(f"unused/{record.step}")

    def compare(self, checksums: dict[str, int] | None) -> Mask:
        """The parameters whose checksum is not the same on all ranks that gave one."""
        inventory, table = self._observer.inventory, self._observer.table
        given = [theirs for theirs in self._peers.gather(checksums) if theirs is not None]
        odd = {name for theirs in given[1:] for name, value in theirs.items() if given[0].get(name, value) != value}
        exempt = [id(tensor) in self._replicas.independent for tensor in inventory.tensors]
        return np.array([name in odd for name in table.names], bool) & ~table.is_buffer & ~np.array(exempt, bool)

    def share(self) -> None:
        ledger = self._ledger
        mine = [(at, case) for at, case in enumerate(ledger.cases) if case in ledger.changed] if ledger.changed else []
        mine = [(at, case) for at, case in mine if case.home_rank is None]
        if not self._peers.any([bool(mine)])[0]:
            return
        shared = self._peers.gather([(at, case.finding, case.kind, case.superseded) for at, case in mine])
        for rank, updates in enumerate(shared):
            for at, finding, kind, superseded in updates if rank != self.rank else ():
                self._adopt(rank, at, Case(finding, kind, superseded=superseded, home_rank=rank))

    def wait_for_all(self) -> None:
        """A launcher kills all ranks when one exits, so none may leave while rank 0 writes its reports."""
        self._peers.any([False])

    def _adopt(self, rank: int, position: int, theirs: Case) -> None:
        ledger = self._ledger
        if copy := self._copies.get((rank, position)):
            message = copy.finding.message if theirs.finding.params == copy.finding.params else theirs.finding.message
            copy.finding, copy.superseded = replace(theirs.finding, message=message), theirs.superseded
            ledger.changed.add(copy)
        elif not any(_same_cause(case, theirs) for case in ledger.cases):
            theirs.finding = replace(theirs.finding, message=f"{theirs.finding.message} on rank {rank}")
            self._copies[rank, position] = theirs
            ledger.add(theirs)


def _same_cause(ours: Case, theirs: Case) -> bool:
    first, second = ours.finding, theirs.finding
    if (first.check, first.severity) != (second.check, second.severity) or (theirs.is_open and not ours.is_open):
        return False
    if not second.params:
        return (first.location, first.cause) == (second.location, second.cause)
    return set(second.params) <= set(first.params) or (ours.kind, first.location) == (theirs.kind, second.location)
