"""Finds where the zeros of a gradient lie, without making a mask of the whole."""

from __future__ import annotations

from torch import Tensor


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
