from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass
from operator import attrgetter

import numpy as np

from ..analysis import settings
from ..analysis.operands import with_reason
from ..analysis.operations import is_elementwise, label_of
from ..analysis.outcome import explain_no_signal
from ..analysis.predictions import ALIKE, Spread, spreads, where_it_collapses
from ..ledger.check import TraceCheck, unproven
from ..naming import format_number, text_digest
from ..record.step import StepRecord
from ..record.suspicion import ON_A_TRACE, Cause, Need, Observation, Request
from ..record.trace import Op

_IDENTICAL = 1e-4
"""Outputs this alike differ by rounding at most. A fresh network's can be within 1e-3."""
_SHRUNK, _GROWN = 10.0, 1.5
"""Factors on the spread: since the first trace, and since the last."""
_EXPLAINED = 0.3
"""If this share of the model gets no gradient, the gradient checks say why."""
_HOLD_APART = "add something that holds samples apart: negatives, a variance term, or a predictor with a stop-gradient"


@dataclass
class SpreadHistory:
    """How much one output differed between the samples, on its first and its latest trace."""

    first: float
    last: float = math.inf
    since: int | None = None
    """The step since which the output has been collapsed."""


class CollapsedOutput(TraceCheck):
    """The output is the same for every sample, although the inputs and the targets differ.

    The model can then do no better than a constant. Either nothing of a sample reaches the output, as when a causal
    model is read at its first position, or training has driven the outputs together, as when two views are pulled
    together with nothing to hold different samples apart. The finding names the operation at which the samples stop
    differing, if there is one.

    ```python
    class Faulty(Net):
        def forward(self, x):
            tokens = torch.stack([torch.ones_like(x), x], dim=1)
            return self.head(self.encoder(tokens).tanh().cumsum(dim=1)[:, 0])
    ```

    ```python
    class Fixed(Net):
        def forward(self, x):
            tokens = torch.stack([torch.ones_like(x), x], dim=1)
            return self.head(self.encoder(tokens).tanh().cumsum(dim=1)[:, -1])
    ```

    It is a note until `patience` runs out or the fit ends. Not reported: outputs that are drawing apart, as those of a
    zero-initialised head do, and outputs that agree as closely as their targets. It is seen only on traced steps, and
    dropout near the output hides it.
    """

    name = "collapsed_output"
    history_type = SpreadHistory

    def inspect(self, record: StepRecord) -> Iterator[Observation]:
        if (trace := record.trace) is None or not self.rules_out(record, ""):
            return
        # Of the calls at one line, such as those for each time step, the one that differs most counts.
        widest = {_line(spread.comparison.op): spread for spread in sorted(spreads(trace), key=attrgetter("value"))}
        for output, spread in widest.items():
            history = self.memory.history.setdefault(output, SpreadHistory(spread.value))
            first, last = history.first, history.last
            history.last = spread.value
            has_shrunk = spread.value < min(ALIKE, first / _SHRUNK)
            if not (spread.value < _IDENTICAL or has_shrunk) or spread.value > max(_GROWN * last, _IDENTICAL / 100):
                history.since = None
                continue
            if history.since is None:
                history.since = record.step
            # The place must stay the same from one trace to the next, as it tells one suspicion from another.
            culprit = None if has_shrunk else where_it_collapses(trace, spread.comparison)
            cause = _cause(record, spread, first if has_shrunk else None, culprit)
            if not has_shrunk and math.isnan(trace.ops[spread.comparison.prediction.op].value_range.spread):
                yield Request(Need.TRACE)  # the next trace measures each operation
            else:
                symptom = "the model's output is the same for every sample"
                yield unproven(symptom, cause, confirm=ON_A_TRACE, since=history.since)

    def rules_out(self, record: StepRecord, kind: str) -> bool:
        has_gradients = record.params.share(record.params.absent > 0) <= _EXPLAINED
        return record.trace is not None and has_gradients and any(spreads(record.trace))


def _line(op: Op) -> str:
    return text_digest(f"{op.name} {op.where.location and op.where.location.source}")


def _cause(record: StepRecord, spread: Spread, first: float | None, culprit: Op | None) -> Cause:
    op, reason = spread.comparison.op, settings.explain_small_inputs(record)
    text = f"what goes into {label_of(op)} differs by {format_number(spread.value)} between the samples"
    if first is not None:
        text += f", down from {format_number(first)} at the start"
        advice = _HOLD_APART
        if spread.has_target:
            learning = np.flatnonzero(record.params.learning)
            reason = reason or settings.explain_saturation(record, learning, from_the_start=False)
            reason = reason or explain_no_signal(record)
        else:
            text += "; the loss is lowest when all embeddings are the same"
    elif culprit and not reason:
        op = culprit
        text += f"; they still differ before {label_of(op)}, and are the same after it"
        advice = f"check the inputs and arguments of {label_of(op)}: nothing that depends on the sample gets through"
        reason = settings.explain_large_inputs(record) if record.trace and is_elementwise(record.trace, op) else None
    else:
        text, advice = f"{text}, and always has", "check that the model is given each sample's own input"
    cause = Cause("identical" if first is None else "shrunk", text, advice, op.where, may_follow=True)
    return with_reason(cause, reason)
