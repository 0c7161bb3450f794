"""Looks for the cause of a non-finite gradient, before the update that would apply it."""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from ...core.facts import Fact
from ...core.record import NonFinite
from ...core.statistics import rms
from ...core.trace import Trace
from ...measure.statistics import exact_norms
from ..run import attempt
from .base import Collector

_MOST_REPLAYS = 3


class NonFiniteCause(Collector):
    """Uses the step's own trace if it has one, and otherwise has the batch replayed if the user has asked for that."""

    fact = Fact.NONFINITE_CAUSE
    _replays = 0

    def explained(self, event: NonFinite) -> NonFinite:
        scene, params, tracing = self.scene, self.scene.params, self.others[Fact.TRACE]
        sizes = rms(exact_norms(scene.registry.readable()), params.size)
        bad_weights = ~np.isfinite(sizes) & ~params.is_buffer & params.optimized
        params.weight_rms[:] = sizes
        params.first_weight_rms[params.last_step < 0] = sizes[params.last_step < 0]
        trace, reason = tracing.finish(), ""
        is_news = (event.params & ~scene.feedback.finished_with(self.fact)).any()
        if trace is None and is_news and not bad_weights.any():
            trace, reason = self._replay(event)
        return replace(event, bad_weights=bad_weights, trace=trace, untraced_because=reason)

    def _replay(self, event: NonFinite) -> tuple[Trace | None, str]:
        """Returns the trace, or why there is none."""
        hint, replayer = self._ways_to_the_line(), self.scene.run.replayer
        if replayer is None:
            return None, hint
        self._replays += 1
        if self._replays > _MOST_REPLAYS:
            return None, f"{_MOST_REPLAYS} earlier batches have been replayed, and this one is not; {hint}"
        slots = np.flatnonzero(event.params).tolist()
        trace, reason = attempt(replayer.trace_nonfinite, self.scene.registry.tensors, slots)
        return trace, reason and f"a replay of the batch could not find the line, as {reason}; {hint}"

    def _ways_to_the_line(self) -> str:
        run, options = self.scene.run, self.scene.options
        if options.capture:
            return "`replay` of the captured step gives the line"
        ways = ["`capture=True` saves the step for `replay`"]
        if run.automatic and not run.shards and options.explain != "replay":
            ways.insert(0, '`explain="replay"` runs the batch again on a copy')
        elif not (self.others[Fact.TRACE].obstacle or run.shards):
            ways.append('`explain="always"` traces every step')
        return f"to get the line, {', or '.join(ways)}"
