"""What a checkpoint keeps of a watcher: plain, versioned data that loads without this package."""

from __future__ import annotations

import base64
import math
import zlib
from collections.abc import Mapping, Sequence
from copy import deepcopy
from dataclasses import dataclass, field, fields, replace
from operator import attrgetter
from typing import Any

import msgspec
import numpy as np
import numpy.typing as npt

from ..errors import warn
from ..findings import Finding
from ..ledger.check import Check
from ..ledger.confirmation import Clock, Tracker
from ..ledger.entry import Entry, State
from ..measure.fingerprints import SMALL
from ..observe.resume import Loaded
from ..record.arrays import Ints
from ..record.history import GRADIENT, UPDATE, WEIGHT, Curve, LossHistory, Point, Timeline
from ..record.norms import Distribution
from ..record.params import Params
from ..registry import ALL_NAMES, CHECKS
from .redaction import with_sources
from .upgrade import FORMAT, upgrade
from .watcher import Watcher

_POINT = np.dtype("<i8, <i8, <i8, <f8, <f8, <f8, ?")
"""The fields of a `Point`, in their order."""
_fields_of_a_point = attrgetter(*(part.name for part in fields(Point)))
_STORED_KINDS = {"": [GRADIENT, UPDATE], "weight_": [WEIGHT]}
"""The prefix of the keys for each kind of level. A checkpoint may lack the weights."""


def dump_timeline(timeline: Timeline, slots: Sequence[int], sizes: Ints) -> dict[str, Any]:
    """The arrays are compressed into text. As lists, they would be larger than a small model."""
    history = timeline.params
    levels, counts, states = (values[..., slots] for values in history.in_order(max(slots, default=-1) + 1))
    counts[WEIGHT][:, sizes <= SMALL] = 0  # the RMS of so few values would give them away
    levels = np.where(counts > 0, levels, 0)
    curves = {name: value for name, value in vars(timeline).items() if name != "params"}
    bins = {"widest": history.widest, "starts": sorted(history.rows), "steps": [history.first_step, history.last_step]}
    arrays = {"states": _packed(states, "i1")}
    for prefix, kinds in _STORED_KINDS.items():
        arrays[f"{prefix}levels"] = _packed(levels[kinds], "<f2")
        arrays[f"{prefix}counts"] = _packed(counts[kinds], "<f4")
    return {**msgspec.to_builtins(curves, enc_hook=_dump_part), "params": {**bins, **arrays}}


def parse_timeline(saved: Mapping[str, Any], size: int) -> Timeline:
    """Read a stored timeline, whose slots are the positions among the checkpoint's `size` parameters."""
    curves = {part.name: saved[part.name] for part in fields(Timeline) if part.name != "params" and part.name in saved}
    timeline = msgspec.convert(curves, Timeline, dec_hook=_parse_part)
    kept, history = saved["params"], timeline.params
    history.widest = _width(kept)
    history.rows = {int(start): row for row, start in enumerate(kept["starts"])}
    history.first_step, history.last_step = map(int, kept["steps"])
    shape = len(history.rows), size
    history.states = _unpacked(kept["states"], "i1").reshape(shape).copy()
    history.counts = np.zeros((len(history.counts), *shape), np.float32)
    history.sums = np.zeros_like(history.counts)
    for prefix, kinds in _STORED_KINDS.items():
        if f"{prefix}counts" in kept:
            counts = _unpacked(kept[f"{prefix}counts"], "<f4").reshape(len(kinds), *shape)
            history.counts[kinds] = counts
            history.sums[kinds] = _unpacked(kept[f"{prefix}levels"], "<f2").reshape(counts.shape) * counts
    return timeline


def restore_timeline(timeline: Timeline, saved: Timeline, slots: Sequence[int]) -> None:
    """`slots` are those that the checkpoint's parameters have in this run. The observer keeps its `params`."""
    history, kept = timeline.params, saved.params
    vars(timeline).update(vars(replace(saved, params=history)))
    vars(history).update(vars(kept))
    for name in ("sums", "counts", "states"):
        values = getattr(kept, name)
        spread = np.zeros((*values.shape[:-1], max(slots, default=-1) + 1), values.dtype)
        spread[..., slots] = values
        setattr(history, name, spread)


def _dump_part(part: Curve | Distribution) -> Any:
    if isinstance(part, Distribution):
        return _packed(list(part.counts.items()), "<i8")
    return {"widest": part.widest, "points": _packed(list(map(_fields_of_a_point, part.bins.values())), _POINT)}


def _parse_part(kind: type, saved: Any) -> Curve | Distribution:
    if kind is Distribution:
        return Distribution(dict(_unpacked(saved, "<i8").reshape(-1, 2).tolist()))
    return Curve(_width(saved), [Point(*row) for row in _unpacked(saved["points"], _POINT).tolist()])


def _width(saved: Mapping[str, Any]) -> int:
    if (widest := int(saved["widest"])) < 1:
        raise ValueError(f"a bin cannot be {widest} steps wide")
    return widest


