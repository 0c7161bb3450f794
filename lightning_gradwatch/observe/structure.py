"""Keeps up with changes to the model and its optimizers, and asks for a closer look after each."""

from __future__ import annotations

from collections.abc import Callable

from ..core.arrays import Ints
from ..core.suspicion import Need
from .state import LiveModel
from .sweep import Sweep

_SWEEP_INTERVAL, _LONG_INTERVAL = 3, 25
"""In steps: with parameters that no optimizer holds, and without."""
_MOST_LOOKS = 32


class Structure:
    """A sharded model is taken as it was at the start, because FSDP swaps its parameters on every forward pass."""

    def __init__(self, live: LiveModel, request: Callable[[Need, int], None]) -> None:
        self._registry, self._optimizers, self._request = live.registry, live.optimizers, request
        self._is_local = live.source.is_local
        self._sweep = Sweep(live.registry)
        self._interval = _SWEEP_INTERVAL if live.options.check_every_n_steps == 1 else 1
        self._looks = 0
        self.next_sweep = 0

    def reset(self) -> None:
        self._sweep.retarget(self._registry)

    def follow(self, step: int, *, closely: bool) -> bool:
        """Bring both registries up to date. Returns whether the model had changed."""
        registry, optimizers = self._registry, self._optimizers
        if closely and self._is_local:
            registry.verify()
        changed = registry.outdated
        if changed:
            for reader in optimizers.readers:
                reader.history.fold()
            registry.refresh()
        if changed or optimizers.outdated():
            optimizers.refresh()
            self.reset()
            self._look(Need.AUDIT, step)
        return changed

    def sweep(self, step: int) -> Ints | None:
        """Look at what costs no device work. Returns the parameters without an optimizer that were written to."""
        registry, params = self._registry, self._registry.params
        # What happens to a parameter that an optimizer holds shows in its gradient, and brings a sweep forward.
        self.next_sweep = step + (self._interval if self._sweep.has_idle else _LONG_INTERVAL)
        if registry.new_birthplace:
            registry.new_birthplace = False
            self._look(Need.TRACE, step)
        written = self._sweep.written()
        changed, new = self._sweep.flags_changed()
        if changed:
            # A parameter that an optimizer steps is judged by its state at that step, as GANs toggle in between.
            for slot, tensor in enumerate(registry.tensors):
                if (
                    tensor is not None
                    and not params.is_buffer[slot]
                    and not (params.optimized[slot] and params.steps[slot])
                ):
                    self._registry.note_trainable(slot, tensor.requires_grad)
            for reader in self._optimizers.readers:
                reader.unsettle()
        if new:
            self.reset()
            self._request(Need.AUDIT, step + 1)
        return written

    def _look(self, need: Need, step: int) -> None:
        """A model that is rebuilt on every step must not be audited on every step."""
        self._looks += 1
        if self._looks <= _MOST_LOOKS:
            self._request(need, step + 1)
