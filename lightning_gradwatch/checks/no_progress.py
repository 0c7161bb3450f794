from __future__ import annotations

import math
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from ..analysis import settings
from ..analysis.operations import label_of
from ..analysis.outcome import NO_REASON, LossCall, Score, explain_no_signal, loss_calls, score
from ..ledger.check import Check, Memory, proven
from ..naming import format_number
from ..record.facts import Fact
from ..record.step import StepRecord
from ..record.suspicion import A_FEW_STEPS, Cause, Confidence, Need, Observation, Request, Suspicion

_POOLED, _KEPT = 4, 8
"""A loss call is judged on this many sampled batches, which it must have been in among the latest so many."""
_MIN_TARGETS = 8
_AT_CHANCE, _FAR_WORSE, _GOOD = 0.97, 1.5, 0.5
"""Shares of a constant's loss. In regression and with two classes, a weak signal reaches the first too."""
_WAIT_AT_THE_END, _SHORTEST_WAIT, _LONGEST_WAIT = 1.5, 2, 10
"""In units of `patience`. Between the last two, a quarter of the run is waited for, as a large model starts slowly."""
_FALLING = 0.9
"""A loss that is below this share of the one a few samples before is on its way."""


@dataclass
class CallHistory:
    """How one loss call has compared with a constant prediction."""

    best: float = 1.0
    best_at: int = -1
    since: int | None = None
    """The step since which it has been no better."""


class _Stalled(NamedTuple):
    """A loss call that is no better than a constant."""

    call: LossCall
    score: Score
    history: CallHistory
    since: int
    is_falling: bool


