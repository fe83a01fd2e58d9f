"""LayerNorm or RMSNorm as an operation of its own, not fused into a matrix product."""

import torch

from parallel_state._torch_private import AutogradContext, function_result, works_in_place

from .._backends import Backend, Norm, NormInputs, data_of
from .checks import refuse_second_derivative


class Normalize(torch.autograd.Function):
    """Normalises each row of a matrix. The result has the input's dtype."""

    @staticmethod
    @works_in_place
    def forward(
        ctx: AutogradContext,
        x: torch.Tensor,
        gamma: torch.Tensor,
        beta: torch.Tensor | None,
        norm: Norm,
        backend: Backend,
    ) -> torch.Tensor:
        y, mean, rstd = backend.norm(NormInputs(x, gamma, beta, norm), x.dtype, None)
        ctx.norm = norm
        ctx.backend = backend
        ctx.save_for_backward(x, gamma, beta, mean, rstd)
        return function_result(data_of(y))

    @staticmethod
    def backward(ctx: AutogradContext, grad: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        refuse_second_derivative()
        x, gamma, beta, mean, rstd = ctx.saved_tensors
        inputs = NormInputs(x, gamma, beta, ctx.norm)
        grads = ctx.backend.norm_backward(grad.contiguous(), inputs, mean, rstd)
        return *grads, None, None
