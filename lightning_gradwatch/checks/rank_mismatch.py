from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from typing import ClassVar

from ..findings import Severity
from ..ledger.check import Check, Memory, grouped, proven
from ..record.arrays import Mask
from ..record.facts import Fact, Job
from ..record.step import StepRecord
from ..record.suspicion import Cause, Suspicion
from ..record.trace import Where

_UNREDUCED = Cause(
    "unreduced",
    "{subject} {was|were} frozen or absent when DDP wrapped the model, so {its|their} gradients are not averaged",
    "leave {it|them} trainable until the fit has started, and freeze {it|them} afterwards, or start a new fit",
)
_ADVICE = "make the write the same on all ranks, or broadcast the result from rank 0"
_COPIES = Cause(
    "diverged",
    "several ranks hold a copy of {subject}, and the copies were initialised or updated differently",
    "start all from the same values, all-reduce {its|their} gradient, and clip and step alike on every rank",
)
_UNKNOWN = Cause(
    "diverged",
    "the ranks had the same gradients, so their optimizers differ or something else writes to {subject}",
    "give all ranks the same learning rate and optimizer state, and make any write the same on all",
)


class RankMismatch(Check):
    """The ranks hold different values of a weight that each has a copy of.

    Each rank then trains a model of its own, the loss falls as usual, and the checkpoint keeps only that of rank 0.
    The usual causes are a parameter that is unfrozen after DDP has wrapped the model, and a write that each rank
    makes with its own data or random numbers. If the gradients differ too, the finding says that DDP has lost its
    averaging, as it does when the unwrapped module is called.

    ```python
    class Faulty(Net):
        def __init__(self):
            super().__init__()
            self.encoder.requires_grad_(False)

        def on_train_start(self):
            self.encoder.requires_grad_(True)
    ```

    ```python
    class Fixed(Net):
        def on_train_batch_start(self, batch, batch_idx):
            self.encoder.requires_grad_(True)
    ```

    Under tensor parallelism, HSDP and ZeRO 1 and 2, whatever is replicated is compared, such as the weights of a norm.
    Checksums are compared on the first steps and on logging steps. Buffers, parameters that DDP is told to ignore,
    and post-local SGD are left out.
    """

    name = "rank_mismatch"
    severity = Severity.ERROR
    job = Job.CHANGE
    needs = frozenset({Fact.RANK_DIFFERENCES})
    uses = frozenset({Fact.TRACE, Fact.WEIGHT_CHANGES})
    support: ClassVar = {
        **dict.fromkeys(("One device", "bf16-mixed", "GradScaler", "Compiled"), "-"),
        **dict.fromkeys(("FSDP", "DTensor", "ZeRO 1-3"), "for copies"),
    }

    def __init__(self, memory: Memory) -> None:
        super().__init__(memory)
        self._written_at: dict[int, Where] = {}

    def inspect(self, record: StepRecord) -> Iterator[Suspicion]:
        if record.trace and record.unreduced is not None:
            for slot, writes in record.trace.writes.items():
                self._written_at[slot] = writes[-1].op.where
        if record.mismatch is None:
            return
        params, mismatch = record.params, record.mismatch
        unreduced = params.learning & params.had_nonzero & (False if record.unreduced is None else record.unreduced)
        agreed_at = self.memory.column("agreed_at", -1)

        def cause(slot: int) -> Cause:
            if record.unreduced is None:
                return _COPIES
            if unreduced[slot]:
                return _UNREDUCED
            if mismatch.gradients[slot]:
                return _not_averaged(int(agreed_at[slot]))
            if where := self._written_at.get(slot):
                return Cause("written", "each rank writes values of its own to {subject}", _ADVICE, where)
            return _UNKNOWN

        # On a step that DDP is about to fail on, it has averaged nothing, and `no_grad` says why.
        fails = record.fatal_unused is not None
        for found, slots in grouped(mismatch.weights, cause):
            found = replace(found, may_follow=fails)
            yield proven("{subject} {differs|differ} between ranks", found, slots)
        agreed_at[~mismatch.weights & ~mismatch.gradients & params.had_nonzero] = record.step

    def rules_out(self, record: StepRecord, kind: str) -> Mask:
        return record.params.nothing() if record.mismatch is None else ~record.mismatch.weights


def _not_averaged(agreed_at: int) -> Cause:
    text = "the gradients differ between the ranks, so DDP is not averaging them"
    if agreed_at < 0:
        advice = "call the DDP wrapper and not its `.module`, and run the last `backward` of a step outside `no_sync`"
        return Cause("not_averaged", f"{text}, and never has", advice)
    advice = "look at what happens to the model after that step: converting or moving it takes DDP's hooks off"
    return Cause("not_averaged", f"{text}, as it still did at step {agreed_at}", advice)
