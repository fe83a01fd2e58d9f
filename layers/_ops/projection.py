"""A linear layer's forward and backward pass, with its prologue, FP8 casts and collectives."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from fp8._call import Call
from fp8._cast import Quantized, Quantizer
from parallel_state._torch_private import function_result

from .._backends.native import Backend, Norm, Operand
from .checks import refuse_second_derivative
from .collectives import Transfer, all_gather, all_reduce_, own_part, reduce_scatter
from .gradients import MainGrad

_T = TypeVar("_T")
_Maybe = torch.Tensor | None


@dataclass
class Projection:
    """`linear(prologue(x))` on a matrix of tokens, where the prologue is a norm, an activation or nothing.

    The prologue is part of the operation so that it can write FP8 directly.
    """

    backend: Backend
    dtype: torch.dtype
    mode: str | None = None  # "column" or "row"; None without a group
    group: dist.ProcessGroup | None = None
    sequence_parallel: bool = False
    norm: Norm | None = None
    activation: str | None = None
    fp8: Call | None = None
    product: int = 0  # which of its layer's products this is
    main_grad: MainGrad | None = None

    def __call__(
        self, x: torch.Tensor, weight: torch.Tensor, bias: _Maybe, gamma: _Maybe = None, beta: _Maybe = None
    ) -> torch.Tensor:
        return _Project.apply(x, weight, bias, gamma, beta, self)

    @property
    def input_group(self) -> dist.ProcessGroup | None:
        """The ranks whose tokens are gathered before the product."""
        return self.group if self.sequence_parallel and self.mode == "column" else None

    @property
    def casts(self) -> Call | None:
        return self.fp8 if self.fp8 is not None and self.fp8.casts else None


class _Project(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, x: torch.Tensor, weight: torch.Tensor, bias: _Maybe, gamma: _Maybe, beta: _Maybe, plan: Projection
    ) -> torch.Tensor:
        return function_result(_without_autocast(x, _forward, ctx, x, weight, bias, gamma, beta, plan))

    @staticmethod
    def backward(ctx: Any, grad: torch.Tensor) -> tuple[_Maybe, ...]:
        refuse_second_derivative()
        return _without_autocast(grad, _backward, ctx, grad, ctx.plan)


def _forward(
    ctx: Any, x: torch.Tensor, weight: torch.Tensor, bias: _Maybe, gamma: _Maybe, beta: _Maybe, plan: Projection
) -> torch.Tensor:
    backend, casts, gather_group = plan.backend, plan.casts, plan.input_group
    wants_weight_grad, wants_input_grad = _wanted(ctx)
    cast = None if casts is None else casts.input(plan.product, gather_group)
    per_tensor = cast if cast is not None and cast.block is None else None

    tokens, mean, rstd = _prologue(x, gamma, beta, plan, per_tensor)
    kept = tokens  # only this rank's tokens: the backward pass gathers them again
    if gather_group is not None:
        tokens = _like(tokens, all_gather(_data(tokens), gather_group).wait())
    if cast is not None and per_tensor is None:  # blocks may span ranks, so they are cast after the gather
        tokens, kept = _cast_both_ways(_data(tokens), cast, backend, wants_weight_grad)
        if gather_group is not None:
            kept = _like(kept, own_part(_data(kept), gather_group))

    if casts is None:
        matrix: Operand = weight.to(plan.dtype)
        kept_matrix = matrix
        if plan.fp8 is not None:
            plan.fp8.observe(plan.product, _data(tokens), weight)
    else:
        matrix, kept_matrix = _cast_both_ways(weight, casts.weight(plan.product), backend, wants_input_grad)

    bias = None if bias is None else bias.to(plan.dtype)
    y = backend.output(tokens, matrix, None if plan.mode == "row" else bias, plan.dtype)
    if plan.mode == "row":
        y = _sum(y, plan, overlap=False).wait()
        y = y if bias is None else y.add_(bias)

    has_prologue = plan.norm is not None or plan.activation is not None
    ctx.plan, ctx.blocks = plan, (getattr(kept, "block", None), getattr(kept_matrix, "block", None))
    ctx.save_for_backward(
        *_unpack(kept if wants_weight_grad else None),
        *_unpack(kept_matrix if wants_input_grad else None),
        x if has_prologue and wants_input_grad else None,
        gamma,
        beta,
        mean,
        rstd,
    )
    return y


def _backward(ctx: Any, grad: torch.Tensor, plan: Projection) -> tuple[_Maybe, ...]:
    backend, casts = plan.backend, plan.casts
    wants_weight_grad, wants_input_grad = _wanted(ctx)
    kept, kept_scale, matrix, matrix_scale, x, gamma, beta, mean, rstd = ctx.saved_tensors

    grad = grad.contiguous()
    if plan.mode == "row" and plan.sequence_parallel and plan.group is not None:
        grad = all_gather(grad, plan.group).wait()
    tokens = Transfer(kept)
    if wants_weight_grad and plan.input_group is not None:
        tokens = all_gather(kept, plan.input_group, overlap=True)

    for_input: Operand = grad
    for_weight: Operand = grad
    if casts is not None:
        for_input, for_weight = _cast_both_ways(grad, casts.gradient(plan.product), backend, wants_weight_grad)

    # The input gradient goes first, so that its collective runs during the weight gradient's product.
    incoming = None
    if wants_input_grad:
        partial = backend.input_gradient(for_input, _pack(matrix, matrix_scale, ctx.blocks[1]), plan.dtype)
        incoming = _sum(partial, plan, overlap=True) if plan.mode == "column" else Transfer(partial)
    grad_bias = grad.sum(0) if ctx.needs_input_grad[2] else None
    grad_weight = None
    if wants_weight_grad:
        operand = _pack(tokens.wait(), kept_scale, ctx.blocks[0])
        if plan.main_grad is None:
            grad_weight = backend.weight_gradient(for_weight, operand, plan.dtype)
        else:
            backend.accumulate_weight_gradient(for_weight, operand, plan.main_grad.total())
            grad_weight = plan.main_grad.placeholder()

    grad_x = grad_gamma = grad_beta = None
    if incoming is not None:
        grad_x = incoming.wait()
        if plan.norm is not None:
            grad_x, grad_gamma, grad_beta = backend.norm_backward(grad_x, x, gamma, beta, plan.norm, mean, rstd)
        elif plan.activation is not None:
            grad_x = backend.activation_backward(grad_x, x, plan.activation)
    return grad_x, grad_weight, grad_bias, grad_gamma, grad_beta, None


def _prologue(
    x: torch.Tensor, gamma: _Maybe, beta: _Maybe, plan: Projection, cast: Quantizer | None
) -> tuple[Operand, _Maybe, _Maybe]:
    if plan.norm is not None and gamma is not None:
        return plan.backend.norm(x, gamma, beta, plan.norm, plan.dtype, cast)
    if plan.activation is not None:
        return plan.backend.activation(x, plan.activation, cast), None, None
    return x.to(plan.dtype) if cast is None else plan.backend.quantize(x, cast), None, None


def _wanted(ctx: Any) -> tuple[bool, bool]:
    """Whether the weight's gradient is needed, and whether anything before the product needs one."""
    x, weight, _, gamma, beta, _ = ctx.needs_input_grad
    return weight, x or gamma or beta


