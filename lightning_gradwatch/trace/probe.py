"""Tests whether an operation's derivative is zero for every input, by running it on random ones."""

from __future__ import annotations

import math
import warnings
from collections.abc import Collection

import torch
from torch import Tensor

from .calls import leaves_of, map_leaves, tensors_in
from .facts import Op, Operand

_LARGE = 1 << 18
_NOISE = 1e-11


def always_flat(op: Op, inputs: Collection[int], tolerance: float = _NOISE) -> bool:
    """Whether `op` passes nothing back to these inputs, whatever the values. Only torch's own function is run."""
    if op.call is None or not inputs:
        return False
    operands = [leaf for leaf in leaves_of(op.call[1:]) if isinstance(leaf, Operand)]
    # Values near the operation's own numbers find the window of a clamp, however narrow or far out.
    trials = [(0.5, 0.5), (0.0, 1.0), (0.0, 30.0)]
    trials += [(number, 0.01 * abs(number) + 1e-9) for number in op.numbers if math.isfinite(number)]
    if all(math.prod(operand.shape) < _LARGE for operand in operands):
        trials += [(sign * 4.0**power, 4.0**power / 2) for power in range(-3, 6) for sign in (1, -1)]
    with torch.random.fork_rng(devices=[]), torch.enable_grad(), warnings.catch_warnings():
        warnings.simplefilter("ignore")
        torch.default_generator.manual_seed(0)
        slopes = (_slope(op, inputs, centre, spread) for centre, spread in trials)
        ran = False
        for slope in slopes:
            if slope > tolerance:
                return False
            ran |= not math.isnan(slope)
    return ran


def _slope(op: Op, inputs: Collection[int], centre: float, spread: float) -> float:
    assert op.call is not None
    func, args, kwargs = op.call
    made: dict[Operand, Tensor] = {}

    def make(operand: Operand) -> Tensor:
        if operand.dtype is torch.bool:
            return torch.rand(operand.shape, device="cpu") < 0.5
        if not (operand.dtype.is_floating_point or operand.dtype.is_complex):
            return torch.zeros(operand.shape, dtype=operand.dtype, device="cpu")
        if operand not in made:  # the same value twice, as in `x - x`, stays the same
            dtype = torch.complex128 if operand.dtype.is_complex else torch.float64
            values = centre + spread * (2 * torch.rand(operand.shape, dtype=dtype, device="cpu") - 1)
            made[operand] = values.requires_grad_(operand.op in inputs)
        return made[operand].clone()

    try:
        results = tensors_in(func(*map_leaves(args, Operand, make), **map_leaves(kwargs, Operand, make)))
        results = [result for result in results if result.requires_grad]
        wanted = [tensor for tensor in made.values() if tensor.requires_grad]
        slopes = torch.autograd.grad(results, wanted, [torch.randn_like(r) for r in results], allow_unused=True)
        return max((float(slope.abs().max()) for slope in slopes if slope is not None), default=0.0)
    except Exception:  # values outside the operation's domain prove nothing
        return math.nan
