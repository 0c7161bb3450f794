"""Keeps up with changes to the model and its optimizers, and asks for a closer look after each."""

from __future__ import annotations

from ..measure.blocks import Ints
from ..measure.inventory import Inventory
from ..measure.sweep import Sweep
from ..schedule import Schedule
from ..suspicion import Need
from .roster import Roster

_SWEEP_INTERVAL, _LONG_INTERVAL = 3, 25
_MOST_LOOKS = 32


class Structure:
    def __init__(self, inventory: Inventory, roster: Roster, schedule: Schedule, check_every: int) -> None:
        self._inventory, self._roster, self._schedule = inventory, roster, schedule
        self._sweep = Sweep(inventory)
        self._interval = _SWEEP_INTERVAL if check_every == 1 else 1
        self._looks = 0
        self.next_sweep = 0

    def reset(self) -> None:
        self._sweep.retarget(self._inventory)

    def follow(self, step: int, *, closely: bool) -> bool:
        """Bring the inventory and the roster up to date. Returns whether the model had changed."""
        inventory, roster = self._inventory, self._roster
        if closely:
            inventory.verify()
        changed = inventory.outdated
        if changed:
            for reader in roster.readers:
                reader.track.fold()
            inventory.refresh()
        if changed or roster.outdated():
            roster.refresh()
            self.reset()
            self._look(Need.AUDIT, step)
        return changed

    def sweep(self, step: int) -> Ints | None:
        """Look at what costs no device work. Returns the idle parameters that something new has written to."""
        inventory, table = self._inventory, self._inventory.table
        # What happens to a parameter that an optimizer holds shows in its gradient, and brings a sweep forward.
        self.next_sweep = step + (self._interval if self._sweep.has_idle else _LONG_INTERVAL)
        if inventory.new_birthplace:
            inventory.new_birthplace = False
            self._look(Need.TRACE, step)
        written = self._sweep.written()
        changed, new = self._sweep.flags_changed()
        if changed:
            # A parameter that an optimizer steps is judged by its state at that step, as GANs toggle in between.
            for slot, tensor in enumerate(inventory.tensors):
                if (
                    tensor is not None
                    and not table.is_buffer[slot]
                    and not (table.optimized[slot] and table.steps[slot])
                ):
                    table.trainable[slot] = tensor.requires_grad
            for reader in self._roster.readers:
                reader.unsettle()
        if new:
            self.reset()
            self._schedule.request(Need.AUDIT, step + 1)
        return None if written is None or table.write_known[written].all() else written

    def _look(self, need: Need, step: int) -> None:
        """A model that is rebuilt on every step must not be audited on every step."""
        self._looks += 1
        if self._looks <= _MOST_LOOKS:
            self._schedule.request(need, step + 1)
