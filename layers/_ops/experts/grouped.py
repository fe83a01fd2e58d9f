"""Matrix products in which each run of rows has a weight of its own."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate
from typing import Any

import torch
import torch.nn.functional as F

from fp8._casts import capability
from parallel_state._torch_private import works_in_place

from ..._backends import Backend
from ..chain import without_autocast
from ..checks import refuse_second_derivative

_ALIGNMENT = 16  # bytes in a row, for the grouped product


@dataclass
class Groups:
    """How many rows each weight gets: on the host, and as a tensor on the device."""

    sizes: list[int]
    counts: torch.Tensor

    @cached_property
    def ends(self) -> torch.Tensor:
        return self.counts.cumsum(0, dtype=torch.int32)

    def of_each_row(self, values: torch.Tensor) -> torch.Tensor:
        """A row of `values` for each group, repeated for each of its rows. It is differentiable."""
        return values.repeat_interleave(self.counts, 0, output_size=sum(self.sizes))

    def with_rows(self) -> Iterator[tuple[int, slice]]:
        """Each group that is not empty, and its rows."""
        for index, end in enumerate(accumulate(self.sizes)):
            if self.sizes[index]:
                yield index, slice(end - self.sizes[index], end)


def grouped_linear(x: torch.Tensor, weight: torch.Tensor, groups: Groups) -> torch.Tensor:
    """`x[rows] @ weight[i].T` for each group `i`. An empty group's weight gets a zero gradient."""
    return _GroupedLinear.apply(x.contiguous(), weight.contiguous(), groups)


class _GroupedLinear(torch.autograd.Function):
    @staticmethod
    @works_in_place
    def forward(ctx: Any, x: torch.Tensor, weight: torch.Tensor, groups: Groups) -> torch.Tensor:
        ctx.groups = groups
        ctx.save_for_backward(x if ctx.needs_input_grad[1] else None, weight)
        return without_autocast(x, _product, x, weight.mT, groups)

    @staticmethod
    def backward(ctx: Any, grad: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        refuse_second_derivative()
        x, weight = ctx.saved_tensors
        grad = grad.contiguous()
        grad_x = grad_weight = None
        if ctx.needs_input_grad[0]:
            grad_x = without_autocast(grad, _product, grad, weight, ctx.groups)
        if ctx.needs_input_grad[1]:
            grad_weight = without_autocast(grad, _weight_gradient, grad, x, ctx.groups)
        return grad_x, grad_weight, None


def has_grouped_kernel(x: torch.Tensor, other_width: int) -> bool:
    """Whether one launch does all groups.

    For other inputs `F.grouped_mm` would loop as well, after a wait for the sizes that we have.
    """
    is_aligned = all(width * x.itemsize % _ALIGNMENT == 0 for width in (x.shape[1], other_width))
    is_native = x.dtype == torch.bfloat16 and capability(x.device)[0] in (9, 10)
    return is_native and is_aligned and len(x) > 0


def _product(x: torch.Tensor, matrices: torch.Tensor, groups: Groups) -> torch.Tensor:
    if has_grouped_kernel(x, matrices.shape[2]):
        return F.grouped_mm(x, matrices, offs=groups.ends)
    y = x.new_empty(len(x), matrices.shape[2])
    for index, rows in groups.with_rows():
        torch.mm(x[rows], matrices[index], out=y[rows])
    return y


def _weight_gradient(grad: torch.Tensor, x: torch.Tensor, groups: Groups) -> torch.Tensor:
    if has_grouped_kernel(x, grad.shape[1]):
        result = F.grouped_mm(grad.t(), x, offs=groups.ends)
    else:
        result = x.new_empty(len(groups.sizes), grad.shape[1], x.shape[1])
        for index, rows in groups.with_rows():
            torch.mm(grad[rows].t(), x[rows], out=result[index])
    if idle := [index for index, size in enumerate(groups.sizes) if not size]:
        result.index_fill_(0, torch.tensor(idle, device="cpu").to(x.device, non_blocking=True), 0)
    return result


def activate(x: torch.Tensor, kind: str, backend: Backend) -> torch.Tensor:
    """The back end's activation of a matrix, with its gradient."""
    return _Activation.apply(x, kind, backend)


class _Activation(torch.autograd.Function):
    @staticmethod
    @works_in_place
    def forward(ctx: Any, x: torch.Tensor, kind: str, backend: Backend) -> Any:
        ctx.kind = kind
        ctx.backend = backend
        ctx.save_for_backward(x)
        return backend.activation(x, kind, None)

    @staticmethod
    def backward(ctx: Any, grad: torch.Tensor) -> tuple[Any, None, None]:
        refuse_second_derivative()
        (x,) = ctx.saved_tensors
        return ctx.backend.activation_backward(grad.contiguous(), x, ctx.kind, None), None, None
