"""The content of `report.html`: one page that needs no network."""

from __future__ import annotations

import base64
import math
from functools import cache
from typing import TYPE_CHECKING, Any

import numpy as np

from ..core.naming import NameTree, figure, listing, spans_of
from ..core.statistics import STAT_NAMES
from ..options.schema import DEFAULT
from . import curves, json_report, picture
from .status import Status

if TYPE_CHECKING:
    from jinja2 import Template

_MOST_NAMES = 12


def render(status: Status) -> str:
    return _template().render(
        status=status,
        flow=_embedded(status.flow_picture),
        curves=_embedded(curves.draw(status)),
        hint="" if picture.can_draw() else picture.HINT,
        columns=STAT_NAMES,
        rows=_rows(status),
        parts=_parts(status),
        setup=_setup(status),
        figure=figure,
        default=DEFAULT,
    )


@cache
def _template() -> Template:
    from jinja2 import Environment, PackageLoader

    loader = PackageLoader("lightning_gradwatch", "outputs")
    return Environment(loader=loader, autoescape=True, trim_blocks=True, lstrip_blocks=True).get_template("report.html")


def _embedded(drawn: picture.Picture | None) -> str:
    return "data:image/png;base64," + base64.b64encode(drawn.png).decode() if drawn else ""


def _rows(status: Status) -> list[dict[str, Any]]:
    table, statistics, rows = status.table, json_report.statistics(status), []
    for slot in np.flatnonzero(table.exists & ~table.is_buffer).tolist():
        name = table.names[slot]
        values = statistics.get(name, [math.nan] * len(STAT_NAMES))
        if not table.trainable[slot] or not table.optimized[slot]:
            state = "not optimized" if table.trainable[slot] else "frozen"
        elif name in statistics and not math.isfinite(values[0]):
            state = "non-finite"
        else:
            state = "None" if table.is_none[slot] else "zero" if table.norm[slot] == 0 else "present"
        flags = ", ".join(dict.fromkeys(status.flagged.get(name, ())))
        cells = ["" if math.isnan(value) else f"{value:.3g}" for value in values]
        rows.append({"name": name, "flags": flags, "state": state, "size": int(table.size[slot]), "cells": cells})
    return sorted(rows, key=lambda row: not row["flags"])


def _parts(status: Status) -> list[dict[str, Any]]:
    """What is trained, what is frozen and what is neither, by the modules that each fills."""
    table, trained = status.table, status.trained
    flagged = np.array([name in status.flagged for name in table.names], bool)
    kinds = {
        "trained": trained & table.trainable & ~flagged,
        "trained, but flagged": trained & table.trainable & flagged,
        "trained, then frozen": trained & ~table.trainable,
        "frozen": ~trained & ~table.trainable,
        "not learning": ~trained & table.trainable,
    }
    tree, parts = NameTree(table.names[slot] for slot in np.flatnonzero(table.real)), []
    for kind, mask in kinds.items():
        if names := [table.names[slot] for slot in np.flatnonzero(mask & table.real)]:
            values = int(table.size[mask & table.real].sum())
            part = {"kind": kind, "values": values, "share": values / table.size[table.real].sum()}
            parts.append({**part, "modules": listing(spans_of(tree.cover(names)), _MOST_NAMES)})
    return parts


def _setup(status: Status) -> list[tuple[str, str]]:
    rows = []
    for optimizer in status.recipe.get("optimizers", ()):
        settings = {
            name: listing(list(dict.fromkeys(str(group.get(name)) for group in optimizer["groups"])))
            for name in ("lr", "momentum", "betas", "weight_decay")
            if any(group.get(name) or name == "lr" for group in optimizer["groups"])
        }
        rows.append(("optimizer", ", ".join([optimizer["name"], *(f"{k} {v}" for k, v in settings.items())])))
    for name, value in status.recipe.items():
        if name not in ("optimizers", "first_step"):
            rows.append((name.replace("_", " "), listing(value) or "none" if isinstance(value, list) else str(value)))
    return rows
