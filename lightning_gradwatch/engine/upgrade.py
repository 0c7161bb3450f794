"""Converts the checkpoint state of earlier releases to the present format."""

from __future__ import annotations

from ast import literal_eval
from collections.abc import Mapping
from copy import deepcopy
from typing import Any

from ..ledger.confirmation import subject_digest
from ..measure.fingerprints import signature
from ..naming import text_digest

FORMAT = 2
RENAMED_COLUMNS = {
    "level": "log10_rms",
    "zero_spell": "zero_run",
    "zero_spell_since": "zero_run_since",
    "strays": "nonzero_steps",
    "resting_since": "lr_zero_since",
    "owed_since": "unstepped_since",
}
_COUNTERS = {
    "stale_grad": ("steps", "piled"),
    "wrong_mode": ("audits", "eval"),
    "not_optimized": ("audits", "left_out"),
    "not_updated": ("audits", "rounding"),
    "unexpected_change": ("twice", "twice"),
    "vanishing_grad": ("noise", "rounding"),
    "grad_erased": ("discards", "discarded"),
}
"""The column in which a check of 0.2.0 counted a symptom, and the kind of cause whose clock now does."""


def upgrade(stored: Mapping[str, Any]) -> dict[str, Any]:
    """Return the state in the present format. 0.1.0 and 0.2.0 both wrote format 1, the second with more keys."""
    if stored["format"] == FORMAT:
        return dict(stored)
    state = deepcopy(dict(stored))
    state["format"] = FORMAT
    for finding in state["findings"]:
        is_open = finding["resolved_at"] is None
        finding["state"] = "superseded" if finding.pop("superseded") else "open" if is_open else "resolved"
    if signatures := state.get("signatures"):
        signatures["tensors"] = {name: signature(*sampled) for name, sampled in signatures["tensors"].items()}
    state["memory"] = {check: _upgrade_memory(check, kept) for check, kept in state.get("memory", {}).items()}
    state["history"] = {RENAMED_COLUMNS.get(name, name): values for name, values in state["history"].items()}
    tiny_since = dict(zip(state["names"], state["history"].pop("tiny_since"), strict=True))
    state["memory"].setdefault("vanishing_grad", {"columns": {}})["columns"]["tiny_since"] = [-1, tiny_since]
    return state


def _upgrade_memory(check: str, stored: Mapping[str, Any]) -> dict[str, Any]:
    """The verdicts of earlier traces are left out, because a resumed run traces its first steps again."""
    columns = stored["columns"]
    clocks = []
    history = {}
    if check in _COUNTERS:
        counter, kind = _COUNTERS[check]
        _, counts = columns.pop(counter, (0, {}))
        _, since = columns.pop(f"{counter} since", (0, {}))
        for name, times in counts.items():
            clocks.append([kind, name, True, {"first": since.get(name, 0), "times": times}])
    for topic, subject, _, seen in stored["sightings"]:
        if topic == "waiting":
            kind, line, _, _, names = literal_eval(subject)
            clocks.append([kind, subject_digest(line, names), False, {"first": seen["first"], "times": 1}])
        elif topic in ("explosion", "scheduler"):
            history[subject] = {"first_step": seen["first"], **seen["details"]}
        elif topic == "output":
            history[text_digest(subject)] = seen["details"]
        elif topic == "write" and check == "unexpected_change":
            for column, fill, value in (
                ("writes", 0, seen["count"]),
                ("harmful_writes", 0, seen["details"]["harmful"]),
                ("first_write", -1, seen["first"]),
                ("last_write", -1, seen["last"]),
            ):
                columns.setdefault(column, [fill, {}])[1][subject] = value
    return {"columns": columns, "clocks": clocks, "history": history}
