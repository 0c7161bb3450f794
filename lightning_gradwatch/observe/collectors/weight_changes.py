"""Compares fingerprints of the weights around and between optimizer steps."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

import numpy as np
from torch import Tensor

from ...core.arrays import Floats, Ints, Mask
from ...core.fingerprints import Fingerprints
from ...core.params import ParamTable
from ...measure.fingerprints import fingerprint

_CLOSE = 0.3


@dataclass
class WeightChanges:
    """How the weights changed during one batch and just before it."""

    stepped: Mask
    moved: Mask
    """By its own optimizer's step."""
    moved_while_frozen: Mask
    """By the step of an optimizer that should have left it alone."""
    made_nonfinite: Mask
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
    def none(cls, size: int) -> WeightChanges:
        stepped, moved, moved_while_frozen, made_nonfinite, compared, written, early, follows, undone, pinned = (
            np.zeros((10, size), bool)
        )
        update, weight, drift = np.full((3, size), np.nan)
        return cls(
            stepped,
            moved,
            moved_while_frozen,
            made_nonfinite,
            compared,
            written,
            early,
            follows,
            update,
            weight,
            drift,
            undone,
            pinned,
        )


class WeightAudit:
    def __init__(self, table: ParamTable, weights: Callable[[], Sequence[Tensor | None]]) -> None:
        self._table, self._weights = table, weights
        self.size = len(table)
        self.changes = WeightChanges.none(self.size)
        self._latest = self._before = self._after = fingerprint(weights())
        self._seen = np.ones(self.size, bool)
        """No step has moved it since `_latest`."""
        self._has_before, self._has_after = np.zeros((2, self.size), bool)
        self._update = np.full(self.size, np.nan)

    @property
    def checksums(self) -> Ints:
        return self._latest.checksums

    def next_batch(self) -> WeightChanges:
        changes, self.changes = self.changes, WeightChanges.none(self.size)
        return changes

    def missed_step(self, slots: Ints) -> None:
        self._seen[slots] = self._has_before[slots] = self._has_after[slots] = False

    def look(self, *, early: bool = False) -> Fingerprints:
        """Note what has been written since the last fingerprint."""
        previous, now = self._take()
        written = now.differs(previous) & self._seen
        changes = self.changes
        changes.compared |= self._seen
        changes.written |= written
        changes.written_early |= written & early
        if (unexplained := written & ~self._table.write_known).any():
            changes.follows |= self._followers(unexplained, previous, now)
        self._seen[:] = True
        return now

    def before_step(self, slots: Ints) -> None:
        now, own, changes = self.look(), self._table.mask(slots), self.changes
        known = own & self._has_after
        drifted = known & now.differs(self._after)
        changes.drift[known] = 0.0
        changes.update[own] = self._update[own]
        changes.weight[own] = now.norms(now.values)[own]
        if drifted.any():
            changes.drift[drifted] = now.norms(now.values - self._after.values)[drifted]
            remains = now.norms(now.values - self._before.values)
            changes.undone |= drifted & self._has_before & (remains < 0.2 * self._update)
            for slot, values in enumerate(now.by_tensor(np.abs(now.values)) if changes.undone.any() else ()):
                changes.pinned[slot] = len(values) > 0 and (values == values.max()).mean() >= 0.5
        self._before = self._before.replaced(own, now)
        self._has_before |= own

    def after_step(self, slots: Ints) -> Floats:
        """Returns the estimated norm of every parameter's update."""
        table = self._table
        previous, now = self._take()
        own, changes = self._table.mask(slots), self.changes
        changed = now.differs(previous)
        sizes = now.norms(now.values - previous.values)
        changes.stepped |= own
        changes.moved |= changed & own
        moved_while_frozen = changed & ~(own & table.trainable & ~table.is_none) & ~table.is_buffer
        changes.moved_while_frozen |= moved_while_frozen
        if not np.isfinite(sizes).all():
            changes.made_nonfinite |= changed & ~np.isfinite(sizes) & np.isfinite(previous.norms(previous.values))
        table.has_moved |= changed & own
        if moved_while_frozen.any():
            changes.shares_with.update(
                self._sharing(np.flatnonzero(moved_while_frozen), np.flatnonzero(own & ~moved_while_frozen))
            )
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
