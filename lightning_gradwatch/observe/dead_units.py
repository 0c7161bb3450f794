"""Collects the layers whose output units get no gradient over a stretch of steps."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import replace
from itertools import accumulate, pairwise
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..measure.blocks import block_size
from ..measure.transfer import Array, Reading, to_host
from ..record.arrays import Mask
from ..record.facts import Fact
from ..record.step import IDLE_WINDOW, IdleUnits
from .optimizers import GradReader
from .state import LiveModel, Part

DEAD_SHARE = 0.6
"""Healthy ReLU layers have up to a quarter of their units idle, and faulty ones two thirds or more."""
MIN_UNITS = 8
"""In a narrower layer, most units can be idle by chance."""
_SCREENED_COLUMNS = 64


@torch.no_grad()
def read_idle_rows(grads: Sequence[Tensor]) -> Reading[list[Mask]]:
    """For a layer whose units are mostly alive, the mask may mark too many, but never as many as `DEAD_SHARE`.

    A wide layer that looks idle on a sample of its columns is read again, so take the result at once.
    """
    wide = [grad.shape[1] >= 2 * _SCREENED_COLUMNS for grad in grads]
    screened = [_middle_columns(grad) if is_wide else grad for grad, is_wide in zip(grads, wide, strict=True)]

    def finish(occupied: Array) -> list[Mask]:
        masks = _by_layer(grads, occupied)
        if doubtful := [at for at, mask in enumerate(masks) if wide[at] and mask.mean() >= DEAD_SHARE]:
            again = [grads[at] for at in doubtful]
            for at, mask in zip(doubtful, _by_layer(again, to_host(_occupied_rows(again))[0]), strict=True):
                masks[at] = mask
        return masks

    return Reading(finish, _occupied_rows(screened))


def _middle_columns(grad: Tensor) -> Tensor:
    """Neighbours share their cache lines, and the edge of a flattened image is often blank."""
    return grad.narrow(1, (grad.shape[1] - _SCREENED_COLUMNS) // 2, _SCREENED_COLUMNS)


def _occupied_rows(grads: Sequence[Tensor]) -> list[Tensor]:
    parts = []
    for grad in grads:
        others = tuple(range(1, grad.ndim))
        if grad.numel() <= block_size(grad):
            parts.append(grad.flatten(1).any(1))  # in torch 2.4, `any` over five dimensions can abort on MPS
        else:  # that would make a mask as large as the gradient
            parts.append(grad.amax(others).logical_or(grad.amin(others)))
    return parts


def _by_layer(grads: Sequence[Tensor], occupied: Array) -> list[Mask]:
    idle, ends = np.logical_not(occupied), list(accumulate(grad.shape[0] for grad in grads))
    return [idle[start:end] for start, end in pairwise([0, *ends])]


_PAUSE_FACTOR = 4
"""After following a layer for some steps, leave it alone for this many times as long."""
_LONGEST_WINDOW = 20 * IDLE_WINDOW


class IdleUnitsCollector(Part):
    """Follows a layer step by step only while most of its units have stayed idle."""

    def __init__(self, live: LiveModel) -> None:
        super().__init__(live)
        self.open: dict[int, IdleUnits] = {}
        """The window of each layer that is being followed."""
        self._idle: dict[int, Mask] = {}
        """The units that have had no gradient throughout a layer's window."""
        self._finished: dict[int, IdleUnits] = {}
        self._active: set[int] = set()
        self._not_before: dict[int, int] = {}
        self._started: tuple[list[int], Reading[list[Mask]]] | None = None

    def readings(self, reader: GradReader) -> Iterable[Reading[Any]]:
        fit = (self._params.ndim > 1) & (self._params.absent == 0) & ~self._feedback.finished_with(Fact.IDLE_UNITS)
        slots = filter(self._registry.has_units, reader.history.slots[fit[reader.history.slots]].tolist())
        due = [slot for slot in slots if self._not_before.get(slot, 0) <= self._step.number]
        self._started = self._start(reader, due)
        return [self._started[1]]

    def count(self, reader: GradReader) -> None:
        """The observer calls it on ordinary steps too, while a window is open."""
        step = self._step.number
        (slots, reading) = self._started or self._start(reader, ())
        self._started = None
        for slot, units in zip(slots, reading.result(), strict=True):
            share = np.count_nonzero(units) / len(units)
            if share < DEAD_SHARE and slot not in self.open:
                self._active.add(slot)
            elif share < 1:  # a gradient that is all zero is another check's business
                self._advance(slot, units, step)
        self.open = {slot: window for slot, window in self.open.items() if step - window.since <= _LONGEST_WINDOW}

    def step_ends(self) -> tuple[dict[int, IdleUnits], frozenset[int]]:
        """Returns the windows that are open or have just become full, and the layers that were seen to be active."""
        windows, active = self.open | self._finished, frozenset(self._active)
        self._finished = {}
        self._active = set()
        return windows, active

    def _start(self, reader: GradReader, new: Sequence[int]) -> tuple[list[int], Reading[list[Mask]]]:
        own, tensors = self._params.mask(reader.history.slots), self._registry.tensors
        found = {slot: getattr(tensors[slot], "grad", None) for slot in (*self.open, *new) if own[slot]}
        grads = {slot: grad for slot, grad in found.items() if grad is not None and _countable(grad)}
        return list(grads), read_idle_rows(list(grads.values()))

    def _advance(self, slot: int, units: Mask, step: int) -> None:
        self._idle[slot] = units & self._idle[slot] if slot in self.open else units
        unseen = IdleUnits(1.0, 0, since=step, from_the_start=bool(self._params.steps[slot] <= 1))
        window = self.open.get(slot, unseen)
        share, steps = np.count_nonzero(self._idle[slot]) / len(units), window.steps + 1
        at_half = share if steps == IDLE_WINDOW // 2 else window.share_at_half
        self.open[slot] = replace(window, share=share, steps=steps, share_at_half=at_half)
        if share < DEAD_SHARE:
            self._active.add(slot)
            del self.open[slot]
            self._not_before[slot] = step + _PAUSE_FACTOR * (steps - 1)
        elif steps >= IDLE_WINDOW:
            self._finished[slot] = self.open.pop(slot)
            self._not_before[slot] = _PAUSE_FACTOR * step
            self._step.worth_judging = True


def _countable(grad: Tensor) -> bool:
    return grad.layout is torch.strided and grad.shape[0] >= MIN_UNITS and grad.numel() > 0 and not grad.is_complex()
