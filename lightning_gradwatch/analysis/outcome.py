"""Reads a step's samples: how its predictions compare with a constant and with chance, and which rows it was given."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from ..naming import format_number, listing, text_digest
from ..record.arrays import Floats, Ints
from ..record.step import StepRecord
from ..record.trace import Op, Pair, Source, Trace
from . import settings
from .operands import Reason
from .operations import Kind, is_kind
from .predictions import comparisons, usable_rows
from .terms import ancestors

INFORMED = 0.8
"""A loss below this share of its value against other samples' targets is no luck, even on one batch."""
_SUREST_LOGIT = 100.0
NO_REASON = Reason(
    "nothing that was measured shows why",
    "fit one batch, with `overfit_batches=1`: if that fails, try other learning rates; "
    "if it works, check that each input comes with its own target",
)


class Score(NamedTuple):
    """The mean loss of some predictions, without any class weights or smoothing. For regression it is squared error."""

    loss: float
    constant: float
    """The loss of the best fixed prediction for these targets."""
    shuffled: float
    """The loss of the same predictions against the targets of other samples."""
    noise: float
    """The standard error of `loss`."""
    informative: int
    """How many targets there are, apart from those of the most frequent class."""


@dataclass(frozen=True, eq=False)
class LossCall:
    """One comparison of predictions with targets."""

    op: Op
    pair: Pair

    @property
    def is_binary(self) -> bool:
        return self.op.name.startswith("binary_cross_entropy")

    @property
    def classes(self) -> int:
        """The number of classes, or 0 for regression."""
        return self.op.operands[0].shape[1] if self.pair.labels is not None else 2 if self.is_binary else 0

    @property
    def ignored(self) -> int:
        index = self.op.argument(4, "ignore_index", -100)
        return index if isinstance(index, int) and self.pair.labels is not None else -100

    @property
    def logits(self) -> Floats:
        """The predictions of a binary cross-entropy, as logits."""
        values = self.pair.predicted
        logits = values if is_kind(self.op.name, Kind.TAKES_LOGITS) else np.log(values) - np.log1p(-values)
        return logits.clip(-_SUREST_LOGIT, _SUREST_LOGIT)

    def guesses(self) -> tuple[Ints, Ints]:
        """The predicted and the true class of each sampled position that counts."""
        if (labels := self.pair.labels) is not None:
            counts = labels[:, 0] != self.ignored
            return self.pair.guessed[counts, 0].astype(np.int64), labels[counts, 0].astype(np.int64)
        return (self.logits > 0).ravel().astype(np.int64), (self.pair.wanted > 0.5).ravel().astype(np.int64)

    def errors(self) -> tuple[Floats, Floats]:
        """The loss of each sampled prediction against its own target, and against those of the others."""
        predicted, wanted = self.pair.predicted, self.pair.wanted
        if (labels := self.pair.labels) is not None:
            counts, losses = labels != self.ignored, -self.pair.log_probabilities
            return losses[counts[:, 0], 0], losses[:, 1:][counts[:, 1:] & counts[:, :1]]
        others = (wanted.sum(0) - wanted) / (len(wanted) - 1)
        if self.is_binary:
            logits = self.logits
            return np.logaddexp(0, logits) - logits * wanted, np.logaddexp(0, logits) - logits * others
        squares = ((wanted**2).sum(0) - wanted**2) / (len(wanted) - 1)
        return (predicted - wanted) ** 2, (predicted - others) ** 2 + squares - others**2


def loss_calls(trace: Trace) -> dict[str, list[LossCall]]:
    """The calls of standard loss functions before the first backward pass, by a digest of the function and its line."""
    found: dict[str, list[LossCall]] = {}
    last = max(trace.passes[0].losses, default=0) if trace.passes else len(trace.ops)
    for index, pair in trace.pairs.items():
        op = trace.ops[index]
        # Without a reduction, a mask or weights may follow that decide which targets count.
        if index <= last and is_kind(op.name, Kind.STANDARD_LOSS) and op.numel == 1:
            call, line = LossCall(op, pair), op.where.location and op.where.location.source
            found.setdefault(text_digest(f"{op.name} {call.classes} {line}"), []).append(call)
    return found


def score(calls: Sequence[LossCall]) -> Score:
    """Pool the calls of one line. A figure that the samples do not give is NaN."""
    own, others = (np.concatenate(parts, axis=None) for parts in zip(*(call.errors() for call in calls), strict=True))
    targets = [call.pair.wanted for call in calls]
    if calls[0].classes:
        counts = np.unique(np.concatenate([call.guesses()[1] for call in calls]), return_counts=True)[1]
        informative, shares = counts.sum() - counts.max(initial=0), counts / counts.sum()
        if calls[0].is_binary:  # its targets may be soft
            shares = abs(np.concatenate(targets, axis=None).mean() - np.arange(2))
        constant = -np.nansum(shares * np.log(shares))
    else:
        pooled = np.concatenate(targets, axis=0 if len({part.shape[1] for part in targets}) == 1 else None)
        informative, constant = len(pooled), pooled.var(0).mean()
    noise = own.std() / np.sqrt(own.size) if own.size else np.nan
    return Score(own.sum() / own.size, constant, others.sum() / others.size, noise, int(informative))


def beats_chance(trace: Trace, share: float = INFORMED) -> bool | None:
    """Whether some prediction, in any kind of loss, tells the samples apart as their targets do. None if none can."""
    scores = [
        score([LossCall(one.op, one.pair)])
        for backward in trace.passes
        for one in comparisons(trace, backward)
        if one.pair and usable_rows(one) is not None and not trace.ops[one.target.op].requires_grad
        if is_kind(one.op.name, Kind.STANDARD_LOSS | Kind.SUBTRACTION)
    ]
    return any(found.loss < share * found.shuffled for found in scores) if scores else None


def is_data(trace: Trace, index: int) -> bool:
    """Whether a value comes from the batch and from no parameter. Where the batch is not shown, anything older does."""
    op = trace.ops[index]
    if index < 0 or op.origin != frozenset():
        return False
    behind = ancestors(trace, [index])
    if trace.batch:
        return not behind.isdisjoint(trace.batch)
    return bool(op.sources & Source.OUTSIDE) or any(trace.ops[at].name in ("tensor", "as_tensor") for at in behind)


def rows_of(trace: Trace) -> Floats | None:
    """A row for each sample of the batch, with some of its values, if the first layer gets one row for each."""
    if (given := trace.model_input) is None or any(rows.size != given.size for rows in trace.batch_rows):
        return None
    return np.hstack([rows.values for rows in (given, *trace.batch_rows)])


def explain_no_signal(record: StepRecord) -> Reason:
    """Say what has been seen that could keep a model from using its inputs. None of it is proof."""
    if inputs := settings.explain_small_inputs(record) or settings.explain_large_inputs(record):
        return inputs
    if record.terms and len(values := record.terms.values) > 1:
        places = ((where.location, value) for where, value in values.items())
        terms = [format_number(value) + (f" at {place.short}" if place else "") for place, value in places]
        advice = "train once without the other terms; if it then learns, lower their weights or look for a stray sum"
        return Reason(f"on step {record.terms.step} the loss had {len(terms)} terms: {listing(terms, 6)}", advice)
    return NO_REASON