def _packed(values: npt.ArrayLike, dtype: npt.DTypeLike) -> str:
    with np.errstate(all="ignore"):
        return base64.b64encode(zlib.compress(np.asarray(values, dtype).tobytes(), 1)).decode()


def _unpacked(text: str, dtype: npt.DTypeLike) -> npt.NDArray[Any]:
    try:
        return np.frombuffer(zlib.decompress(base64.b64decode(text)), dtype)
    except zlib.error as error:
        raise ValueError(f"the history cannot be unpacked: {error}") from None


_GRADIENT_COLUMNS = ("steps", "is_none", "had_any", "had_nonzero", "log10_rms", "best", "first")
_STREAK_COLUMNS = ("absent", "absent_since", "longest_gap", "zero_run", "zero_run_since", "nonzero_steps")
_UPDATE_COLUMNS = ("has_moved", "unstepped_since", "first_weight_rms", "largest_update_rms")
_RATE_COLUMNS = ("lr_zero_since", "highest_lr")
_COLUMNS = (*_GRADIENT_COLUMNS, *_STREAK_COLUMNS, *_UPDATE_COLUMNS, *_RATE_COLUMNS)
"""The columns of `Params` that a resumed run continues."""
_COLUMNS_OF_ONE_RUN = ("settled", "ignored", "dismissed")

Number = bool | int | float


@dataclass
class _SavedEntry:
    """The keys that a stored finding has beyond those of `Finding`."""

    kind: str
    state: State
    flagged: list[str]


@dataclass
class _SavedMemory:
    """One check's memory and clocks. Tensors go by name here, as their slots may differ in the next run."""

    columns: dict[str, tuple[Number, dict[str, Number]]]
    """Each column has the value that it starts with, and the values that differ from that."""
    clocks: list[tuple[str, str, bool, Clock]] = field(default_factory=list)
    """The kind of cause, the subject, whether that is a tensor, and the clock."""
    history: dict[str, Any] = field(default_factory=dict)


@dataclass
class _SavedSignatures:
    """What `resume_mismatch` compares."""

    tensors: dict[str, tuple[int, str, tuple[str, str]]]
    opening_rates: list[float]


@dataclass
class Saved:
    """A checkpoint's state in the present format, after it has been validated."""

    step: int
    watched_steps: int
    names: list[str]
    sizes: list[int]
    history: dict[str, list[Number]]
    tracks: list[tuple[int, float, float, list[float]]]
    """Each optimizer's steps, its highest and its first gradient norm, and its latest norms."""
    loss: tuple[float, float]
    memory: dict[str, _SavedMemory]
    findings: list[Finding]
    entries: list[_SavedEntry]
    """One for each finding. Both are read from the same stored item."""
    skipped_steps: int = 0
    signatures: _SavedSignatures | None = None
    timeline: Timeline | None = None


def dump(watcher: Watcher) -> dict[str, Any]:
    live, measured, ledger, params = watcher.live, watcher.measured, watcher.ledger, watcher.live.params
    watcher.catch_up()  # the weights that are being saved may be those of a step whose norms are still on their way
    histories = [reader.history for reader in live.optimizers.readers]
    live.optimizers.fold_histories()
    watcher.publisher.history.take_rows()
    slots = _parameters(params)
    resume = watcher.observer.resume
    return {
        "format": FORMAT,
        "step": int(watcher.current.number),
        "watched_steps": int(measured.watched_steps(watcher.current.number)),
        "skipped_steps": live.skipper.steps if live.skipper else 0,
        "names": [params.names[slot] for slot in slots],
        "sizes": params.size[slots].tolist(),
        "history": _dump_columns(params, slots),
        "findings": [_dump_entry(entry, params) for entry in ledger.entries],
        "tracks": [[h.steps, float(h.peak), float(h.first), list(map(float, h.totals))] for h in histories],
        "loss": [measured.loss.first, measured.loss.latest],
        "memory": {name: _dump_memory(check, ledger.trackers[name], params) for name, check in ledger.checks.items()},
        "signatures": resume.signatures() if resume else None,
        "timeline": dump_timeline(measured.timeline, slots, params.size[slots]),
    }


def parse(state: Mapping[str, Any]) -> Saved | None:
    """Validate a state in full before any of it is used. If it cannot be used, warn and return None."""
    try:
        if state["format"] not in (1, FORMAT):
            _start_afresh(f"has format {state['format']!r}, and this version reads formats up to {FORMAT}")
            return None
        state = with_sources(upgrade(state))
        saved = msgspec.convert({**state, "entries": state["findings"], "timeline": None}, Saved)
        if {len(saved.sizes), *map(len, saved.history.values())} != {len(saved.names)}:
            raise ValueError("its columns differ in length")
        for check in CHECKS:
            if check.history_type and (memory := saved.memory.get(check.name)):
                memory.history = {key: msgspec.convert(one, check.history_type) for key, one in memory.history.items()}
        if "timeline" in state:
            saved.timeline = parse_timeline(state["timeline"], len(saved.names))
        return saved
    except Exception as error:  # whatever is wrong with the state, it must not end the run
        _start_afresh(f"is damaged ({type(error).__name__}: {error})")
        return None


