"""Collects when each gradient is made, used and cleared, over a run of audited steps."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import numpy as np

from ..core.arrays import Floats
from ..core.changes import GradEvents
from ..measure.transfer import Reading
from .backward_hooks import BackwardHooks
from .grad_lifetimes import GradLifetimes, Look
from .grad_reader import GradReader, Phase
from .optimizer_history import mark_dropped
from .state import CurrentStep, Feedback, LiveModel


class GradEventsCollector:
    """In a loop that does not announce its backward passes, hooks on the parameters stay for one audited step."""

    def __init__(self, live: LiveModel, step: CurrentStep, feedback: Feedback) -> None:
        self._live = live
        self._step = step
        self._feedback = feedback
        self.lifetimes: GradLifetimes | None = None
        """None after any step that was not audited."""
        self.closure_ended: GradReader | None = None
        """The optimizer whose closure has returned, with no backward pass since."""
        self._hooks: BackwardHooks | None = None
        self._in_backward = self._routine = False
        self._last_pass: tuple[GradLifetimes, Look] | None = None
        """On a routine logging step, what a backward pass left waits for the next transfer."""

    def is_unused(self, slot: int) -> bool:
        return self.lifetimes is not None and self.lifetimes.is_unused(slot)

    def audit_starts(self) -> None:
        self._in_backward = False
        self._routine = (
            self._live.run.automatic and self._step.plan.log and not self._step.plan.trace and self.lifetimes is None
        )
        if self.lifetimes is None:
            just_stepped = self._live.params.nothing()
            for reader in self._live.optimizers.readers:
                just_stepped[reader.history.slots] |= reader.history.last_step == self._step.number - 1 >= 0
            self.lifetimes = GradLifetimes(self._live.registry, just_stepped)
        self.lifetimes.batch_starts()
        if not self._live.run.automatic:
            leaves = [tensor for tensor in self._live.registry.readable() if tensor is not None and tensor.is_leaf]
            self._hooks = BackwardHooks(leaves, self.before_backward, self.after_backward, self._feedback.guard)

    def before_backward(self) -> bool:
        """Returns whether this begins a pass."""
        reader, self.closure_ended = self.closure_ended, None
        self._enter_last_pass()
        if self.lifetimes and reader and reader.phase is Phase.UPDATING:
            self.lifetimes.closure_runs_again(reader.history.slots)
        if self._in_backward or self.lifetimes is None or self._live.optimizers.any_updating():
            return False
        self._in_backward = True
        self.lifetimes.before_backward()
        return True

    def after_backward(self) -> None:
        if self._in_backward and self.lifetimes:
            self._last_pass = self.lifetimes, self.lifetimes.look()
            if not self._routine:
                self._enter_last_pass()
        self._in_backward = False

    def readings(self) -> Iterable[Reading[Any]]:
        return [self._last_pass[1].norms] if self._last_pass else []

    def before_update(self, reader: GradReader, norms: Floats) -> None:
        self._enter_last_pass()
        if self.lifetimes:  # a step that follows the end of an audited batch is seen too
            self.lifetimes.before_step(reader.history.slots, norms * np.where(norms > 0, reader.scale, 1))

    def after_update(self) -> None:
        # Unscaling, clipping and some optimizers alter a gradient. A routine logging step can spare this read.
        if self.lifetimes and self._step.audit_is_open and (not self._routine or self.lifetimes.events.piled.any()):
            self.lifetimes.after_step()

    def step_ends(self) -> GradEvents | None:
        self._enter_last_pass()
        events = self.lifetimes.next_batch() if self.lifetimes and self._step.audit_is_open else None
        if events:
            mark_dropped(self._live.params, events.dropped)
        self.close()
        return events

    def close(self) -> None:
        if self._hooks:
            self._hooks.remove()
        self._hooks = self._last_pass = None

    def _enter_last_pass(self) -> None:
        if self._last_pass:
            (lifetimes, look), self._last_pass = self._last_pass, None
            if lifetimes is self.lifetimes:
                lifetimes.after_backward(look, self._live.params.optimized, self._live.optimizers.owner)
