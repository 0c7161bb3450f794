"""Finds the moments just before and just after any optimizer's update, through torch's global step hooks."""

from __future__ import annotations

import threading
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

Listener = Callable[[Optimizer], None]
Shield = Callable[[Any], Any]
"""Keeps `torch.compile` out of a function."""


class StepHooks:
    """Reports each step once, however many wrappers and closure calls it involves."""

    def __init__(
        self, before_update: Listener, after_update: Listener, shield: Shield = torch.compiler.disable
    ) -> None:
        self._before_update = shield(before_update)
        self._after_update = after_update
        self._thread = threading.get_ident()
        self.open: list[Optimizer | None] = []
        """The steps now running. None stands for a closure, in which a step is a new one and not a nested one."""
        self._handles = [
            register_optimizer_step_pre_hook(shield(self._starts)),
            register_optimizer_step_post_hook(shield(self._ends)),
        ]

    def remove(self) -> None:
        for handle in self._handles:
            handle.remove()

    def _starts(self, optimizer: Optimizer, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if threading.get_ident() != self._thread:
            return None
        replaced = None
        if not self.open or self.open[-1] is None:
            if callable(closure := kwargs.get("closure")):
                replaced = args, {**kwargs, "closure": partial(self._evaluate, optimizer, closure)}
            elif len(args) == 2 and callable(args[1]) and not isinstance(args[1], torch.nn.Module):
                replaced = (args[0], partial(self._evaluate, optimizer, args[1])), kwargs
            else:
                self._before_update(optimizer)
        self.open.append(optimizer)
        return replaced

    def _evaluate(self, optimizer: Optimizer, closure: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        depth = len(self.open)
        self.open.append(None)
        try:
            loss = closure(*args, **kwargs)
            self._before_update(optimizer)
        except BaseException:
            del self.open[depth - 1 :]
            raise
        del self.open[depth:]
        return loss

    def _ends(self, optimizer: Optimizer, args: Any, kwargs: Any) -> None:
        if threading.get_ident() == self._thread and self.open:
            self.open.pop()
            if not self.open or self.open[-1] is None:
                self._after_update(optimizer)
