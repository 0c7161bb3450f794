"""`describe`: what to look at in place of printing `.grad`."""

from __future__ import annotations

import html
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from .compat.modules import unwrapped
from .compat.tensors import viewed_tensor
from .findings import printable
from .measure.readable import is_ordinary
from .measure.statistics import sums
from .naming import count
from .record.stats import LARGEST, NONZERO, SQUARES, SUM, is_tiny, reference_level
from .trace.graph import leaves


def zero_pattern(grad: Tensor) -> tuple[tuple[int, ...], list[int]]:
    """The index of the first entry that is not zero, and how many rows and columns are wholly zero.

    A vector has neither. The gradient must have an entry that is not zero.
    """
    dims = (0, 1) if grad.ndim > 1 else ()
    if grad.is_sparse or grad.is_sparse_csr:
        grad = grad.to_sparse_coo().coalesce() if grad.is_sparse_csr else grad.coalesce()
        found = grad.values().nonzero().T
        where = [*grad.indices()[:, found[0]], *found[1:]]
        empty = [grad.shape[dim] - len(where[dim].unique()) for dim in dims]
        return tuple(int(indices[0]) for indices in where), empty
    part = grad = grad.abs() if grad.is_complex() else grad
    first = []
    while part.ndim:
        first.append(int(_occupied(part, 0).byte().argmax()))
        part = part[first[-1]]
    return tuple(first), [int((~_occupied(grad, dim)).sum()) for dim in dims]


def _occupied(values: Tensor, dim: int) -> Tensor:
    others = [other for other in range(values.ndim) if other != dim]
    return (values.amax(others) != 0) | (values.amin(others) != 0) if others else values != 0


_COLUMNS = ("name", "shape", "gradient", "norm", "max_abs", "zeros")
_MAX_LEAVES = 8


@dataclass(frozen=True)
class Gradient:
    """One row of a description. Its figures are NaN where there is no gradient."""

    name: str
    shape: tuple[int, ...]
    state: str
    """"None", "all zero", "partly zero", "tiny", "non-finite" or "fine"."""
    detail: str = ""
    norm: float = math.nan
    rms: float = math.nan
    mean: float = math.nan
    max_abs: float = math.nan
    zero_fraction: float = math.nan

    @property
    def cells(self) -> list[str]:
        figures = [f"{self.norm:.3g}", f"{self.max_abs:.3g}", _percent(self.zero_fraction)]
        shown = ["-"] * 3 if self.state == "None" else figures
        return [printable(self.name), str(list(self.shape)), self.state, *shown]


class Description(Mapping[str, Gradient]):
    """Maps names to gradients. Prints as a table, and renders as one in a notebook."""

    def __init__(self, rows: Sequence[Gradient], remark: str = "") -> None:
        self._rows = {row.name: row for row in rows}
        self.remark = remark

    def __getitem__(self, name: str) -> Gradient:
        return self._rows[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._rows)

    def __len__(self) -> int:
        return len(self._rows)

    def __repr__(self) -> str:
        table = [(list(_COLUMNS), ""), *((row.cells, row.detail) for row in self.values())]
        widths = [max(len(cells[column]) for cells, _ in table) for column in range(len(_COLUMNS))]
        lines = []
        if self._rows:
            for cells, detail in table:
                lines.append("  ".join(map(str.ljust, cells, widths)).rstrip())
                lines += [f"    {part}" for part in detail.splitlines()]
        return "\n\n".join(filter(None, ["\n".join(lines), self.remark]))

    def _repr_html_(self) -> str:
        def row(tag: str, cells: Sequence[str]) -> str:
            style = "text-align: left; white-space: pre-line"
            return "<tr>" + "".join(f'<{tag} style="{style}">{html.escape(cell)}</{tag}>' for cell in cells) + "</tr>"

        body = "".join(row("td", [*item.cells, item.detail]) for item in self.values())
        return f"<table>{row('th', [*_COLUMNS, 'detail'])}{body}</table><p>{html.escape(self.remark)}</p>"


@torch.no_grad()
def describe(subject: nn.Module | Tensor) -> Description:
    """Say what the gradients of a model or a tensor are like. Call it after `backward()` and before `zero_grad()`."""
    if isinstance(subject, nn.Module):
        named = [(unwrapped(name), param) for name, param in subject.named_parameters()]
        return _of_leaves(named) if named else Description([], "The model has no parameters.")
    if not isinstance(subject, Tensor):
        raise TypeError(f"describe takes a torch.nn.Module or a tensor, got {type(subject).__name__}")
    base = viewed_tensor(subject)
    is_own_leaf = subject.is_leaf and (base is None or not base.requires_grad or subject.grad is not None)
    if is_own_leaf or subject.retains_grad:
        return _of_leaves([("tensor", subject)])
    return _of_view(subject, base) if base is not None and base.is_leaf else _of_result(subject)


