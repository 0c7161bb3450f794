"""Splits a loss into the terms that it adds up, and finds those that pass no gradient back."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

from ..record.trace import PARAMETER, Op, Pass, Source, Trace, reachable
from .cuts import exports_behind, upstream
from .operations import Kind, is_kind
from .zeros import Zeros, ZeroSource

_STRAIGHT_THROUGH_DEPTH = 3
"""The operations between `x` and `(y - x).detach()`, with one to spare. Further back, `x` is just an ancestor."""


@dataclass(frozen=True)
class IdleTerm:
    """A term that passes no gradient back, with the operation that cuts it or the place where zeros begin."""

    joined: Op
    """The operation that adds it to the loss."""
    cut: Op | None = None
    stop: ZeroSource | None = None
    export: Op | None = None
    """The call that turns it into a Python value, after the cut."""


class Terms:
    """The terms of the loss of one backward pass."""

    def __init__(self, trace: Trace, backward: Pass) -> None:
        self._trace = trace
        self._backward = backward
        self._links = exports_behind(trace)
        self.all = list(self._split())
        """Each term, the operation that adds it, and whether its weight is zero."""

    def idle(self) -> Iterator[IdleTerm]:
        ops = self._trace.ops
        live = [index for index, _, _ in self.all if ops[index].requires_grad]
        feeding: set[int] | None = None
        for index, joined, unweighted in self.all:
            term = ops[index]
            if joined is None or unweighted or not self._is_learned(index):
                continue
            if term.requires_grad and not term.cut:
                if stop := None if term.value_range.zero else self._only_zeros(index):
                    yield IdleTerm(joined, stop=stop)
                continue
            # A baseline subtracted from each sample is meant to be constant.
            if is_kind(joined.name, Kind.SUBTRACTION) and term.numel > 1:
                continue
            if feeding is None:
                feeding = self._ancestors(live)
            cuts = [at for at in self._ancestors([index], stop_at_cuts=True) if ops[at].cut and self._is_learned(at)]
            # So is a target that a term with a gradient uses too, and a copy of a term that only shifts its value.
            if cuts and not any(at in feeding and ops[at].floating for at in cuts) and not self._shifts(index, joined):
                cut = ops[max(cuts, key=lambda at: (ops[at].floating, at))]
                yield IdleTerm(joined, cut=cut, export=term if term.exported and term is not cut else None)

    def satisfied(self, stop: ZeroSource) -> bool:
        """Whether a gradient stops within a term that has reached zero."""
        ops = self._trace.ops
        weighted = [index for index, _, unweighted in self.all if not unweighted]
        done = [index for index in weighted if ops[index].requires_grad and ops[index].value_range.zero]
        return any(ops[index] is stop.op for index in self._ancestors(done))

    def _split(self) -> Iterator[tuple[int, Op | None, bool]]:
        ops = self._trace.ops
        waiting: list[tuple[int, Op | None, bool]] = [(index, None, False) for index in self._backward.losses]
        seen = set()
        while waiting:
            index, joined, unweighted = waiting.pop()
            if index in seen:
                continue
            seen.add(index)
            op = ops[index]
            learned = [source for source in op.inputs if ops[source].requires_grad or self._is_learned(source)]
            if not op.requires_grad or not op.inputs:
                yield index, joined, unweighted
            elif is_kind(op.name, Kind.ADDITION | Kind.SUBTRACTION | Kind.JOIN):
                parts = upstream(self._trace, self._links, index)
                waiting += [(part, op if len(parts) > 1 else joined, unweighted) for part in parts]
            elif is_kind(op.name, Kind.KEEPS_TERMS) and len(op.inputs) == 1:
                waiting.append((op.inputs[0], joined, unweighted))
            elif is_kind(op.name, Kind.MULTIPLICATION | Kind.DIVISION) and len(learned) == 1:
                zero = 0 in op.numbers or any(ops[i].value_range.zero for i in op.inputs if i != learned[0])
                waiting.append((learned[0], joined, unweighted or zero))
            else:
                yield index, joined, unweighted

    def _is_learned(self, index: int) -> bool:
        ops = self._trace.ops
        if ops[index].sources & Source.LEARNED:
            return True
        return bool(self._links) and any(at in self._links for at in self._ancestors([index], stop_at_cuts=True))

    def _shifts(self, index: int, joined: Op) -> bool:
        """Whether a constant is built from the very term that it is added to, as in `x + (y - x).detach()`."""
        ops = self._trace.ops
        partners = {source for source in joined.inputs if ops[source].requires_grad}
        partners.update(term for term, _, _ in self.all if ops[term].requires_grad)
        near = [index]
        for _ in range(_STRAIGHT_THROUGH_DEPTH):
            near = [source for at in near for source in ops[at].inputs]
            if any(source in partners and ops[source].shape == ops[index].shape for source in near):
                return True
        return False

    def _ancestors(self, starts: list[int], *, stop_at_cuts: bool = False) -> set[int]:
        return ancestors(self._trace, starts, self._links, stop_at_cuts=stop_at_cuts)

    def _only_zeros(self, term: int) -> ZeroSource | None:
        """Where a term's gradient stops, if none of it reaches a leaf."""
        nodes = self._backward.nodes
        start = next((index for index, node in enumerate(nodes) if node.op == term), None)
        if start is None or not nodes[start].got.magnitude:
            return None
        seen = {start}
        waiting = [start]
        stops = []
        while waiting:
            index = waiting.pop()
            node = nodes[index]
            if node.op < 0 or is_kind(node.name, Kind.CHECKPOINT):
                return None
            if not node.got.magnitude and len(node.senders) > 1:
                stops.append((index, index))
            if node.got.magnitude:
                for target, sent in node.edges:
                    if not sent.magnitude:
                        stops += [(index, target)] if sent.known else []
                    elif target not in seen:
                        seen.add(target)
                        waiting.append(target)
        return Zeros(self._trace, self._backward).mildest(stops[-4:])


def ancestors(
    trace: Trace, starts: list[int], links: dict[int, int] | None = None, *, stop_at_cuts: bool = False
) -> set[int]:
    def sources(index: int) -> tuple[int, ...]:
        op = trace.ops[index]
        return () if op.name == PARAMETER or (stop_at_cuts and op.cut) else upstream(trace, links or {}, index)

    return set(reachable(starts, sources))


def summands(trace: Trace, backward: Pass) -> Iterator[tuple[int, Op]]:
    """Yield each scalar that the loss adds up, with its weight applied, and the operation that has reduced it."""
    ops, waiting = trace.ops, list(backward.losses)
    for weighted in waiting:
        index = weighted
        while len(live := [at for at in ops[index].inputs if ops[at].requires_grad]) == 1 == ops[live[0]].numel:
            index = live[0]
        if is_kind(ops[index].name, Kind.ADDITION | Kind.SUBTRACTION) and ops[index].numel == 1:
            waiting += [at for at in live if at not in waiting]
        else:
            yield weighted, ops[index]
