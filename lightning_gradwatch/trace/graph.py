"""Walks the autograd graph."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

from torch import Tensor

_SAFE_DEPTH, _BAND = 1000, 16


def walk(roots: Iterable[Tensor]) -> dict[Any, Any]:
    """Every node behind these tensors, each after all that send to it, with its `next_functions`."""
    starts = list(dict.fromkeys(root.grad_fn for root in roots if root.grad_fn is not None))
    senders = dict.fromkeys(starts, 0)
    edges = {}
    stack = list(starts)
    while stack:
        node = stack.pop()
        edges[node] = node.next_functions
        for child, _ in edges[node]:
            if child in senders:
                senders[child] += 1
            elif child is not None:
                senders[child] = 1
                stack.append(child)
    ordered = [node for node in starts if not senders[node]]
    for node in ordered:
        for child, _ in edges[node]:
            if child is not None:
                senders[child] -= 1
                if not senders[child]:
                    ordered.append(child)
    graph = {node: edges[node] for node in ordered}
    if len(graph) > _SAFE_DEPTH:
        _keep_destruction_shallow(graph)
    return graph


def _keep_destruction_shallow(graph: dict[Any, Any]) -> None:
    """Recent torch frees a graph by recursion once Python has seen its nodes, and a deep one overflows the stack.

    Python bounds the recursion of its own containers, so every so often a list gets the last reference to a node.
    """
    depths = dict.fromkeys([*graph, None], 0)
    for node, edges in graph.items():
        below = depths[node] + 1
        for child, _ in edges:
            if depths[child] < below and child is not None:
                depths[child] = below
    for node, edges in graph.items():
        next_band = (depths[node] // _BAND + 1) * _BAND
        if deeper := [child for child, _ in edges if depths[child] >= next_band]:
            node.metadata["gradwatch"] = deeper


def leaf_of(node: Any) -> Tensor | None:
    return node.variable if type(node).__name__ == "AccumulateGrad" else None


def leaves(roots: Iterable[Tensor]) -> list[Tensor]:
    return [leaf for node in walk(roots) if (leaf := leaf_of(node)) is not None]


def outline(loss: Tensor) -> tuple[type, ...]:
    """The kinds of the last few nodes of a loss. They change when a term is added."""
    node = loss.grad_fn
    if node is None:
        return ()
    kinds: list[type] = [type(node)]
    for child, _ in node.next_functions[:4]:
        kinds.append(type(child))
        if child is not None:
            kinds += [type(below) for below, _ in child.next_functions[:4]]
    return tuple(kinds)
