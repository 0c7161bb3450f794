"""The table of a loss with several terms. It is information and no finding, as no balance of them is right for all."""

from __future__ import annotations

from collections import Counter
from typing import Any

import torch
from torch import Tensor, nn

from ..analysis.operations import label_of
from ..analysis.terms import summands
from ..findings import printable
from ..naming import count
from ..record.trace import Where
from ..trace.graph import leaves
from .bench import Bench, Run

_MAX_TERMS = 8
"""Beyond so many, the terms of one line share a row."""


def table(bench: Bench) -> str:
    """The whole batch is used, as a term that is a sum grows with it and one that is a mean does not."""
    graph = bench.graph(bench.batch)
    found = [(graph.keys[i], op) for i, op in summands(graph.trace, graph.trace.passes[-1]) if i in graph.keys]
    if len(found) < 2:
        return ""
    run = bench.run(bench.batch, Run([key for key, _ in found]))
    factors = torch.autograd.grad(
        run.loss, [run.kept[key] for key, _ in found], retain_graph=True, materialize_grads=True
    )
    terms: dict[tuple[Where, str, object], Any] = {}
    for (key, op), factor in zip(found, factors, strict=True):
        row = op.where, label_of(op), key if len(found) <= _MAX_TERMS else None
        terms[row] = terms.get(row, 0) + factor * run.kept[key]
    reached = Counter(leaf for term in terms.values() for leaf in leaves([term]) if isinstance(leaf, nn.Parameter))
    common = [weight for weight, times in reached.items() if times > 1]

    def gradient(term: Tensor) -> Tensor:
        parts = torch.autograd.grad(term, common, retain_graph=True, materialize_grads=True) if common else ()
        return torch.cat([part.to_dense().flatten() for part in parts] or [torch.zeros(1)])

    total, rows = gradient(run.loss), []
    for (where, label, _), term in terms.items():
        own = gradient(term)
        line = f"{label} at {where.location.short}" if where.location else label
        rows.append((line, term.item(), own.norm(), own.dot(rest := total - own) / own.norm() / rest.norm()))
    lines = [f"The terms of the loss, on the {count(len(common), 'tensor')} that they have in common:"]
    lines.append(f"  {'value':>9}  {'gradient':>8}  {'cosine':>6}  term")
    for line, value, norm, cosine in sorted(rows, key=lambda row: -row[2]):
        share = f"{norm / sum(row[2] for row in rows):.1%}" if common else "-"
        lines.append(f"  {value:>9.3g}  {share:>8}  {f'{cosine:+.2f}' if cosine.isfinite() else '-':>6}  {line}")
    return "\n".join(map(printable, lines))
