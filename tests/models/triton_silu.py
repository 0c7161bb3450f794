"""SiLU as Triton kernels that take any dtype and compute in float32, as most do."""

import torch
import triton
import triton.language as tl

BLOCK = 1024


@triton.jit
def forward_kernel(x_pointer, result_pointer, count, BLOCK: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    x = tl.load(x_pointer + at, mask=at < count, other=0.0).to(tl.float32)
    tl.store(result_pointer + at, x / (1 + tl.exp(-x)), mask=at < count)


@triton.jit
def slope_kernel(x_pointer, result_pointer, count, IS_RIGHT: tl.constexpr, BLOCK: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    x = tl.load(x_pointer + at, mask=at < count, other=0.0).to(tl.float32)
    sigmoid = 1 / (1 + tl.exp(-x))
    slope = sigmoid
    if IS_RIGHT:
        slope = sigmoid * (1 + x * (1 - sigmoid))
    tl.store(result_pointer + at, slope, mask=at < count)


def launch(kernel, x, **constants):
    result = torch.empty_like(x)
    kernel[(triton.cdiv(x.numel(), BLOCK),)](x, result, x.numel(), BLOCK=BLOCK, **constants)
    return result


class Silu(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, is_right):
        ctx.save_for_backward(x)
        ctx.is_right = is_right
        return launch(forward_kernel, x)

    @staticmethod
    def backward(ctx, gradient):
        return gradient * launch(slope_kernel, *ctx.saved_tensors, IS_RIGHT=ctx.is_right), None


def silu(x, is_right):
    """Unless it `is_right`, the backward pass forgets a term."""
    return Silu.apply(x.contiguous(), is_right)
