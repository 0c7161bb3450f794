"""The layers whose gradient or update size departs between two runs at equal steps."""

from __future__ import annotations

import math
import sys
from collections import Counter
from collections.abc import Iterator, Sequence

import numpy as np

from ..core.arrays import Floats
from ..core.naming import figure, owner
from .alignment import align
from .departures import Departure, absences, departures
from .model_changes import name_layers
from .reports import Report, Series, Span

_ALIKE_ORDERS, _ALIKE_BINS = 0.5, 3
"""Layers share a line if their departures are no further apart than this in size and in onset."""


def layer_changes(a: Report, b: Report, most_names: int) -> tuple[list[str], bool]:
    """Return the lines, with the largest departure first, and whether any step could be compared."""
    if not (a.gradients and a.updates and b.gradients and b.updates):
        return [], False
    names = [name for name in b.gradients.rows if name in a.gradients.rows]
    sizes: Counter[str] = Counter()
    for name, parameter in (b.model or {}).items():
        sizes[owner(name) or name] += math.prod(parameter.shape)
    lines, shared = [], False
    for what, old, new in (("gradient", a.gradients, b.gradients), ("update", a.updates, b.updates)):
        known = [name for name in names if name in old.rows and name in new.rows]
        spans, first, second = align(_levels(old), _levels(new), known)
        shared |= bool(spans)
        progress = _progress(a, spans), _progress(b, spans)
        found = list(absences(*align(_absent(old), _absent(new), known), progress))
        if a.step != b.step:  # the model as a whole may have changed in the rest of the longer run's bin
            progress[0][-1:] = progress[1][-1:] = 1
        layers = [sizes.get(name, sys.maxsize) for name in known]
        skips_steps = any(run.options.get("check_every_n_steps", 1) != 1 for run in (a, b))
        found += departures(spans, first, second, progress, layers, sampled=what == "update" or skips_steps)
        for group in _alike(found):
            subject = _subject(known, [departure.layer for departure in group], b, most_names)
            lines.append((_weight(group, len(known), what), f"{what} of {subject}: {_words(group)}"))
    return [line for _, line in sorted(lines, key=lambda line: -line[0])], shared


def _levels(series: Series) -> Series:
    with np.errstate(all="ignore"):
        rows = {name: np.where(row > 0, np.log10(row), np.nan) for name, row in series.rows.items()}
    return Series(series.spans, rows)


def _absent(series: Series) -> Series:
    return Series(series.spans, {name: 1 - np.sign(row) for name, row in series.rows.items()})


def _progress(run: Report, spans: Sequence[Span]) -> Floats:
    """For each bin, the share of its first loss that the run has shed by then."""
    loss = run.loss.rows["mean"]
    steps = np.array([first for first, _ in run.loss.spans])[np.isfinite(loss)]
    loss = loss[np.isfinite(loss)]
    if not len(loss) or not loss[0]:
        return np.zeros(len(spans))
    return (loss[0] - np.interp([last for _, last in spans], steps, loss)) / abs(loss[0])


def _alike(found: Sequence[Departure]) -> Iterator[list[Departure]]:
    for by_size in _split(sorted(found, key=lambda one: one.orders), "orders", _ALIKE_ORDERS):
        for group in _split(sorted(by_size, key=lambda one: one.first_bin), "first_bin", _ALIKE_BINS):
            yield sorted(group, key=lambda one: one.layer)


def _split(ordered: Sequence[Departure], field: str, gap: float) -> list[list[Departure]]:
    groups: list[list[Departure]] = []
    for one in ordered:
        if not groups or getattr(one, field) - getattr(groups[-1][-1], field) > gap:
            groups.append([])
        groups[-1].append(one)
    return groups


def _weight(group: Sequence[Departure], layers: int, what: str) -> float:
    """A change in a part points to its place, and one in the whole does not. Updates follow from gradients."""
    orders = min(max(abs(one.orders) for one in group), 6)
    return orders + (0.5 if what == "gradient" else 0) + (1 if len(group) < layers else 0)


def _subject(layers: Sequence[str], chosen: Sequence[int], run: Report, most: int) -> str:
    return "every layer" if len(chosen) == len(layers) > 2 else name_layers(run, [layers[at] for at in chosen], most)


def _words(group: Sequence[Departure]) -> str:
    orders = sorted(one.orders for one in group)
    first = min(group, key=lambda one: one.step)
    when = f"{first.certainty} step {first.step}"
    if all(one.until is not None for one in group):
        when += f", until step {max(one.until or 0 for one in group)}"
    if math.isinf(orders[0]):
        return f"None or zero in {'B' if orders[0] < 0 else 'A'}, {when}"
    return f"{_factor(orders)} in B, {when}"


def _factor(orders: Sequence[float]) -> str:
    sizes = sorted(map(abs, orders))
    shown = (sizes[0], sizes[-1]) if sizes[-1] - sizes[0] > _ALIKE_ORDERS else (sizes[len(sizes) // 2],)
    factors = " to ".join(figure(float(f"{10 ** min(size, 300):.2g}")) for size in shown)
    return f"{factors} times {'smaller' if orders[0] < 0 else 'larger'}"
