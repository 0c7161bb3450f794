"""Compares fingerprints of the weights around and between optimizer steps."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

import numpy as np
from torch import Tensor

from .blocks import Floats, Ints, Mask
from .fingerprints import Fingerprints, fingerprint
from .table import ParamTable

_CLOSE = 0.3


@dataclass
class Moves:
    """How the weights changed during one batch and just before it."""

    stepped: Mask
    moved: Mask
    """By its own optimizer's step."""
    dragged: Mask
    """By the step of an optimizer that should have left it alone."""
    spoiled: Mask
    """Made non-finite by a step."""
    compared: Mask
    """Writes outside the steps would have been seen."""
    written: Mask
    """Outside any step."""
    written_early: Mask
    """Before the batch began."""
    follows: Mask
    """Written, and now at or on its way to the value of a parameter that is being trained."""
    update: Floats
    """The norm of its latest observed update."""
    weight: Floats
    drift: Floats
    """The norm of the net change between its previous step and this one, or NaN."""
    undone: Mask
    """That change took back the previous update."""
    pinned: Mask
    """Its values sit at a common bound."""
    shares_with: dict[int, int] = field(default_factory=dict)

    @classmethod
    def none(cls, size: int) -> Moves:
        stepped, moved, dragged, spoiled, compared, written, early, follows, undone, pinned = np.zeros((10, size), bool)
        update, weight, drift = np.full((3, size), np.nan)
        return cls(
            stepped, moved, dragged, spoiled, compared, written, early, follows, update, weight, drift, undone, pinned
        )


