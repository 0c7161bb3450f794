"""What a checkpoint keeps of a watcher: plain, versioned data that loads without this package."""

from __future__ import annotations

from collections.abc import Mapping
from copy import deepcopy
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import numpy.typing as npt

from ..core.facts import Fact
from ..core.loss import LossHistory
from ..core.memory import Memory
from ..core.naming import fingerprint
from ..core.notices import warn
from ..core.params import Params
from ..core.timeline import Timeline
from ..findings import Finding
from ..measure.signatures import signature
from ..observe.collectors.resume import Loaded
from .entry import Entry
from .redaction import with_sources
from .saved_memory import SavedMemory, dump_memory, parse_memory, restore_memory
from .saved_timeline import dump_timeline, parse_timeline, restore_timeline
from .watcher import Watcher

FORMAT = 2
# The keys of "history" as checkpoints have them, and the columns that they stand for.
_HISTORY = {
    **{name: name for name in ("steps", "absent", "absent_since", "longest_gap", "is_none", "had_any", "had_nonzero")},
    **{name: name for name in ("has_moved", "best", "first", "resting_since", "owed_since")},
    "level": "log10_rms",
}
_OPTIONAL = ("zero_spell", "zero_spell_since", "strays", "first_weight_rms", "largest_update_rms", "highest_lr")
"""Further keys of "history", which 0.1.0 neither writes nor reads."""
_TINY_SINCE = "vanishing_grad", "tiny_since"
"""One check's column, which the format has always kept in "history"."""


@dataclass(frozen=True)
class Saved:
    """A checkpoint's state, after it has been checked."""

    step: int
    watched_steps: int
    skipped_steps: int
    sizes: dict[str, int]
    columns: dict[str, npt.NDArray[Any]]
    entries: list[tuple[Entry, list[str]]]
    """Each with the parameters that it still flags."""
    histories: list[tuple[int, float, float, list[float]]]
    loss: LossHistory
    memories: dict[str, SavedMemory]
    signatures: dict[str, Any] | None
    """What `resume_mismatch` compares."""
    timeline: Timeline | None

    @property
    def findings(self) -> list[Finding]:
        return [entry.finding for entry, _ in self.entries]


def dump(watcher: Watcher) -> dict[str, Any]:
    scene, ledger, params = watcher.scene, watcher.ledger, watcher.scene.params
    histories = [reader.history for reader in scene.optimizers.readers]
    for history in histories:
        history.fold()
    watcher.publisher.history.catch_up()
    slots = _parameters(params)
    entries = [
        {
            **entry.finding.to_dict(),
            "kind": entry.kind,
            "superseded": entry.superseded,
            "flagged": [params.names[slot] for slot in entry.slots.tolist()],
        }
        for entry in ledger.entries
    ]
    check, column = _TINY_SINCE
    tiny_since = ledger.memories.get(check, Memory(params, 0)).column(column, -1)
    columns = {key: getattr(params, name) for key, name in _HISTORY.items()} | {column: tiny_since}
    columns |= {name: getattr(params, name) for name in _OPTIONAL}
    resume = watcher.observer.collectors.get(Fact.RESUME)
    return {
        "signatures": resume.signatures() if resume and watcher.run.schedule else None,
        "format": FORMAT,
        "step": int(scene.step),
        "watched_steps": int(scene.watched_steps),
        "names": [params.names[slot] for slot in slots],
        "sizes": params.size[slots].tolist(),
        "history": {key: values[slots].tolist() for key, values in columns.items()},
        "findings": entries,
        "skipped_steps": scene.skipper.steps if scene.skipper else 0,
        "tracks": [[h.steps, float(h.peak), float(h.first), list(map(float, h.totals))] for h in histories],
        "loss": [scene.loss.first, scene.loss.latest],
        "memory": {check: dump_memory(memory, params) for check, memory in ledger.memories.items()},
        "timeline": dump_timeline(scene.timeline, slots),
    }


def upgraded(state: Mapping[str, Any]) -> dict[str, Any]:
    """Format 1 has sampled values, paths and source code where format 2 has digests of them."""
    if state["format"] == FORMAT:
        return dict(state)
    state = {**deepcopy(dict(state)), "format": FORMAT}
    if signatures := state.get("signatures"):
        signatures["tensors"] = {name: signature(*sampled) for name, sampled in signatures["tensors"].items()}
    for memory in state.get("memory", {}).values():
        for sighting in memory["sightings"]:
            if sighting[0] in ("waiting", "output", "statement", "birth"):
                sighting[1] = fingerprint(sighting[1])
    return state


