"""What happens to a parameter's gradient on its way to the parameter."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F

from parallel_state._errors import StateError
from parallel_state._sharding import ShardSpec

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
        ctx.group, ctx.specs = group, specs
        return tuple(parameter.view_as(parameter) for parameter in parameters)

    @staticmethod
    def backward(ctx: Any, *grads: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        ranks, totals = ctx.group.size(), [grad.clone() for grad in grads]
        # Each set of holders has a slot of its own, so that all can share the whole group's
        # all-reduce.
        shared, slots = [], []
        for total, spec in zip(totals, ctx.specs, strict=True):
            for piece in spec.pieces:
                first, count = (
                    (0, ranks)
                    if piece.holders is None
                    else (piece.holders.start, len(piece.holders))
                )
                if count > 1:
                    view = total[piece.in_local]
                    before, after = (
                        first // count * view.numel(),
                        (ranks - first - count) // count * view.numel(),
                    )
                    shared.append((view, before))
                    slots.append(
                        F.pad(view.flatten(), (before, after)) if count < ranks else view.flatten()
                    )
        summed = (
            all_reduce_(torch.cat(slots), ctx.group).wait().split([slot.numel() for slot in slots])
        )
        for (view, before), slot in zip(shared, summed, strict=True):
            view.copy_(slot[before : before + view.numel()].view(view.shape))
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
        self.weight._fills_main_grad = True
        return total.zero_() if self.overwrite else total

    def placeholder(self) -> torch.Tensor | None:
        """What autograd gets instead.

        Megatron's DDP needs a gradient to arrive, and a flag to ignore it.
        """
        if not hasattr(self.weight, "grad_added_to_main_grad"):
            return None
        self.weight.grad_added_to_main_grad = True
        return torch.zeros_like(self.weight)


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
