"""Works out the map of gradient size and update ratio by layer and step: its rows, and the value of each cell."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Sequence
from itertools import groupby
from typing import NamedTuple

import numpy as np
import numpy.typing as npt
from numpy.lib.stride_tricks import sliding_window_view

from ..naming import NameTree, count, layer_groups, lineage, owner, part_of_a_block
from ..record.arrays import Floats, Ints
from ..record.history import GRADIENT, UPDATE, GradState, ParamHistory
from ..record.params import Params
from ..record.stats import joint_level
from ..record.tables import ratio_levels

_LONGEST_LABEL = 44
_RANGE_OF_RATIOS = -6, 0
"""The same in every run, with the usual 1e-3 in the middle."""
_MAX_ROWS, _MAX_FLAGGED_ROWS, _MAX_ODD_ROWS = 28, 12, 6
_NEIGHBOURS = 3
"""A block is compared with this many on either side. Their median follows a trend, and not one odd block."""
_ODD_ORDERS = 1.0
_LASTING_BINS = 3
_NO_LEVEL = -50.0
"""Stands in for a gradient that is absent, so that it is far from any that is there."""


class Row(NamedTuple):
    """Some neighbouring parameters."""

    label: str
    checks: str
    """The checks that flag the row."""
    is_odd: bool
    slots: list[int]


class Panel(NamedTuple):
    """One quantity, as its log10 by row and by bin of steps. A cell that is NaN shows its state instead."""

    title: str
    levels: Floats
    bottom: int
    top: int


class LayerMap(NamedTuple):
    """Panels with the same rows and columns."""

    title: str
    rows: list[Row]
    first_steps: list[int]
    """The step on which each column begins."""
    states: Ints
    panels: list[Panel]


@np.errstate(all="ignore")
def layer_map(history: ParamHistory, table: Params, flags: npt.NDArray[np.str_]) -> LayerMap | None:
    if not history.rows or not table.real.any():
        return None
    all_levels, states = _cells(history, table)
    rows = _choose_rows(table, flags, all_levels[GRADIENT])
    # Merge the parameters of each row, so that the cells are by row and bin.
    members = np.concatenate([row.slots for row in rows])
    starts = np.cumsum([0, *(len(row.slots) for row in rows)])[:-1]
    states = np.maximum.reduceat(states[:, members], starts, -1).T
    gradients = joint_level(all_levels[GRADIENT][:, members], table.size[members], starts).T
    ratios = ratio_levels(all_levels[..., members], table.size[members], starts).T.clip(*_RANGE_OF_RATIOS)
    has_level = np.isfinite(gradients) & (states != GradState.NONFINITE)
    gradients = np.where(has_level, gradients, np.nan)
    panels = [Panel("Gradient RMS", gradients, *_colour_range(gradients))]
    if not np.isnan(ratios).all():
        panels.append(Panel("Update / weight", np.where(has_level, ratios, np.nan), *_RANGE_OF_RATIOS))
    prefix = _common_prefix(rows)
    return LayerMap(
        title=_title(prefix, frozen=int(table.real.sum()) - len(members)),
        rows=[row._replace(label=_shortened(row.label.removeprefix(f"{prefix}."))) for row in rows],
        first_steps=[first for first, _ in history.spans()],
        states=states,
        panels=panels,
    )


def _choose_rows(table: Params, flags: npt.NDArray[np.str_], levels: Floats) -> list[Row]:
    """`levels` is by bin and slot. What has been frozen throughout gets no row."""
    shown = table.real & (table.trainable | (table.steps > 0) | (flags != ""))
    slots = np.flatnonzero(shown if shown.any() else table.real).tolist()
    names = [table.names[slot] for slot in slots]
    tree = NameTree(names)
    checks: list[str] = flags[slots].tolist()
    has_room = len(set(map(owner, names))) <= _MAX_ROWS
    odd = set() if has_room else _odd_ones(names, checks, table.size[slots].tolist(), levels[:, slots])
    order = list(range(len(names)))
    if len(list(groupby(checks))) > 2 * _MAX_FLAGGED_ROWS:  # scattered all over the model
        order.sort(key=checks.__getitem__)
    rows = []
    for (flag, is_odd), group in groupby(order, lambda at: (checks[at], at in odd)):
        run = list(group)
        share = max(1, round(_MAX_ROWS * len(run) / len(names)))
        for label, members in layer_groups([names[at] for at in run], share).items():
            chosen = [names[run[member]] for member in members]
            is_one_layer = len(set(map(owner, chosen))) == 1
            if flag or is_odd or is_one_layer:
                modules = tree.cover(chosen)
                if len(modules) == 1:
                    label = modules[0]
            rows.append(Row(label, flag, is_odd, [slots[run[member]] for member in members]))
    return rows


def _odd_ones(names: Sequence[str], checks: Sequence[str], sizes: Sequence[int], levels: Floats) -> set[int]:
    """The parameters of the few stretches of layers that stand out most from their like in the blocks around."""
    levels = np.nan_to_num(levels, nan=_NO_LEVEL)
    distance = np.zeros(len(names))
    for peers in _peers(names, sizes):
        padded = np.pad(levels[:, peers], ((0, 0), (_NEIGHBOURS, _NEIGHBOURS)), mode="reflect")
        gaps = abs(levels[:, peers] - np.median(sliding_window_view(padded, 2 * _NEIGHBOURS + 1, 1), -1))
        distance[peers] = sliding_window_view(gaps, min(_LASTING_BINS, len(gaps)), 0).min(-1).max(0)
    # A layer is as odd as its largest tensor. The gradient of a bias may be mere rounding noise.
    largest: dict[str, int] = {}
    for position, name in enumerate(names):
        if sizes[position] > sizes[largest.setdefault(owner(name), position)]:
            largest[owner(name)] = position
    scores = [0.0 if flags else distance[largest[owner(name)]] for name, flags in zip(names, checks, strict=True)]
    runs = groupby(range(len(names)), lambda at: scores[at] >= _ODD_ORDERS)
    stretches = [list(run) for is_odd, run in runs if is_odd]
    stretches.sort(key=lambda run: -max(scores[at] for at in run))
    return {position for run in stretches[:_MAX_ODD_ROWS] for position in run}


def _peers(names: Sequence[str], sizes: Sequence[int]) -> list[list[int]]:
    """Parameters that play the same part in repeated blocks: by their names, or else by their kind and size."""
    by_name: defaultdict[str, list[int]] = defaultdict(list)
    for position, name in enumerate(names):
        by_name[part_of_a_block(name)].append(position)
    by_size: defaultdict[tuple[str, int], list[int]] = defaultdict(list)
    for position in sorted(at for peers in by_name.values() if len(peers) <= _NEIGHBOURS for at in peers):
        by_size[names[position].rpartition(".")[2], sizes[position]].append(position)
    return [peers for peers in (*by_name.values(), *by_size.values()) if len(peers) > _NEIGHBOURS]


def _colour_range(levels: Floats) -> tuple[int, int]:
    """Return the lowest and the highest level of the colour bar, which spans 4 to 12 orders of magnitude."""
    if np.isnan(levels).all():
        return -4, 0
    top, lowest = math.ceil(np.nanmax(levels)), math.floor(np.nanmin(levels))
    return min(top - 4, max(top - 12, lowest)), top


def _common_prefix(rows: Sequence[Row]) -> str:
    """Return the innermost module that holds all rows, if its name is long enough to be worth moving to the title."""
    shared = (part for part in lineage(rows[0].label) if all(row.label.startswith(f"{part}.") for row in rows))
    longest = max(shared, key=len, default="")
    return longest if len(longest) > _LONGEST_LABEL // 4 else ""


def _title(prefix: str, *, frozen: int) -> str:
    title = "Gradient flow"
    if prefix:
        title += f" in {_shortened(prefix)}"
    if frozen:
        title += f" ({count(frozen, 'frozen tensor')} not shown)"
    return title


def _cells(history: ParamHistory, table: Params) -> tuple[Floats, Ints]:
    """Return the levels by kind, bin and slot, and the states. A cell without a measurement repeats the one before."""
    levels, _, states = history.in_order(len(table))
    for now in range(1, len(states)):
        waits = np.isnan(levels[GRADIENT, now]) & (states[now] == GradState.UNSEEN) & table.learning
        levels[GRADIENT, now, waits] = levels[GRADIENT, now - 1, waits]
        states[now, waits] = states[now - 1, waits]
        unmeasured = np.isnan(levels[UPDATE:, now]).all(0)  # only audits measure an update
        levels[UPDATE:, now, unmeasured] = levels[UPDATE:, now - 1, unmeasured]
    return levels, np.maximum(states, GradState.UNTRAINED)


def _shortened(label: str) -> str:
    return label if len(label) <= _LONGEST_LABEL else "..." + label[3 - _LONGEST_LABEL :]
