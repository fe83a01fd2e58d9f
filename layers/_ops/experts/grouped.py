"""Grouped matrix products, in which each group of consecutive rows has a weight of its own."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate, pairwise
from typing import NamedTuple

import torch
import torch.nn.functional as F

from fp8._casts import capability
from parallel_state._torch_private import AutogradContext, works_in_place

from ..._backends import Backend, data_of
from ..autocast import without_autocast
from ..checks import refuse_second_derivative

_ALIGNMENT = 16  # `F.grouped_mm` needs rows of a multiple of this many bytes
_MOST_GROUPS = 1023  # the limit of its CUDA kernel


@dataclass
class RowGroups:
    """How many rows each group has: as a list on the host, and as a tensor on the device."""

    sizes: list[int]
    counts: torch.Tensor

    @cached_property
    def ends(self) -> torch.Tensor:
        return self.counts.cumsum(0, dtype=torch.int32)

    def of_each_row(self, values: torch.Tensor) -> torch.Tensor:
        """Repeat each group's row of `values` for each of its rows. It is differentiable."""
        return _RepeatRows.apply(values, self)


class _RepeatRows(torch.autograd.Function):
    """`repeat_interleave`, with a gradient that is summed in a fixed order.

    Torch's own uses atomics on CUDA. Expert-TP ranks each compute the gradient of their copy of a
    bias, and the copies would drift apart.
    """

    @staticmethod
    def forward(ctx: AutogradContext, values: torch.Tensor, groups: RowGroups) -> torch.Tensor:
        ctx.sizes = groups.sizes
        return values.repeat_interleave(groups.counts, 0, output_size=sum(groups.sizes))

    @staticmethod
    def backward(ctx: AutogradContext, grad: torch.Tensor) -> tuple[torch.Tensor, None]:
        return torch.stack([rows.sum(0) for rows in grad.split(ctx.sizes)]), None


def grouped_products(
    x: torch.Tensor,
    weights: Sequence[torch.Tensor],
    activations: Sequence[str | None],
    groups: RowGroups,
    backend: Backend,
) -> torch.Tensor:
    """`activation(x[rows]) @ weight[i].T` for each group `i`, and so on through the `weights`.

    An empty group's weights get zero gradients.
    """
    weights = [weight.contiguous() for weight in weights]
    ends = groups.ends if _has_grouped_kernel(x, weights) else None
    plan = _GroupedPlan(tuple(activations), groups, backend, ends)
    with without_autocast(x):
        return _GroupedProducts.apply(plan, x.contiguous(), *weights)


def _has_grouped_kernel(x: torch.Tensor, weights: Sequence[torch.Tensor]) -> bool:
    """Whether `F.grouped_mm` computes all groups in one launch.

    For other inputs `F.grouped_mm` would loop as well, after a wait for the sizes that we have.
    """
    widths = [width for weight in weights for width in weight.shape[1:]]
    is_aligned = all(width * x.itemsize % _ALIGNMENT == 0 for width in widths)
    is_native = x.dtype == torch.bfloat16 and capability(x.device)[0] in (9, 10)
    return is_native and is_aligned and len(x) > 0 and len(weights[0]) <= _MOST_GROUPS


class _GroupedPlan(NamedTuple):
    """Grouped products in blocks of rows, each of which passes through all the products in turn.

    For `F.grouped_mm` all rows are one block. Otherwise each group is one, which a CPU can cache.
    """

    activations: tuple[str | None, ...]
    groups: RowGroups
    backend: Backend
    ends: torch.Tensor | None  # of the groups, if `F.grouped_mm` is used

    def blocks(self) -> list[tuple[int, slice]]:
        """Each block's first group and its rows. There is always one, to give results shapes."""
        if self.ends is not None or not any(self.groups.sizes):
            return [(0, slice(None))]
        spans = enumerate(pairwise(accumulate(self.groups.sizes, initial=0)))
        return [(group, slice(start, stop)) for group, (start, stop) in spans if start < stop]

    def product(self, group: int, x: torch.Tensor, matrices: torch.Tensor) -> torch.Tensor:
        if self.ends is not None:
            return F.grouped_mm(x, matrices, offs=self.ends)
        return torch.mm(x, matrices[group])

    def weight_gradient(
        self, group: int, grad: torch.Tensor, x: torch.Tensor, stack: torch.Tensor | None
    ) -> torch.Tensor:
        """Write a block's weight gradient into `stack`, which the first block allocates."""
        if self.ends is not None:
            return F.grouped_mm(grad.t(), x, offs=self.ends)
        if stack is None:
            stack = x.new_empty(len(self.groups.sizes), grad.shape[1], x.shape[1])
        torch.mm(grad.t(), x, out=stack[group])
        return stack


class _GroupedProducts(torch.autograd.Function):
    @staticmethod
    @works_in_place
    def forward(
        ctx: AutogradContext, plan: _GroupedPlan, x: torch.Tensor, *weights: torch.Tensor
    ) -> torch.Tensor:
        is_trained = ctx.needs_input_grad[2:]
        saved: list[torch.Tensor | None] = list(weights)
        results = []
        for group, rows in plan.blocks():
            y = x[rows]
            for index, activation in enumerate(plan.activations):
                saved.append(None if activation is None else y)
                if activation is not None:
                    y = data_of(plan.backend.activation(y, activation, None))
                saved.append(y if is_trained[index] else None)
                y = plan.product(group, y, weights[index].mT)
            results.append(y)
        ctx.plan = plan
        ctx.save_for_backward(*saved)
        return _joined(results)

    @staticmethod
    def backward(ctx: AutogradContext, grad: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        refuse_second_derivative()
        with without_autocast(grad):
            return None, *_gradients(ctx, grad.contiguous())


def _gradients(ctx: AutogradContext, output_grad: torch.Tensor) -> list[torch.Tensor | None]:
    """The gradients of the input and of each weight, computed in the reverse of forward's order."""
    plan: _GroupedPlan = ctx.plan
    saved = list(ctx.saved_tensors)
    weights = saved[: len(plan.activations)]
    needs_input = ctx.needs_input_grad[1]
    of_blocks: list[torch.Tensor] = []
    of_weights: list[torch.Tensor | None] = [None] * len(weights)
    for group, rows in reversed(plan.blocks()):
        grad = output_grad[rows]
        for index, activation in reversed(list(enumerate(plan.activations))):
            operand = saved.pop()
            before = saved.pop()  # the activation's input
            if operand is not None:
                of_weights[index] = plan.weight_gradient(group, grad, operand, of_weights[index])
            if index == 0 and not needs_input:
                break
            grad = plan.product(group, grad, weights[index])
            if activation is not None:
                grad = data_of(plan.backend.activation_backward(grad, before, activation, None))
        of_blocks.append(grad)
    _zero_empty_groups(of_weights, plan.groups)
    return [_joined(of_blocks[::-1]) if needs_input else None, *of_weights]


def _zero_empty_groups(stacks: list[torch.Tensor | None], groups: RowGroups) -> None:
    """Zero the weight gradients of the groups without rows, which no product has written."""
    empty = [index for index, size in enumerate(groups.sizes) if not size]
    if not empty:
        return
    indices = torch.tensor(empty, device="cpu").to(groups.counts.device, non_blocking=True)
    for stack in stacks:
        if stack is not None:
            stack.index_fill_(0, indices, 0)


def _joined(blocks: list[torch.Tensor]) -> torch.Tensor:
    return blocks[0] if len(blocks) == 1 else torch.cat(blocks)
