"""The kinds of array that hold one value for each parameter."""

from __future__ import annotations

from typing import Any, TypeAlias

import numpy as np
import numpy.typing as npt

Floats: TypeAlias = npt.NDArray[np.float64]
Ints: TypeAlias = npt.NDArray[np.int64]
Mask: TypeAlias = npt.NDArray[np.bool_]


NO_SLOTS: Ints = np.zeros(0, np.int64)
NO_GRAD = -1.0
"""Stands for a gradient of None among norms."""


def make_read_only(record: Any) -> None:
    """Lock the arrays of a dataclass, and those of the dataclasses in its fields."""
    for value in vars(record).values():
        if isinstance(value, np.ndarray):
            value.setflags(write=False)
        elif getattr(value, "locked_with_record", False):
            make_read_only(value)
        elif type(value) is tuple and value and getattr(value[0], "locked_with_record", False):
            for part in value:
                make_read_only(part)