def restore(watcher: Watcher, saved: Saved, loaded: Loaded | None) -> None:
    live, measured, params = watcher.live, watcher.measured, watcher.live.params
    sizes = {(params.names[slot], int(params.size[slot])) for slot in _parameters(params)}
    if odd := sorted(sizes ^ set(zip(saved.names, saved.sizes, strict=True))):
        _start_afresh(f"belongs to a different model ({odd[0][0]} is not the same)")
        return
    slot_of = {name: slot for slot, name in enumerate(params.names)}
    slots = [slot_of[name] for name in saved.names]
    for column in saved.history.keys() & _COLUMNS:
        getattr(params, column)[slots] = saved.history[column]
    _restore_ledger(watcher, saved, slot_of)
    for reader, (steps, peak, first, totals) in zip(live.optimizers.readers, saved.tracks, strict=False):
        reader.history.steps = steps
        reader.history.peak = peak
        reader.history.first = first
        reader.history.totals.extend(totals)
    if saved.signatures and (resume := watcher.observer.resume):
        is_rank_0 = live.run.ranks is None or live.run.ranks.rank == 0
        resume.expect(vars(saved.signatures), loaded if is_rank_0 else None)
    if saved.timeline:
        restore_timeline(measured.timeline, saved.timeline, slots)
    if live.skipper:
        live.skipper.steps = saved.skipped_steps
    measured.loss = LossHistory(*saved.loss, when_saved=saved.loss[1] if loaded else math.nan)
    measured.earlier_steps += saved.watched_steps


def _restore_ledger(watcher: Watcher, saved: Saved, slot_of: Mapping[str, int]) -> None:
    ledger, known = watcher.ledger, (*ALL_NAMES, *watcher.options.user_checks)
    ledger.resumed_at = watcher.current.number
    for finding, stored in zip(saved.findings, saved.entries, strict=True):
        flagged = np.array([slot_of[name] for name in stored.flagged if name in slot_of], np.int64)
        state = State.CARRIED_OVER if stored.state is State.OPEN else stored.state
        entry = Entry(finding, stored.kind, flagged, state, is_from_checkpoint=True)
        ledger.entries.append(entry)
        if entry.is_open and finding.check not in known:  # the user has taken their own check away
            ledger.resolve(entry, ledger.resumed_at)
    for name in saved.memory.keys() & ledger.checks.keys():
        _restore_memory(ledger.checks[name], ledger.trackers[name], deepcopy(saved.memory[name]), slot_of)


def _dump_columns(params: Params, slots: list[int]) -> dict[str, list[Number]]:
    columns = {name: getattr(params, name)[slots] for name in _COLUMNS}
    columns["first_weight_rms"][params.size[slots] <= SMALL] = np.nan
    return {name: values.tolist() for name, values in columns.items()}


def _dump_entry(entry: Entry, params: Params) -> dict[str, Any]:
    flagged = [params.names[slot] for slot in entry.slots.tolist()]
    return {**entry.finding.to_dict(), "kind": entry.kind, "state": entry.state.value, "flagged": flagged}


def _dump_memory(check: Check, tracker: Tracker, params: Params) -> Any:
    """Tensors that are reported already are left out, so that the resumed run has to show their fault again."""
    memory = check.memory
    pending = ~(memory.settled | memory.dismissed)
    saved = _SavedMemory({}, history=memory.history)
    for name, (_, fill) in list(memory.columns.items()):
        values = memory.column(name, fill)
        slots = np.flatnonzero(pending & (values != fill) & ~np.isnan(values)).tolist()
        if slots and name not in _COLUMNS_OF_ONE_RUN:
            saved.columns[name] = fill, {params.names[slot]: values[slot].item() for slot in slots}
    for kind, clocks in tracker.clocks.items():
        for subject, clock in clocks.items():
            if isinstance(subject, str):
                saved.clocks.append((kind, subject, False, clock))
            elif pending[subject]:
                saved.clocks.append((kind, params.names[subject], True, clock))
    return msgspec.to_builtins(saved, enc_hook=lambda number: number.item())  # NumPy's scalars


def _restore_memory(check: Check, tracker: Tracker, saved: _SavedMemory, slot_of: Mapping[str, int]) -> None:
    check.memory.history.update(saved.history)
    for column, (fill, values) in saved.columns.items():
        for name in values.keys() & slot_of.keys():
            check.memory.column(column, fill)[slot_of[name]] = values[name]
    for kind, subject, is_tensor, clock in saved.clocks:
        if not is_tensor or subject in slot_of:
            tracker.clocks[kind][slot_of[subject] if is_tensor else subject] = clock


def _parameters(params: Params) -> list[int]:
    return np.flatnonzero(params.exists & ~params.is_buffer & ~params.is_outside).tolist()


def _start_afresh(problem: str) -> None:
    warn(f"GradWatch starts afresh: its state in the checkpoint {problem}")
