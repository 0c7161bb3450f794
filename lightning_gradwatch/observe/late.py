"""On an accelerator, lets the norms of an ordinary step travel to the host while the next step is launched."""

from __future__ import annotations

import math
from collections import deque
from typing import Any, NamedTuple

from torch import Tensor

from ..measure.transfer import Reading
from ..record.step import NonFinite
from .gradients import Gradients
from .optimizers import GradReader
from .state import LiveModel, Part


class _Sent(NamedTuple):
    """One update whose norms are on their way."""

    step: int
    reader: GradReader
    norms: Reading[Any]
    scale: float | Tensor
    loss: Tensor | None = None
    rate: float = math.nan


class LateNorms(Part):
    """Whatever must read a gradient again, or act before the update, has the norms received first."""

    def __init__(self, live: LiveModel, gradients: Gradients) -> None:
        super().__init__(live)
        self._gradients = gradients
        self.is_on = live.devices.can_send and live.source.is_local and not live.options.acts_at_once
        self.waiting: deque[_Sent] = deque()
        """The updates that are over."""
        self.unusual: dict[int, NonFinite | None] = {}
        """The steps that turned out to be worth judging."""
        self._open: dict[GradReader, _Sent] = {}
        """The norms of gradients whose update is still to come."""

    def send(self, reader: GradReader, scale: float | Tensor) -> bool:
        """Returns whether the step is so ordinary that its norms can wait."""
        history, own = reader.history, [sent.step for sent in self.waiting if sent.reader is reader]
        steps_again = self._step.number in (history.last_step, *own)
        if self._step.plan.review or reader.due or steps_again or history.steps + len(own) + 1 >= history.alarm_at:
            return False
        if norms := reader.send(scale):
            self._open[reader] = _Sent(self._step.number, reader, norms, scale)
        return norms is not None

    def update_starts(self, reader: GradReader) -> bool:
        """Returns whether the norms of this update have been sent, and can go on waiting."""
        if sent := self._open.pop(reader, None):
            self.waiting.append(sent._replace(loss=self._step.loss, rate=reader.history.rate))
        return sent is not None

    def wait(self, before: float) -> None:
        for sent in self.waiting:
            if sent.step < before:
                sent.norms.wait()

    def receive(self, before: float = math.inf) -> None:
        """Enter the updates before a step in the history."""
        while self.waiting and self.waiting[0].step < before:
            self._enter(self.waiting.popleft())
        if before == math.inf:
            while self._open:
                reader, sent = self._open.popitem()
                reader.take(sent.norms.result().tolist(), sent.scale)

    def _enter(self, sent: _Sent) -> None:
        reader, history = sent.reader, sent.reader.history
        now = self._step.number, history.rate
        self._step.number, history.rate, reader.usual = sent.step, sent.rate, True
        try:
            reader.take(sent.norms.result().tolist(), sent.scale)
            if reader.usual and not history.weights_nonfinite:
                history.repeat(sent.step, reader.norms, reader.total, sent.loss)
            elif (event := self._gradients.account_late(reader, sent.loss)) or not history.weights_nonfinite:
                self.unusual[sent.step] = self.unusual.get(sent.step) or event
            if history.spike and history.spike.step == sent.step:
                self.unusual.setdefault(sent.step, None)
        finally:
            self._step.number, history.rate = now
