"""Rotary embeddings, which read Q or K straight from a strided view of the QKV projection."""

import torch
import triton
import triton.language as tl
from torch.autograd.function import once_differentiable

from parallel_state._torch_private import AutogradContext, works_in_place
from parallel_state._validation import ceil_div

from .conversions import load, store
from .launching import launch

_BLOCK = 1024


def rotate(x: torch.Tensor, cos: torch.Tensor, sin: torch.Tensor) -> torch.Tensor:
    """Apply rotary embeddings to `x`. The angles get no gradient."""
    return _Rotate.apply(x, cos.contiguous(), sin.contiguous())


class _Rotate(torch.autograd.Function):
    @staticmethod
    @works_in_place
    def forward(
        ctx: AutogradContext, x: torch.Tensor, cos: torch.Tensor, sin: torch.Tensor
    ) -> torch.Tensor:
        ctx.save_for_backward(cos, sin)
        return _turn(x, cos, sin, backward=False)

    @staticmethod
    @once_differentiable
    def backward(ctx: AutogradContext, grad: torch.Tensor) -> tuple[torch.Tensor, None, None]:
        cos, sin = ctx.saved_tensors
        return _turn(grad, cos, sin, backward=True), None, None


def _turn(x: torch.Tensor, cos: torch.Tensor, sin: torch.Tensor, backward: bool) -> torch.Tensor:
    x = x if x.stride(3) == 1 else x.contiguous()
    length, batch, heads, size = x.shape
    y = x.new_empty(x.shape)
    half = cos.shape[3] // 2
    width = triton.next_power_of_2(max(half, size - 2 * half))
    height = max(1, _BLOCK // width)
    rows = length * batch * heads
    arguments = (
        x,
        cos,
        sin,
        y,
        x.stride()[:3],
        rows,
        batch,
        heads,
        size,
        half,
        backward,
        height,
        width,
    )
    launch(_rotate, ceil_div(rows, height), x.device, *arguments)
    return y


@triton.jit(do_not_specialize=["rows", "batch", "heads"])
def _rotate(
    x,
    cos,
    sin,
    y,
    strides,
    rows,
    batch,
    heads,
    SIZE: tl.constexpr,
    HALF: tl.constexpr,
    BACKWARD: tl.constexpr,
    HEIGHT: tl.constexpr,
    WIDTH: tl.constexpr,
):
    """Rotate `HEIGHT` rows, each of which is one head of one token."""
    row = tl.program_id(0).to(tl.int64) * HEIGHT + tl.arange(0, HEIGHT)[:, None]
    column = tl.arange(0, WIDTH)[None, :]
    token = row // heads
    position = token // batch
    source = (
        x + position * strides[0] + token % batch * strides[1] + row % heads * strides[2] + column
    )
    target = y + row * SIZE + column
    angle = position * (2 * HALF) + column

    inside = (row < rows) & (column < HALF)
    first = load(source, inside)
    second = load(source + HALF, inside)
    if BACKWARD:  # the transpose
        into_first = load(sin + angle + HALF, inside)
        into_second = -load(sin + angle, inside)
    else:
        into_first = -load(sin + angle, inside)
        into_second = load(sin + angle + HALF, inside)
    store(target, first * load(cos + angle, inside) + second * into_first, inside)
    store(target + HALF, second * load(cos + angle + HALF, inside) + first * into_second, inside)

    if 2 * HALF < SIZE:
        unturned = (row < rows) & (column < SIZE - 2 * HALF)
        tl.store(target + 2 * HALF, tl.load(source + 2 * HALF, unturned), unturned)