class NoProgress(Check):
    """The predictions are no better than a constant, or have fallen back to that.

    Each call of a cross-entropy, NLL, BCE, MSE, L1 or Huber loss is held against the best constant prediction, and
    against the same predictions with the samples shuffled. The finding comes if all calls are at 97% of both or more,
    or if one is that was once under half of its constant. It gives the figures, the value of each term of the loss,
    the step of a jump, and inputs of an odd scale. It gives way to any finding that explains it.

    ```python
    class Faulty(Classifier):
        def training_step(self, batch):
            x, y = batch
            return F.cross_entropy(self(x), self.classes(y)[torch.randperm(len(y))])
    ```

    ```python
    class Fixed(Classifier):
        def training_step(self, batch):
            x, y = batch
            return F.cross_entropy(self(x), self.classes(y))
    ```

    When the fit ends, it must have lasted 1.5 times `patience`, or `patience` after a fall. Before that it takes a
    quarter of the run, but 2 to 10 times `patience`, and the end of any warm-up. Regression and two classes cannot be
    told from a weak signal, so there the loss must stay at 1.5 times the constant's, and have no other term. Anything
    less is a note, which turns the verdict grey. Not judged: a loss that is written by hand or has `reduction="none"`,
    and one after the step's first backward pass.
    """

    name = "no_progress"
    needs = frozenset({Fact.SAMPLES})
    uses = frozenset({Fact.TRACE, Fact.SCHEDULE})
    history_type = CallHistory
    judges_the_outcome = True

    def __init__(self, memory: Memory) -> None:
        super().__init__(memory)
        self._batches: deque[tuple[int, dict[str, list[LossCall]]]] = deque(maxlen=_KEPT)
        self._judged = 0
        self._stalled: list[_Stalled] = []

    def inspect(self, record: StepRecord) -> Iterator[Observation]:
        if record.sampled:
            self._batches.append((record.step, loss_calls(record.sampled)))
            yield from self._judge(record)
        if not self.rules_out(record, ""):
            return
        patience, planned = self.memory.patience, (record.schedule and record.schedule.steps) or math.inf
        wait = np.clip(planned / 4, _SHORTEST_WAIT * patience, _LONGEST_WAIT * patience)
        is_warm = not any(settings.warms_up(record, optimizer) for optimizer in record.optimizers)
        for stalled in self._stalled:
            lasted = record.step + 1 - stalled.since
            terms = record.terms
            if terms and len(terms.values) > 1 and terms.step < stalled.since + patience // 2 <= record.step:
                yield Request(Need.TRACE)  # the values of the terms are stale
            if record.final:
                wait = patience * (1 if stalled.history.best < _GOOD else _WAIT_AT_THE_END)
            if lasted >= wait and is_warm and self._is_fault(record, stalled):
                yield _suspicion(record, stalled)
                return
            if lasted >= (patience // 2 if record.final else wait):
                yield replace(_suspicion(record, stalled), confidence=Confidence.HARMLESS)

    def rules_out(self, record: StepRecord, kind: str) -> bool:
        return self._judged > 0 and (record.sampled is not None or record.final)

    def _judge(self, record: StepRecord) -> Iterator[Request]:
        self._judged, self._stalled = 0, []
        for key in dict.fromkeys(key for _, calls in self._batches for key in calls):
            pool = [(step, calls[key]) for step, calls in self._batches if key in calls][-_POOLED:]
            call = pool[-1][1][0]
            # A discriminator's targets are made up, and a value function's are learned. Neither must beat a constant.
            if not call.op.requires_grad or (call.classes <= 2 and not call.pair.is_data):
                continue
            found = score([one for _, calls in pool for one in calls])
            if len(pool) < _POOLED or found.informative < _MIN_TARGETS or not found.constant > 0:
                continue
            self._judged += 1
            history = self.memory.history.setdefault(key, CallHistory())
            if _is_at_chance(found):
                history.since = pool[0][0] if history.since is None else history.since
                is_falling = score(pool[-1][1]).loss < _FALLING * score(pool[0][1]).loss
                self._stalled.append(_Stalled(call, found, history, history.since, is_falling))
                continue
            if not _is_at_chance(found, slack=2):  # among many samples, some are lucky
                history.since = None
            lately = score([one for _, calls in pool[-2:] for one in calls]).loss / found.constant
            if lately < history.best:
                history.best, history.best_at = float(lately), record.step
            if history.best < _GOOD and _is_at_chance(score(pool[-1][1])):
                yield Request(Need.AUDIT, in_steps=A_FEW_STEPS)

    def _is_fault(self, record: StepRecord, stalled: _Stalled) -> bool:
        fell_back, all_stalled = stalled.history.best < _GOOD, len(self._stalled) == self._judged
        if stalled.call.classes > 2:
            return fell_back or all_stalled
        has_other_terms = record.terms is None or len(record.terms.values) > self._judged
        is_far_worse = not stalled.is_falling and stalled.score.loss > _FAR_WORSE * stalled.score.constant
        return not has_other_terms and (fell_back or (all_stalled and is_far_worse))


def _is_at_chance(found: Score, slack: int = 1) -> bool:
    share = 1 - slack * (1 - _AT_CHANCE)
    like_shuffled = found.loss >= min(share * found.shuffled, found.shuffled - 2 * slack * found.noise)
    return bool(found.loss >= share * found.constant and like_shuffled)


def _suspicion(record: StepRecord, stalled: _Stalled) -> Suspicion:
    call, found, history, since, _ = stalled
    loss, constant, shuffled = map(format_number, found[:3])
    symptom = "the predictions are no better than a constant"
    text = f"{'' if call.classes else 'the squared error at '}{label_of(call.op)} is {loss} on recent batches, "
    text += f"against {constant} for the best constant and {shuffled} with the samples shuffled"
    seen, advice = explain_no_signal(record)
    if history.best < _GOOD:
        seen = "" if (seen, advice) == NO_REASON else seen
        symptom = "the predictions have fallen back to no better than a constant"
        text += f"; at step {history.best_at} it was {history.best:.0%} of the constant's"
        advice = f"look at what changed just before step {since}: the data, the learning rate or a term of the loss"
    return proven(symptom, Cause("at_chance", text, advice, call.op.where, behind=seen), since=since)