class WeightAudit:
    def __init__(self, table: ParamTable, weights: Callable[[], Sequence[Tensor | None]]) -> None:
        self._table, self._weights = table, weights
        self.size = len(table)
        self.moves = Moves.none(self.size)
        self._latest = self._before = self._after = fingerprint(weights())
        self._seen = np.ones(self.size, bool)
        """No step has moved it since `_latest`."""
        self._has_before, self._has_after = np.zeros((2, self.size), bool)
        self._update = np.full(self.size, np.nan)

    @property
    def checksums(self) -> Ints:
        return self._latest.checksums

    def next_batch(self) -> Moves:
        moves, self.moves = self.moves, Moves.none(self.size)
        return moves

    def missed_step(self, slots: Ints) -> None:
        self._seen[slots] = self._has_before[slots] = self._has_after[slots] = False

    def look(self, *, early: bool = False) -> Fingerprints:
        """Note what has been written since the last fingerprint."""
        previous, now = self._take()
        written = now.differs(previous) & self._seen
        moves = self.moves
        moves.compared |= self._seen
        moves.written |= written
        moves.written_early |= written & early
        if (unexplained := written & ~self._table.write_known).any():
            moves.follows |= self._followers(unexplained, previous, now)
        self._seen[:] = True
        return now

    def before_step(self, slots: Ints) -> None:
        now, own, moves = self.look(), self._table.mask(slots), self.moves
        known = own & self._has_after
        drifted = known & now.differs(self._after)
        moves.drift[known] = 0.0
        moves.update[own] = self._update[own]
        moves.weight[own] = now.norms(now.values)[own]
        if drifted.any():
            moves.drift[drifted] = now.norms(now.values - self._after.values)[drifted]
            remains = now.norms(now.values - self._before.values)
            moves.undone |= drifted & self._has_before & (remains < 0.2 * self._update)
            for slot, values in enumerate(now.by_tensor(np.abs(now.values)) if moves.undone.any() else ()):
                moves.pinned[slot] = len(values) > 0 and (values == values.max()).mean() >= 0.5
        self._before = self._before.replaced(own, now)
        self._has_before |= own

    def after_step(self, slots: Ints) -> Floats:
        """Returns the estimated norm of every parameter's update."""
        table = self._table
        previous, now = self._take()
        own, moves = self._table.mask(slots), self.moves
        changed = now.differs(previous)
        sizes = now.norms(now.values - previous.values)
        moves.stepped |= own
        moves.moved |= changed & own
        dragged = changed & ~(own & table.trainable & ~table.is_none) & ~table.is_buffer
        moves.dragged |= dragged
        if not np.isfinite(sizes).all():
            moves.spoiled |= changed & ~np.isfinite(sizes) & np.isfinite(previous.norms(previous.values))
        table.has_moved |= changed & own
        if dragged.any():
            moves.shares_with.update(self._sharing(np.flatnonzero(dragged), np.flatnonzero(own & ~dragged)))
        self._update[own] = sizes[own]
        self._anchor(own, now)
        return np.where(changed & (sizes == 0), np.nan, sizes)

    def anchor(self, slots: Ints) -> None:
        """Take the weights as they are after a step that was not audited, to see what is written next."""
        self.missed_step(slots)
        self._anchor(self._table.mask(slots), self.look())

    def twins(self, slots: Sequence[int]) -> dict[int, int]:
        """For each of these parameters, another that has a gradient and nearly the same values."""
        values = self._latest.by_tensor(self._latest.values)
        found = {}
        for slot, others in self._counterparts(slots):
            for other in others:
                if np.linalg.norm(values[slot] - values[other]) <= _CLOSE * np.linalg.norm(values[other]):
                    found[slot] = other
                    break
        return found

    def _anchor(self, own: Mask, now: Fingerprints) -> None:
        self._after = self._after.replaced(own, now)
        self._has_after |= own

    def _take(self) -> tuple[Fingerprints, Fingerprints]:
        previous, self._latest = self._latest, fingerprint(self._weights(), like=self._latest)
        if self._latest.layout != previous.layout:  # a tensor changed its shape, dtype or device
            previous = self._before = self._after = self._latest
            self._has_before[:] = self._has_after[:] = False
        return previous, self._latest

    def _counterparts(self, slots: Sequence[int]) -> list[tuple[int, list[int]]]:
        """The trained parameters that could be the original of each: same size, and the most alike in name."""
        table = self._table
        by_ending: dict[tuple[int, str], list[int]] = {}
        for slot in np.flatnonzero(table.learning & table.had_nonzero).tolist():
            for ending in _endings(table.names[slot]):
                by_ending.setdefault((int(table.size[slot]), ending), []).append(slot)
        found = []
        for slot in slots:
            keys = ((int(table.size[slot]), ending) for ending in _endings(table.names[slot]))
            others = [other for key in keys for other in by_ending.get(key, ())[:8] if other != slot]
            found.append((slot, list(dict.fromkeys(others))[:16]))
        return found

    def _followers(self, written: Mask, previous: Fingerprints, now: Fingerprints) -> Mask:
        old, new = previous.by_tensor(previous.values), now.by_tensor(now.values)
        follows = self._table.nothing()
        for slot, others in self._counterparts(np.flatnonzero(written).tolist()):
            change = new[slot] - old[slot]
            for other in (other for other in others if new[other].shape == change.shape):
                way = new[other] - old[slot]
                close = np.linalg.norm(new[other] - new[slot]) <= _CLOSE * np.linalg.norm(new[other])
                follows[slot] |= close or change @ way > 0.8 * np.linalg.norm(change) * np.linalg.norm(way)
        return follows

    def _sharing(self, slots: Ints, stepped: Ints) -> dict[int, int]:
        weights = self._weights()
        address = {
            slot: w.untyped_storage().data_ptr() for slot in (*stepped, *slots) if (w := weights[slot]) is not None
        }
        owners = {address[slot]: slot for slot in stepped.tolist() if slot in address}
        return {slot: owners[address[slot]] for slot in slots.tolist() if address.get(slot) in owners}


def _endings(name: str) -> list[str]:
    parts = name.split(".")
    return [".".join(parts[start:]) for start in range(1, len(parts) + 1)]
