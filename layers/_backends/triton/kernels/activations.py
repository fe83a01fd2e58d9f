"""Activations and their gradients, gated or not, which can write FP8."""

from typing import Any

import torch
import triton
import triton.language as tl

from fp8._casts import CastConfig

from ...interface import ACTIVATIONS, GATED, QUICK_GELU_SLOPE, Operand
from .casts import quantize
from .conversions import load, rounded
from .producing import produce
from .tiles import cells, own_tile, tile_kernel, write_tile

# GELU's tanh form is x * sigmoid(LINEAR * x + CUBIC * x**3).
_LINEAR = tl.constexpr(1.5957691216057308)  # sqrt(8 / pi)
_CUBIC = tl.constexpr(1.5957691216057308 * 0.044715)
_QUICK = tl.constexpr(QUICK_GELU_SLOPE)
_WARPS = 8  # twice a plain cast's, as each value takes more registers


def activation(x: torch.Tensor, kind: str, cast: CastConfig | None) -> Operand:
    rows, columns = x.shape
    is_gated = kind in GATED
    inputs = x.contiguous(), ACTIVATIONS[kind], is_gated
    shape = rows, columns // 2 if is_gated else columns
    return produce(_forward, inputs, shape, x.dtype, x.device, cast, _WARPS)


def activation_backward(
    grad: torch.Tensor, x: torch.Tensor, kind: str, cast: CastConfig | None
) -> Any:
    shape = x.shape[0], x.shape[1]
    inputs = grad.contiguous(), x.contiguous(), ACTIVATIONS[kind]
    if kind not in GATED:
        return produce(_backward, inputs, shape, x.dtype, x.device, cast, _WARPS)
    half = shape[1] // 2
    # A scaling block could span the two halves, so the cast cannot be fused.
    if cast is not None and cast.block is not None and half % 128:
        return quantize(activation_backward(grad, x, kind, None), cast)
    return produce(
        _gated_backward, (*inputs, half), shape, x.dtype, x.device, cast, _WARPS, sections=2
    )


@tile_kernel
def _forward(
    x, FUNCTION: tl.constexpr, IS_GATED: tl.constexpr, scale, amax, out, PLAN: tl.constexpr
):
    top, left = own_tile(out, PLAN)
    row, column, inside = cells(top, left, out.rows, out.columns, PLAN)
    if IS_GATED:
        gates = x + 2 * row * out.columns + column
        activated = rounded(_function(load(gates, inside), FUNCTION), PLAN.dtype)
        y = activated * load(gates + out.columns, inside)
    else:
        y = _function(load(x + row * out.columns + column, inside), FUNCTION)
    write_tile(y, top, left, out.columns, scale, amax, out, PLAN)


@tile_kernel
def _backward(grad, x, FUNCTION: tl.constexpr, scale, amax, out, PLAN: tl.constexpr):
    top, left = own_tile(out, PLAN)
    row, column, inside = cells(top, left, out.rows, out.columns, PLAN)
    at = row * out.columns + column
    grad_x = _gradient(load(grad + at, inside), load(x + at, inside), FUNCTION)
    write_tile(grad_x, top, left, out.columns, scale, amax, out, PLAN)


@tile_kernel
def _gated_backward(grad, x, FUNCTION: tl.constexpr, half, scale, amax, out, PLAN: tl.constexpr):
    """A gated activation's gradient. A program writes the same tile of both halves."""
    top, left = own_tile(out, PLAN)
    row, column, inside = cells(top, left, out.rows, half, PLAN)
    gates = x + row * out.columns + column
    grad_y = load(grad + row * half + column, inside)
    gate = load(gates, inside)
    grad_activated = rounded(grad_y * load(gates + half, inside), PLAN.dtype)
    grad_gate = _gradient(grad_activated, gate, FUNCTION)
    grad_linear = grad_y * rounded(_function(gate, FUNCTION), PLAN.dtype)
    write_tile(grad_gate, top, left, half, scale, amax, out, PLAN)
    write_tile(grad_linear, top, half + left, out.columns, scale, amax, out, PLAN)


@triton.jit
def _function(x, FUNCTION: tl.constexpr):
    if FUNCTION == "relu":
        return tl.where(x <= 0, 0.0, x)  # a maximum would turn a NaN into zero
    elif FUNCTION == "silu":
        return x * tl.sigmoid(x)
    elif FUNCTION == "qgelu":
        return x * tl.sigmoid(x * _QUICK)
    elif FUNCTION == "sigmoid":
        return tl.sigmoid(x)
    elif FUNCTION == "srelu":
        return tl.where(x <= 0, 0.0, x * x)
    else:
        return x * tl.sigmoid(x * (_LINEAR + _CUBIC * x * x))


@triton.jit
def _gradient(grad, x, FUNCTION: tl.constexpr):
    if FUNCTION == "relu":
        return tl.where(x <= 0, 0.0, grad)
    elif FUNCTION == "silu":
        sigmoid = tl.sigmoid(x)
        return grad * sigmoid * (1 + x * (1 - sigmoid))
    elif FUNCTION == "qgelu":
        sigmoid = tl.sigmoid(x * _QUICK)
        return grad * sigmoid * (1 + x * _QUICK * (1 - sigmoid))
    elif FUNCTION == "sigmoid":
        sigmoid = tl.sigmoid(x)
        return grad * sigmoid * (1 - sigmoid)
    elif FUNCTION == "srelu":
        return tl.where(x <= 0, 0.0, grad * (2 * x))
    else:
        sigmoid = tl.sigmoid(x * (_LINEAR + _CUBIC * x * x))
        return grad * sigmoid * (1 + x * (1 - sigmoid) * (_LINEAR + 3 * _CUBIC * x * x))
