"""What a Trainer's session and a plain loop have in common: the hooks, the boundary and the meetings of the ranks."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch.optim import Optimizer

from ..compat import hooks
from ..core.boundary import WHOLE, Boundary
from ..distributed.ranks import Ranks
from ..findings import printable
from ..observe.skipping import why_it_cannot_skip
from ..observe.steps import StepHooks
from .watcher import Watcher


class Driver:
    """Attaches a watcher to the process, and takes it off again however the run ends.

    The methods that make collectives do so even if the watcher could not start or has failed since.
    """

    def __init__(self, boundary: Boundary) -> None:
        self.boundary = boundary
        self.watcher: Watcher | None = None
        self.ranks: Ranks | None = None
        self._sharded = False
        self._step_hooks: StepHooks | None = None
        self._on_registration: Callable[..., None] | None = None

    def listen_to_steps(self, *, in_compiled_code: bool) -> None:
        self._step_hooks = StepHooks(self, self.boundary, in_compiled_code=in_compiled_code)

    def attach(self, watcher: Watcher) -> None:
        self.watcher, self._sharded = watcher, watcher.run.shards is not None
        self._on_registration = torch.compiler.disable(partial(self.boundary.run, WHOLE, self._registered))
        for hook in hooks.REGISTRATIONS:
            hook.add(self._on_registration, in_compiled_code=True)

    def complaints(self) -> list[str]:
        """About patterns that match nothing. They are the user's to mend, so the warning lies outside the boundary."""
        return list(map(printable, self.watcher.complaints())) if self.watcher else []

    def refusal(self) -> str:
        """Why an option cannot be kept in this setup, or an empty string. The run must not start then."""
        reason = why_it_cannot_skip(self.watcher.run) if self.watcher and self.watcher.options.skip_nonfinite else ""
        return f"skip_nonfinite cannot be used here: {reason}" if reason else ""

    def before_update(self, optimizer: Optimizer) -> None:
        if self.watcher and not self.detach_if_abandoned():
            self.watcher.before_update(optimizer)

    def after_update(self, optimizer: Optimizer) -> None:
        if self.watcher:
            self.watcher.after_update(optimizer)

    def update_failed(self, optimizer: Optimizer) -> None:
        if self.watcher:
            self.watcher.after_update(optimizer, failed=True)

    def update_in_backward(self, optimizer: Optimizer) -> None:
        if self.watcher:
            self.watcher.observer.gradients.note_step_in_backward(optimizer)

    def detach_if_abandoned(self) -> bool:
        """Whether the run has ended without a word, in which case this takes everything off."""
        return False

    def agree(self) -> None:
        if self.ranks and self.ranks.together and self.ranks.terms is None:
            self._attend(1, lambda watcher: watcher.agree())

    def add_up_gradients(self, optimizer: Optimizer) -> None:
        if self._sharded and self.ranks and self.ranks.is_due():
            self._attend(1, lambda watcher: watcher.add_up_gradients(optimizer))

    def step_ends(self, *, for_the_watcher: bool = True) -> None:
        """For a distributed run. The watcher may count a step on where the protocol counts a new one."""
        assert self.ranks
        due = self.ranks.is_due()
        self.ranks.step += 1
        if due:
            parts = 2 if self._sharded else 1  # shards are measured together before the findings are exchanged
            self._attend(parts, lambda watcher: watcher.end(meets=True) if for_the_watcher else watcher.meet())
        elif self.watcher and for_the_watcher:
            self.boundary.run(WHOLE, self.watcher.end)

    def finish(self, *, failed: bool, cause: BaseException | None = None) -> None:
        try:
            if failed and self.watcher:
                # Lightning turns SIGTERM into an exception of its own.
                is_signal = isinstance(cause, KeyboardInterrupt) or type(cause).__name__ == "SIGTERMException"
                self.watcher.publisher.interrupted = is_signal
                self.boundary.run(WHOLE, self.watcher.explain_failure)
            elif self.watcher and self.ranks:
                self.ranks.has_ended = True
                self.agree()
                self._attend(1, lambda watcher: watcher.conclude())
            elif self.watcher:
                self.boundary.run(WHOLE, self.watcher.conclude)
        finally:
            self.detach(failed=failed)

    def detach(self, *, failed: bool) -> None:
        """It makes no collective, and may be called again."""
        if self._step_hooks:
            self._step_hooks.remove()
        for hook in hooks.REGISTRATIONS if self._on_registration else ():
            hook.remove(self._on_registration)  # type: ignore[arg-type]
        if self.ranks:
            self.ranks.leave()
        self._step_hooks = self._on_registration = None
        if self.watcher:
            self.watcher.close(failed=failed)

    def _attend(self, parts: int, event: Callable[[Watcher], None]) -> None:
        assert self.ranks
        self.ranks.attend(parts, lambda: self.watcher and self.boundary.run(WHOLE, event, self.watcher))

    def _registered(self, module: Any, name: str, value: Any) -> None:
        if self.watcher and not self.detach_if_abandoned():
            self.watcher.registered(module, name, value)
