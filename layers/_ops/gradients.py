"""Parameters' gradients: summing partial ones over ranks, and accumulating into `main_grad`.

A parameter that several tensor-parallel ranks apply to different data gets a partial gradient on
each. A layer passes it through `SumOverHolders`; a declared parameter has a hook instead.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import torch
import torch.distributed as dist
import torch.nn.functional as F

from parallel_state import ShardSpec, StateError
from parallel_state._torch_private import AutogradContext, never_compiled

from .._backends import Backend, Operand
from .collectives import all_reduce_


class SumOverHolders(torch.autograd.Function):
    """An identity on parameters, whose backward pass sums their gradients in one all-reduce.

    Summing each backward pass's term before it is accumulated counts it exactly once, however many
    passes there are.
    """

    @staticmethod
    def forward(
        ctx: AutogradContext,
        group: dist.ProcessGroup,
        specs: Sequence[ShardSpec],
        *parameters: torch.Tensor,
    ) -> tuple[torch.Tensor, ...]:
        ctx.group = group
        ctx.specs = specs
        return tuple(parameter.view_as(parameter) for parameter in parameters)

    @staticmethod
    def backward(ctx: AutogradContext, *grads: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        totals = [grad.clone() for grad in grads]
        _sum_over_holders_(list(zip(totals, ctx.specs, strict=True)), ctx.group)
        return None, None, *totals


def _sum_over_holders_(
    terms: Sequence[tuple[torch.Tensor, ShardSpec]], group: dist.ProcessGroup
) -> None:
    ranks = group.size()
    # A piece is sent as one row for each set of its holders, all zero but its own set's. So every
    # set can use the one all-reduce of the whole group.
    shared = []
    sent = []
    for total, spec in terms:
        for piece in spec.pieces:
            holders = range(ranks) if piece.holders is None else piece.holders
            if len(holders) > 1:
                term = total[piece.in_local]
                sets = ranks // len(holders)
                own = holders.start // len(holders)
                row = term.reshape(1, -1)
                shared.append((term, sets, own))
                sent.append(row if sets == 1 else F.pad(row, (0, 0, own, sets - 1 - own)))
    flat = all_reduce_(torch.cat([rows.flatten() for rows in sent]), group).wait()
    received = flat.split([rows.numel() for rows in sent])
    for (term, sets, own), rows in zip(shared, received, strict=True):
        term.copy_(rows.view(sets, *term.shape)[own])


@dataclass
class MainGrad:
    """Accumulates a product's weight gradients into `weight.main_grad`, in place of `.grad`.

    Autograd would round a gradient to its weight's dtype, so none passes through it.

    Attributes:
        weights: The product's weights, which are joined along the output features.
        overwrite: Zero the buffers first, as the first microbatch does.
        partial: The specs, by index, of the weights whose gradients are first summed over `group`.
    """

    weights: Sequence[torch.Tensor]
    overwrite: bool
    partial: Mapping[int, ShardSpec] = field(default_factory=dict)
    group: dist.ProcessGroup | None = None

    @never_compiled  # it writes to attributes of the weights
    def add_product(self, backend: Backend, grad: Operand, tokens: Operand) -> torch.Tensor | None:
        """Add `grad.T @ tokens` to the buffers, and return a placeholder for autograd, or None."""
        first = self.weights[0]
        heights = [len(weight) for weight in self.weights]
        trained = {index: one for index, one in enumerate(self.weights) if one.requires_grad}
        totals = {index: self._total(weight) for index, weight in trained.items()}
        if len(self.weights) == 1 and totals and not self.partial:
            backend.accumulate_weight_gradient(grad, tokens, totals[0])
        else:
            wide = torch.promote_types(first.dtype, torch.float32)
            joined = first.new_zeros(sum(heights), first.shape[1], dtype=wide)
            backend.accumulate_weight_gradient(grad, tokens, joined)
            terms = joined.split(heights)
            if self.partial and self.group is not None:
                partial = [(terms[index], spec) for index, spec in self.partial.items()]
                _sum_over_holders_(partial, self.group)
            for index, total in totals.items():
                total.add_(terms[index])

        # Megatron's DDP needs a gradient to arrive, and a flag to ignore it.
        flagged = [one for one in trained.values() if hasattr(one, "grad_added_to_main_grad")]
        for weight in flagged:
            weight.grad_added_to_main_grad = True
        return first.new_zeros(sum(heights), first.shape[1]) if flagged else None

    def _total(self, weight: torch.Tensor) -> torch.Tensor:
        total = getattr(weight, "main_grad", None)
        if total is None or total.shape != weight.shape:
            found = "none" if total is None else f"one of shape {tuple(total.shape)}"
            raise StateError(
                "fuse_wgrad_accumulation=True adds gradients into weight.main_grad, but a weight "
                f"of shape {tuple(weight.shape)} has {found}. Set weight.main_grad = "
                "torch.zeros_like(weight, dtype=torch.float32)."
            )
        vars(weight)["_fills_main_grad"] = True  # for `gradient_of`
        return total.zero_() if self.overwrite else total


def gradient_of(parameter: torch.Tensor) -> torch.Tensor | None:
    """The parameter's accumulated gradient: its `.grad` or its `main_grad`.

    Only the backward pass knows: `.grad` may be a placeholder, and a bias or a norm may have a
    `main_grad` that nothing fills.
    """
    grad = parameter.grad
    if grad is None or "_fills_main_grad" in vars(parameter):
        return getattr(parameter, "main_grad", grad)
    return grad