def _sum(partial: torch.Tensor, plan: Projection, overlap: bool) -> Transfer:
    if plan.group is None:
        return Transfer(partial)
    return (reduce_scatter if plan.sequence_parallel else all_reduce_)(partial, plan.group, overlap)


def _cast_both_ways(x: torch.Tensor, cast: Quantizer, backend: Backend, both: bool) -> tuple[Operand, Operand]:
    """`x` for a product that sums over its columns, and for one that sums over its rows."""
    along_rows, other = backend.quantize(x, cast), cast.across_columns()
    return along_rows, backend.quantize(x, other) if both and other is not None else along_rows


def _data(x: Operand) -> torch.Tensor:
    return x.data if isinstance(x, Quantized) else x


def _like(x: Operand, data: torch.Tensor) -> Operand:
    return Quantized(data, x.scale_inv, x.block) if isinstance(x, Quantized) else data


def _unpack(x: Operand | None) -> tuple[_Maybe, _Maybe]:
    return (x.data, x.scale_inv) if isinstance(x, Quantized) else (x, None)


def _pack(data: torch.Tensor, scale_inv: _Maybe, block: tuple[int, int] | None) -> Operand:
    return data if scale_inv is None else Quantized(data, scale_inv, block)


def _without_autocast(x: torch.Tensor, function: Callable[..., _T], *args: Any) -> _T:
    """The plan has settled the dtypes, and autocast would round emulated FP8's float32 sums."""
    if not is_autocast_on(x):
        return function(*args)
    with torch.autocast(x.device.type, enabled=False):
        return function(*args)


def is_autocast_on(x: torch.Tensor) -> bool:
    return not x.is_meta and torch.is_autocast_enabled(x.device.type)