def _of_leaves(named: Sequence[tuple[str, Tensor]]) -> Description:
    rows = _rows([(name, tensor, _gradient_of(tensor)) for name, tensor in named])
    states = {row.state for row, (_, tensor) in zip(rows, named, strict=True) if tensor.requires_grad}
    remark = ""
    if states == {"None"}:
        remark = "There is no gradient: no backward() has run and reached this, or zero_grad() has just cleared it."
    elif states in ({"all zero"}, {"all zero", "None"}):
        remark = "Nothing but zeros: zero_grad(set_to_none=False) has just cleared them, or the loss passes back zeros."
    elif "None" in states:
        remark = "None means that backward() did not reach a parameter: it is unused, or the graph is cut after it."
    if states & {"None", "all zero", "non-finite"}:
        remark = f"{remark}\nTo get the cause and the line, train inside `with watch(model, optimizer):`.".lstrip()
    return Description(rows, remark)


def _of_view(view: Tensor, base: Tensor) -> Description:
    grad = _gradient_of(base)
    entries = [("the whole parameter", base, grad)]
    if grad is not None and grad.layout is torch.strided and (grad.stride(), base.dtype) == (base.stride(), view.dtype):
        offset = grad.storage_offset() + view.storage_offset() - base.storage_offset()
        entries.insert(0, ("its part of the parameter", view, grad.as_strided(view.shape, view.stride(), offset)))
    remark = (
        "This is a slice or view of a parameter, not a leaf tensor, so its own .grad is always None.\n"
        "The gradient is in the whole parameter: write `param.grad[index]`, not `param[index].grad`."
    )
    return Description(_rows(entries), remark)


def _of_result(tensor: Tensor) -> Description:
    """Describe a tensor that autograd keeps no gradient for."""
    behind = leaves([tensor])
    entries = [(f"leaf {at}", leaf, _gradient_of(leaf)) for at, leaf in enumerate(behind[:_MAX_LEAVES])]
    maker = tensor.grad_fn.name() if tensor.grad_fn else "an operation"
    remark = (
        f"This is the result of an operation ({maker}), not a leaf tensor, so its .grad is always None.\n"
        f"The gradient goes on to the {count(len(behind), 'leaf tensor')} behind it"
        + (f" (the first {_MAX_LEAVES} are above)" if len(behind) > _MAX_LEAVES else "")
        + ". To keep it here too, call .retain_grad() before backward()."
    )
    return Description(_rows(entries), remark)


def _gradient_of(tensor: Tensor) -> Tensor | None:
    grad = None if is_lazy(tensor) else tensor.grad
    grad = getattr(grad, "to_local", lambda: grad)()  # this rank's part of a DTensor
    return grad if grad is not None and is_ordinary(grad) else None


def _rows(entries: Sequence[tuple[str, Tensor, Tensor | None]]) -> list[Gradient]:
    figures = sums([grad for _, _, grad in entries])
    sizes = np.array([1 if grad is None else max(1, grad.numel()) for _, _, grad in entries], np.int64)
    with np.errstate(all="ignore"):
        levels = 0.5 * np.log10(figures[:, SQUARES] / sizes)
    tiny = is_tiny(levels, sizes, reference_level(levels))
    rows = []
    for (name, tensor, grad), row, size, too_small in zip(entries, figures.tolist(), sizes.tolist(), tiny, strict=True):
        shape = () if is_lazy(tensor) else tuple(tensor.shape)
        if grad is None:
            detail = "" if tensor.requires_grad else "requires_grad is False: frozen, detached, or taken from .data"
            rows.append(Gradient(name, shape, "None", "not initialised yet" if is_lazy(tensor) else detail))
            continue
        zeros, norm = 1 - row[NONZERO] / size if grad.numel() else 0.0, math.sqrt(row[SQUARES])
        state, detail = _state(grad, row[LARGEST], zeros, bool(too_small))
        rows.append(Gradient(name, shape, state, detail, norm, norm / size**0.5, row[SUM] / size, row[LARGEST], zeros))
    return rows


def _state(grad: Tensor, largest: float, zeros: float, tiny: bool) -> tuple[str, str]:
    if grad.numel() == 0:
        return "fine", "it has no entries"
    if not math.isfinite(largest):
        return "non-finite", "it holds NaN" if math.isnan(largest) else "it holds an infinity"
    if largest == 0:
        return "all zero", ""
    if tiny:
        detail = "not zero, but too small to learn from; that is normal for a bias that a later normalisation cancels"
        return "tiny", detail
    if zeros == 0:
        return "fine", ""
    first, empty = zero_pattern(grad)
    detail = f"not all zero: {_percent(zeros)} of the entries are, and the first that is not is at {list(first)}"
    names = ("rows", "columns") if grad.ndim == 2 else ("slices along dimension 0", "slices along dimension 1")
    if whole := [f"{n:,} of {total:,} {noun}" for n, total, noun in zip(empty, grad.shape, names, strict=False) if n]:
        which = " and ".join(whole)
        detail += f"\n{which} are wholly zero, which is normal for blank inputs, idle units and unused rows"
        detail += "\na printed tensor shows only its corners" if grad.numel() > 1000 else ""
    elif empty:
        detail += "\nno whole row or column is zero"
    return "partly zero", detail


def _percent(share: float) -> str:
    return ">99.9%" if 0.999 < share < 1 else "<0.1%" if 0 < share < 0.001 else f"{share:.1%}"
