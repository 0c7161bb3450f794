"""Serves both `lightning.pytorch` and `pytorch_lightning`. It imports the first only if the user has loaded neither.

Whichever of the two is imported last takes over Lightning's log messages, so the choice and order are the user's.
"""

from __future__ import annotations

import sys
from importlib import import_module
from types import ModuleType
from typing import TYPE_CHECKING

PACKAGES = ("lightning.pytorch", "pytorch_lightning")


def package_of(value: object) -> ModuleType:
    """The Lightning package that a module, its class or a Trainer comes from."""
    homes = [base.__module__ for base in (value if isinstance(value, type) else type(value)).__mro__]
    return import_module(next(name for home in homes for name in PACKAGES if home.startswith(name + ".")))


def _loaded_callback_classes() -> list[type]:
    packages = (sys.modules.get(name) for name in PACKAGES)
    return [package.Callback for package in packages if package and hasattr(package, "Callback")]


def join_loaded_packages() -> None:
    """Make `Callback` derive from the class of a package that the user has imported after this one."""
    if new := [base for base in _loaded_callback_classes() if base not in Callback.__bases__]:
        Callback.__bases__ += tuple(new)


if TYPE_CHECKING:
    from lightning.pytorch import Callback as Callback
else:

    class Callback(*(_loaded_callback_classes() or [import_module(PACKAGES[0]).Callback])):
        """Either package's Trainer and CLI take it for one of their own."""
