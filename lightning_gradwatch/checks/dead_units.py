from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from ..analysis.paths import blocking_activation
from ..core.arrays import Mask
from ..core.record import StepRecord
from ..core.suspicion import Cause, Confidence, Need, Suspicion
from ..core.trace import Op
from ..measure.units import WINDOW
from ..observe.collectors.idle_units import Idle
from .base import Check, grouped, look_again, with_hint

_WORTH_A_TRACE, _ENOUGH_AT_THE_END = 8, 10
_ADVICE = "lower the learning rate, centre the layer's inputs, or use an activation with a slope, such as GELU"


class DeadUnits(Check):
    """Most of a layer's output units get no gradient.

    At least 60% of the units of a linear or convolutional layer have had no gradient for 30 steps in a row, and the
    activation after the layer, or a slice that never reads them, is what stops it. Such units rarely come back.

    ```python
    class Faulty(Net):
        def __init__(self):
            super().__init__()
            nn.init.constant_(self.encoder.bias[:26], -10.0)

        def forward(self, x):
            return self.head(F.relu(self.encoder(x)))
    ```

    ```python
    class Mended(Net):
        def forward(self, x):
            return self.head(F.relu(self.encoder(x)))
    ```

    Rows of an embedding, pruned units and outputs that the loss does not pick are not dead units. Counting starts on
    a logging step. Where no trace can be had, the finding is only a note.
    """

    name = "dead_units"

    def __init__(self, patience: int) -> None:
        super().__init__(patience)
        self._idle: dict[int, Idle] = {}
        self._blockers: dict[int, Cause | None] = {}

    def inspect(self, record: StepRecord) -> Iterator[Suspicion]:
        if not (self._idle or record.idle_units):
            return
        table, trace = record.params, record.trace
        waiting = {
            slot: idle for slot, idle in self._idle.items() if idle.steps >= WINDOW and slot not in self._blockers
        }
        self._idle = {**waiting, **record.idle_units}
        steps = np.zeros(len(table), np.int64)
        steps[list(self._idle)] = [idle.steps for idle in self._idle.values()]
        unknown = (steps > 0) & ~table.mask(list(self._blockers))
        for slot in np.flatnonzero(unknown & (steps >= _WORTH_A_TRACE)).tolist():
            if trace and slot in trace.pass_of:
                backward, share = trace.own_pass(slot), self._idle[slot].share
                op = blocking_activation(trace, backward, slot, share) if backward and slot in backward.leaves else None
                self._blockers[slot], unknown[slot] = _cause(op) if op else None, False
        if not record.untraceable:
            yield from look_again(unknown & (steps >= _WORTH_A_TRACE), Need.TRACE)
            yield from look_again(unknown & (steps < _WORTH_A_TRACE), Need.REVIEW, _WORTH_A_TRACE)

        ripe = steps >= (_ENOUGH_AT_THE_END if record.final else WINDOW)
        # A share that is still falling belongs to units that fire rarely.
        ripe[[slot for slot, idle in self._idle.items() if 1 > idle.share_at_half > idle.share + 0.1]] = False
        blind = Cause("unexplained", "an activation, a mask or pruning keeps them off", with_hint(_ADVICE, record))
        for blocker, slots in grouped(ripe, self._blockers.get):
            share = min(self._idle[slot].share for slot in slots.tolist())
            symptom = f"{share:.0%}{' or more' * (len(slots) > 1)} of the units of {{subject}} get no gradient"
            if blocker:
                yield Suspicion(slots, Confidence.PROVEN, symptom, blocker)
            elif record.untraceable:
                yield Suspicion(slots, Confidence.HARMLESS, symptom, blind)

    def recovered(self, record: StepRecord, kind: str) -> Mask:
        return record.params.mask(list(record.active_layers))


def _cause(op: Op) -> Cause:
    if op.name in ("__getitem__", "select", "narrow", "split", "chunk", "unbind"):
        return Cause(
            "unread", f"{op.label} leaves these units unread", "use them all, or make the layer smaller", op.where
        )
    return Cause("activation", f"{op.label} is flat for these units, whatever the input", _ADVICE, op.where)
