"""The content of `report.html`: one page that needs no network."""

from __future__ import annotations

import math
from functools import cache
from typing import Any

import numpy as np

from ..naming import NameTree, format_number, listing, spans_of
from ..options.schema import DEFAULT
from ..record.history import GRADIENT, UPDATE, WEIGHT
from ..record.norms import SPIKE_COLUMNS
from ..record.stats import STAT_NAMES
from ..record.tables import typical_levels
from . import charts, json_report
from .status import Status

_MAX_NAMES = 12


def render(status: Status) -> str:
    tables = {"rows": _rows(status), "parts": _parts(status), "setup": _setup(status)}
    return _template().render(status=status, onsets=status.onsets, charts=status.charts, area=charts, **tables)


@cache
def _template() -> Any:
    from jinja2 import Environment, PackageLoader

    loader = PackageLoader("lightning_gradwatch", "outputs")
    environment = Environment(loader=loader, autoescape=True, trim_blocks=True, lstrip_blocks=True)
    environment.globals.update(columns=STAT_NAMES, spike_columns=SPIKE_COLUMNS, figure=format_number, default=DEFAULT)
    return environment.get_template("report.html")


def _rows(status: Status) -> list[dict[str, Any]]:
    table = status.table
    statistics, typical = json_report.statistics(status), _typical(status)
    rows = []
    for slot in np.flatnonzero(table.exists & ~table.is_buffer).tolist():
        name = table.names[slot]
        values = statistics.get(name, [math.nan] * len(STAT_NAMES))
        if not table.trainable[slot] or not table.optimized[slot]:
            state = "not optimized" if table.trainable[slot] else "frozen"
        elif name in statistics and not math.isfinite(values[0]):
            state = "non-finite"
        elif table.is_none[slot]:
            state = "None"
        else:
            state = "zero" if table.norm[slot] == 0 else "present"
        flags = str(status.flags[slot])
        shown = dict(zip(STAT_NAMES, values, strict=True))
        if state == "present":
            shown.update((stat, column[slot]) for stat, column in typical.items() if math.isfinite(column[slot]))
        cells = ["" if math.isnan(value) else f"{value:.3g}" for value in shown.values()]
        rows.append({"name": name, "flags": flags, "state": state, "size": int(table.size[slot]), "cells": cells})
    return sorted(rows, key=lambda row: not row["flags"])


@np.errstate(all="ignore")
def _typical(status: Status) -> dict[str, list[float]]:
    """The last step says little of these sizes, as a schedule is often near zero by then."""
    sizes = 10 ** typical_levels(status.timeline.params, len(status.table))
    return {
        "norm": (sizes[GRADIENT] * np.sqrt(status.table.size)).tolist(),
        "rms": sizes[GRADIENT].tolist(),
        "update_ratio": (sizes[UPDATE] / sizes[WEIGHT]).tolist(),
    }


def _parts(status: Status) -> list[dict[str, Any]]:
    """What is trained, what is frozen and what is neither, by the modules that each fills."""
    table, trained = status.table, status.trained
    flagged = status.flags != ""
    kinds = {
        "trained": trained & table.trainable & ~flagged,
        "trained, but flagged": trained & table.trainable & flagged,
        "trained, then frozen": trained & ~table.trainable,
        "frozen": ~trained & ~table.trainable,
        "not learning": ~trained & table.trainable,
    }
    tree = NameTree(table.names[slot] for slot in np.flatnonzero(table.real))
    parts = []
    for kind, mask in kinds.items():
        if names := [table.names[slot] for slot in np.flatnonzero(mask & table.real)]:
            values = int(table.size[mask & table.real].sum())
            part = {"kind": kind, "values": values, "share": values / table.size[table.real].sum()}
            parts.append({**part, "modules": listing(spans_of(tree.cover(names)), _MAX_NAMES)})
    return parts


def _setup(status: Status) -> list[tuple[str, str]]:
    rows = []
    for optimizer in status.recipe.get("optimizers", ()):
        words = [optimizer["name"]]
        for name in ("lr", "momentum", "betas", "weight_decay"):
            values = [group.get(name) for group in optimizer["groups"]]
            if any(values) or (values and name == "lr"):
                words.append(f"{name} {listing(list(dict.fromkeys(map(str, values))))}")
        rows.append(("optimizer", ", ".join(words)))
    for name, value in status.recipe.items():
        if name not in ("optimizers", "first_step"):
            text = (listing(value) or "none") if isinstance(value, list) else str(value)
            rows.append((name.replace("_", " "), text))
    return rows
