"""Times the watcher on a few steps. Nothing but the reported cost depends on it."""

from __future__ import annotations

import statistics
import time
from enum import Enum, auto

from ..compat.devices import Devices
from ..ledger.planner import Planner
from ..options.schema import Options
from ..outputs.status import Cost
from ..record.facts import Plan

_WARM_UP = 3
"""The opening steps are audited or traced, and torch is still allocating and compiling."""
_ORDINARY_STEPS, _MIN_STEPS = 7, 3
_LOGGING_STEPS = (2, 3)
"""These logging steps after the warm-up are timed."""


class _Kind(Enum):
    """The steps that come again and again, and so make up the cost of a long run."""

    ORDINARY = auto()
    BEFORE_LOGGING = auto()
    LOGGING = auto()


class Stopwatch:
    """On a timed step it waits for the device around each piece of the watcher's work, to count none of the model's."""

    def __init__(self, options: Options, planner: Planner, devices: Devices, first_step: int) -> None:
        self.running = False
        """The current step is timed."""
        self.wants_ordinary_step = True
        """The stopwatch must be told of the next step, even if that is an ordinary one."""
        self._options = options
        self._planner = planner
        self._devices = devices
        self._step = first_step + _WARM_UP - 1
        self._logging_steps = 0
        self._kind = _Kind.ORDINARY
        self._inside = False
        self._began = self._entered = self._own = 0.0
        self._own_times: dict[_Kind, list[float]] = {kind: [] for kind in _Kind}
        self._other_times: list[float] = []
        self._last_ended: float | None = None
        """When the step before ended, if it was timed and nothing but loading a batch has followed."""

    def batch_starts(self, step: int, plan: Plan, ends_fit: bool) -> None:
        if step <= self._step:
            return
        if self._last_ended is not None:
            self._other_times[-1] += time.perf_counter() - self._last_ended
        self._step = step
        self._last_ended = None
        self._logging_steps += plan.log
        self.wants_ordinary_step = len(self._own_times[_Kind.ORDINARY]) < _ORDINARY_STEPS
        kind = self._kind_to_time(step, plan, ends_fit)
        self.running = kind is not None
        if kind is not None:
            self._kind, self._own, self._began = kind, 0.0, self._now()

    def enter(self) -> bool:
        """The watcher begins some work on a timed step. Returns whether `leave` must follow."""
        if self._inside:
            return False
        self._inside, self._entered = True, self._now()
        return True

    def leave(self) -> None:
        self._inside = False
        self._own += self._now() - self._entered

    def step_ends(self, ends_epoch: bool) -> None:
        if not self.running:  # a part of it went into a graph
            return
        now = time.perf_counter()
        self.running = False
        self._own_times[self._kind].append(self._own)
        self._other_times.append(now - self._began - self._own)
        self._last_ended = None if ends_epoch else now
        self.wants_ordinary_step = True

    def cost(self) -> Cost | None:
        if len(self._other_times) < _MIN_STEPS:
            return None
        found = {kind: 1e3 * statistics.median(times) for kind, times in self._own_times.items() if times}
        interval, ordinary = self._planner.interval, found.get(_Kind.ORDINARY, 0.0)
        checking = ordinary / self._planner.every
        logging = sum(max(0.0, own - ordinary) for own in found.values()) / interval
        if logging > checking:
            remedy = "turn `histograms` off" if self._options.histograms else "raise `log_every_n_steps`"
        elif self._options.skip_nonfinite:
            remedy = "turn `skip_nonfinite` off and raise `check_every_n_steps`"
        else:
            remedy = "raise `check_every_n_steps`"
        own = checking + logging
        return Cost(1e3 * statistics.median(self._other_times) + own, own, remedy)

    def _kind_to_time(self, step: int, plan: Plan, ends_fit: bool) -> _Kind | None:
        if plan.trace:  # that work is done inside the model's
            return None
        if plan.log:
            last_chance = ends_fit and not self._own_times[_Kind.LOGGING]
            too_few = self._logging_steps > 1 and len(self._other_times) < _MIN_STEPS
            return _Kind.LOGGING if self._logging_steps in _LOGGING_STEPS or last_chance or too_few else None
        if plan.anchor:
            is_due = (step + 2) % self._planner.interval == 0 and self._logging_steps + 1 in _LOGGING_STEPS
            return _Kind.BEFORE_LOGGING if is_due else None
        return _Kind.ORDINARY if plan.check and not plan.review and self.wants_ordinary_step else None

    def _now(self) -> float:
        self._devices.wait()
        return time.perf_counter()
