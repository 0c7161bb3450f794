"""What a checkpoint keeps of a watcher: plain, versioned data that loads without this package."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import numpy.typing as npt

from ..core.notices import warn
from ..core.params import HISTORY, ParamTable
from ..findings import Finding
from .ledger import Entry
from .watcher import Watcher

FORMAT = 1
_STORED_AS = {"log10_rms": "level"}


@dataclass(frozen=True)
class Saved:
    step: int
    watched_steps: int
    sizes: dict[str, int]
    columns: dict[str, npt.NDArray[Any]]
    entries: list[tuple[Entry, list[str]]]
    """Each with the parameters that it still flags."""
    histories: list[tuple[int, float, float, list[float]]]
    loss: tuple[float, float]

    @property
    def findings(self) -> list[Finding]:
        return [entry.finding for entry, _ in self.entries]


def dump(watcher: Watcher) -> dict[str, Any]:
    observer, table = watcher.observer, watcher.observer.table
    for history in observer.histories:
        history.fold()
    slots = _parameters(table)
    entries = [
        {
            **entry.finding.to_dict(),
            "kind": entry.kind,
            "superseded": entry.superseded,
            "flagged": [table.names[slot] for slot in entry.slots.tolist()],
        }
        for entry in watcher.ledger.entries
    ]
    return {
        "format": FORMAT,
        "step": int(observer.step),
        "watched_steps": int(observer.step + observer.earlier_steps + 1),
        "names": [table.names[slot] for slot in slots],
        "sizes": table.size[slots].tolist(),
        "history": {_STORED_AS.get(column, column): getattr(table, column)[slots].tolist() for column in HISTORY},
        "findings": entries,
        "tracks": [[t.steps, float(t.peak), float(t.first), list(map(float, t.totals))] for t in observer.histories],
        "loss": [observer.loss.first, observer.loss.latest],
    }


def parse(state: Mapping[str, Any]) -> Saved | None:
    """Check a state in full before any of it is used. Warns, and returns None, if it cannot be."""
    try:
        if state["format"] != FORMAT:
            _start_afresh(f"has format {state['format']!r}, and this version of the package reads format {FORMAT}")
            return None
        sizes = {str(name): int(size) for name, size in zip(state["names"], state["sizes"], strict=True)}
        blank = ParamTable()
        columns = {
            name: np.array(state["history"][_STORED_AS.get(name, name)], getattr(blank, name).dtype).reshape(len(sizes))
            for name in HISTORY
        }
        entries = [
            (
                Entry(Finding.from_dict(item), str(item["kind"]), superseded=bool(item["superseded"])),
                [*map(str, item["flagged"])],
            )
            for item in state["findings"]
        ]
        histories = [
            (int(n), float(peak), float(first), [*map(float, last)]) for n, peak, first, last in state["tracks"]
        ]
        first_loss, latest_loss = map(float, state["loss"])
        return Saved(
            int(state["step"]),
            int(state["watched_steps"]),
            sizes,
            columns,
            entries,
            histories,
            (first_loss, latest_loss),
        )
    except (KeyError, IndexError, TypeError, ValueError, OverflowError) as error:
        _start_afresh(f"is damaged ({type(error).__name__}: {error})")
        return None


def restore(watcher: Watcher, saved: Saved) -> None:
    observer, table = watcher.observer, watcher.observer.table
    sizes = {table.names[slot]: int(table.size[slot]) for slot in _parameters(table)}
    if odd := sorted({name for name, _ in set(sizes.items()) ^ set(saved.sizes.items())}):
        _start_afresh(f"belongs to a different model ({odd[0]} is not the same)")
        return
    slot_of = {name: slot for slot, name in enumerate(table.names)}
    for column, values in saved.columns.items():
        getattr(table, column)[[slot_of[name] for name in saved.sizes]] = values
    for entry, flagged in saved.entries:
        slots = np.array([slot_of[name] for name in flagged if name in slot_of], np.int64)
        watcher.ledger.entries.append(
            Entry(entry.finding, entry.kind, slots, entry.superseded, dormant_since=observer.step)
        )
    for history, (steps, peak, first, totals) in zip(observer.histories, saved.histories, strict=False):
        history.steps, history.peak, history.first = steps, peak, first
        history.totals.extend(totals)
    observer.loss.first, observer.loss.latest = saved.loss
    observer.earlier_steps += saved.watched_steps


def _parameters(table: ParamTable) -> list[int]:
    slots: list[int] = np.flatnonzero(table.exists & ~table.is_buffer).tolist()
    return slots


def _start_afresh(problem: str) -> None:
    warn(f"GradWatch starts afresh: its state in the checkpoint {problem}")
