"""What happens to a parameter's gradient on its way to the parameter."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F

from parallel_state import ShardSpec, StateError

from .collectives import all_reduce_


class SumOverHolders(torch.autograd.Function):
    """Passes parameters on, and completes their partial gradients with one all-reduce.

    Summing each backward pass's term before it is accumulated counts it exactly once, however many
    passes there are.
    """

    @staticmethod
    def forward(
        ctx: Any, group: dist.ProcessGroup, specs: Sequence[ShardSpec], *parameters: torch.Tensor
    ) -> tuple[torch.Tensor, ...]:
        ctx.group = group
        ctx.specs = specs
        return tuple(parameter.view_as(parameter) for parameter in parameters)

    @staticmethod
    def backward(ctx: Any, *grads: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        ranks = ctx.group.size()
        totals = [grad.clone() for grad in grads]
        # A piece is sent as one row for each set of its holders, all zero but its own set's. So
        # every set can use the one all-reduce of the whole group.
        shared = []
        sent = []
        for total, spec in zip(totals, ctx.specs, strict=True):
            for piece in spec.pieces:
                holders = range(ranks) if piece.holders is None else piece.holders
                if len(holders) > 1:
                    term = total[piece.in_local]
                    sets = ranks // len(holders)
                    own = holders.start // len(holders)
                    row = term.reshape(1, -1)
                    shared.append((term, sets, own))
                    sent.append(row if sets == 1 else F.pad(row, (0, 0, own, sets - 1 - own)))
        flat = all_reduce_(torch.cat([rows.flatten() for rows in sent]), ctx.group).wait()
        received = flat.split([rows.numel() for rows in sent])
        for (term, sets, own), rows in zip(shared, received, strict=True):
            term.copy_(rows.view(sets, *term.shape)[own])
        return None, None, *totals


@dataclass
class MainGrad:
    """A weight's `main_grad` buffer, which takes its gradient in place of `.grad`."""

    weight: Any
    overwrite: bool  # the first microbatch starts the sum

    def total(self) -> torch.Tensor:
        total = getattr(self.weight, "main_grad", None)
        if total is None or total.shape != self.weight.shape:
            found = "none" if total is None else f"one of shape {tuple(total.shape)}"
            raise StateError(
                "fuse_wgrad_accumulation=True adds gradients into weight.main_grad, but a weight "
                f"of shape {tuple(self.weight.shape)} has {found}. Set weight.main_grad = "
                "torch.zeros_like(weight, dtype=torch.float32)."
            )
        self.weight._fills_main_grad = True  # for `gradient_of`
        return total.zero_() if self.overwrite else total

    def placeholder(self) -> torch.Tensor | None:
        """What autograd gets instead.

        Megatron's DDP needs a gradient to arrive, and a flag to ignore it.
        """
        if not hasattr(self.weight, "grad_added_to_main_grad"):
            return None
        self.weight.grad_added_to_main_grad = True
        return torch.zeros_like(self.weight)


def gradient_of(parameter: torch.Tensor) -> torch.Tensor | None:
    """Where the gradient has accumulated.

    Only the backward pass knows: `.grad` may be a placeholder, and a bias or a norm may have a
    `main_grad` that nothing fills.
    """
    grad = parameter.grad
    if grad is None or "_fills_main_grad" in vars(parameter):
        return getattr(parameter, "main_grad", grad)
    return grad


class IntoMainGrad(torch.autograd.Function):
    """For a weight whose gradient is not the direct result of a product."""

    @staticmethod
    def forward(ctx: Any, weight: torch.Tensor, target: MainGrad) -> torch.Tensor:
        ctx.target = target
        return weight.view_as(weight)

    @staticmethod
    def backward(ctx: Any, grad: torch.Tensor) -> tuple[torch.Tensor | None, None]:
        ctx.target.total().add_(grad)
        return ctx.target.placeholder(), None
