from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from ..analysis.operations import Kind, dropout_rate, drops_values, is_kind
from ..ledger.check import Check, proven
from ..naming import listing
from ..record.arrays import NO_SLOTS, Mask
from ..record.facts import Fact
from ..record.setup import TrainModeCall
from ..record.step import StepRecord
from ..record.suspicion import Cause, Confidence, Confirm, Need, Suspicion

_CONFIRM = Confirm(times=3, on=Need.AUDIT)
"""A hook may switch the mode for one step."""


class WrongMode(Check):
    """A part that is being trained runs in eval mode, or validation runs in train mode.

    Lightning does not call `train()` when a fit starts, `from_pretrained` returns a model in eval mode, and a hook may
    forget to switch back. Dropout is then off, and BatchNorm's statistics stand still. The other way round, a
    functional dropout that is not told the mode, or a stray `train()`, makes validation random or lets its data into
    the running statistics.

    ```python
    class Faulty(Net):
        def __init__(self):
            super().__init__()
            self.encoder = nn.Sequential(nn.Linear(8, 32), nn.Dropout(0.1)).eval()
    ```

    ```python
    class Fixed(Net):
        def __init__(self):
            super().__init__()
            self.encoder = nn.Sequential(nn.Linear(8, 32), nn.Dropout(0.1)).train()
    ```

    Not reported: frozen parts and teachers, normalisation layers that are held in eval mode on their own, and a
    switch that is undone before the update. Monte Carlo dropout and a literal `training=True` are notes. Only the first
    validation batch after training has begun is looked at, and not under `torch.compile` or `watch`.
    """

    name = "wrong_mode"
    needs = frozenset({Fact.MODES})
    uses = frozenset({Fact.TRACE, Fact.VALIDATION})
    _has_functional_dropout = False
    """The latest trace had a dropout that was switched off, and such a call needs no layer."""

    def inspect(self, record: StepRecord) -> Iterator[Suspicion]:
        yield from self._in_eval_mode(record)
        for call in record.validation.train_mode_calls if record.validation else ():
            confidence = Confidence.HARMLESS if call.is_deliberate else Confidence.PROVEN
            what = "dropout" if call.is_dropout else "batch normalisation"
            yield Suspicion(NO_SLOTS, confidence, f"{what} runs in train mode during validation", _of_validation(call))

    def rules_out(self, record: StepRecord, kind: str) -> Mask:
        if record.eval_parts is None:
            return record.params.nothing()
        in_eval_mode = record.params.mask([slot for part in record.eval_parts for slot in part.slots])
        stepped: Mask = record.params.last_step == record.step
        return ~in_eval_mode & (stepped | ~record.params.learning)

    def _in_eval_mode(self, record: StepRecord) -> Iterator[Suspicion]:
        if record.trace:
            kinds = Kind.DROPOUT | Kind.ATTENTION
            dropouts = (op for op in record.trace.ops if op.requires_grad and is_kind(op.name, kinds))
            self._has_functional_dropout = any(dropout_rate(op) > 0 for op in dropouts if not drops_values(op))
        parts = [p for p in record.eval_parts or () if p.affected or (self._has_functional_dropout and not p.name)]
        if not len(slots := np.flatnonzero(record.params.mask([slot for part in parts for slot in part.slots]))):
            return
        layers = listing(list(dict.fromkeys(name for part in parts for name in part.affected)) or ["dropout"])
        when = " from the start, as after `from_pretrained`" if record.batches <= _CONFIRM.times else " for some steps"
        text = f"{{it has|they have}} been in eval mode{when}, and that switches {layers} to inference"
        advice = "call `.train()` on {it|them}: the Trainer leaves the mode as it finds it; if this is meant, accept it"
        symptom = "{subject} {is|are} trained in eval mode"
        yield proven(symptom, Cause("eval", text, advice), slots, confirm=_CONFIRM)


def _of_validation(call: TrainModeCall) -> Cause:
    if call.is_deliberate:
        text = "the code turns it on, or passes the batch several times"
        return Cause("deliberate", text, "nothing to do if that is meant", call.where)
    too_poor = "validation scores are random and too poor"
    if call.ignores_the_mode:
        text = f"the function is not told the mode, so {too_poor}"
        return Cause("functional", text, "pass `training=self.training`, or make its rate 0 in eval mode", call.where)
    harm = too_poor if call.is_dropout else "validation data goes into the running statistics"
    advice = "look for a call to `.train()` during validation, or a layer that is no submodule and so misses `.eval()`"
    return Cause("train", f"the layer is in train mode, so {harm}", advice, call.where)