def parse(state: Mapping[str, Any]) -> Saved | None:
    """Check a state in full before any of it is used. Warns, and returns None, if it cannot be."""
    try:
        if state["format"] not in (1, FORMAT):
            _start_afresh(
                f"has format {state['format']!r}, and this version of the package reads formats up to {FORMAT}"
            )
            return None
        state = with_sources(upgraded(state))
        sizes = {str(name): int(size) for name, size in zip(state["names"], state["sizes"], strict=True)}
        blank = Params()
        keys = _HISTORY | {name: name for name in _OPTIONAL if name in state["history"]}
        columns = {
            name: np.array(state["history"][key], getattr(blank, name).dtype).reshape(len(sizes))
            for key, name in keys.items()
        }
        memories = {check: parse_memory(kept) for check, kept in state.get("memory", {}).items()}
        check, column = _TINY_SINCE
        tiny_since = dict(zip(sizes, map(int, state["history"][column]), strict=True))
        memories.setdefault(check, SavedMemory({}, [])).columns[column] = -1, tiny_since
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
        if signatures := state.get("signatures"):
            tensors = {
                str(name): [int(n), str(kind), [str(first), str(second)]]
                for name, (n, kind, (first, second)) in signatures["tensors"].items()
            }
            signatures = {"tensors": tensors, "opening_rates": [*map(float, signatures["opening_rates"])]}
        first, latest = map(float, state["loss"])
        steps = int(state["step"]), int(state["watched_steps"]), int(state.get("skipped_steps", 0))
        timeline = parse_timeline(state["timeline"], len(sizes)) if "timeline" in state else None
        loss = LossHistory(first, latest)
        return Saved(*steps, sizes, columns, entries, histories, loss, memories, signatures, timeline)
    except (AttributeError, KeyError, IndexError, TypeError, ValueError, OverflowError) as error:
        _start_afresh(f"is damaged ({type(error).__name__}: {error})")
        return None


def restore(watcher: Watcher, saved: Saved, loaded: Loaded | None) -> None:
    scene, ledger, params = watcher.scene, watcher.ledger, watcher.scene.params
    sizes = {params.names[slot]: int(params.size[slot]) for slot in _parameters(params)}
    if odd := sorted({name for name, _ in set(sizes.items()) ^ set(saved.sizes.items())}):
        _start_afresh(f"belongs to a different model ({odd[0]} is not the same)")
        return
    slot_of = {name: slot for slot, name in enumerate(params.names)}
    for column, values in saved.columns.items():
        getattr(params, column)[[slot_of[name] for name in saved.sizes]] = values
    for entry, flagged in saved.entries:
        slots = np.array([slot_of[name] for name in flagged if name in slot_of], np.int64)
        ledger.entries.append(replace(entry, slots=slots, dormant_since=scene.step))
    for check in saved.memories.keys() & ledger.memories.keys():
        restore_memory(ledger.memories[check], saved.memories[check], slot_of)
    for reader, (steps, peak, first, totals) in zip(scene.optimizers.readers, saved.histories, strict=False):
        reader.history.steps, reader.history.peak, reader.history.first = steps, peak, first
        reader.history.totals.extend(totals)
    if saved.signatures and (resume := watcher.observer.collectors.get(Fact.RESUME)):
        resume.expect(saved.signatures, loaded if scene.run.ranks is None or scene.run.ranks.rank == 0 else None)
    if saved.timeline:
        restore_timeline(scene.timeline, saved.timeline, [slot_of[name] for name in saved.sizes])
    if scene.skipper:
        scene.skipper.steps = saved.skipped_steps
    scene.loss = saved.loss
    scene.earlier_steps += saved.watched_steps


def _parameters(params: Params) -> list[int]:
    slots: list[int] = np.flatnonzero(params.exists & ~params.is_buffer).tolist()
    return slots


def _start_afresh(problem: str) -> None:
    warn(f"GradWatch starts afresh: its state in the checkpoint {problem}")
