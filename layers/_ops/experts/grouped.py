"""Grouped matrix products, in which each group of consecutive rows has a weight of its own."""

from __future__ import annotations

from dataclasses import dataclass

import torch
import torch.nn.functional as F

from fp8._casts import (
    PaddedGroups,
    Quantized,
    Stack,
    capability,
    converted,
    grouped_matmul,
    grouped_weight_gradient,
)

from ..._backends import Operand, Weight, as_quantized, data_of
from ..projection import Projection
from .rows import RowGroups

_ALIGNMENT = 16  # `F.grouped_mm` needs rows of a multiple of this many bytes
MOST_GROUPS = 1023  # the limit of torch's grouped kernels


@dataclass(kw_only=True)
class GroupedProjection(Projection):
    """A `Projection` whose weight is [groups, output features, input features], with no bias.

    An empty group's weight gets a gradient of zeros. In FP8, the groups must have been padded.
    """

    groups: RowGroups

    def _in_dtype(self, parts: Stack) -> Stack:
        return (converted(parts, self.dtype).contiguous(),)

    def _output(self, weight: Weight, bias: torch.Tensor | None, tokens: Operand) -> torch.Tensor:
        if isinstance(weight, Quantized):
            return grouped_matmul(as_quantized(tokens), weight, self._padded, is_forward=True)
        return self._multiply(data_of(tokens), weight[0].mT)

    def _input_gradient(self, weight: Weight, grad: Operand) -> torch.Tensor:
        if isinstance(weight, Quantized):
            return grouped_matmul(as_quantized(grad), weight, self._padded, is_forward=False)
        return self._multiply(data_of(grad), weight[0])

    def _weight_gradient(self, grad: Operand, tokens: Operand) -> torch.Tensor:
        if isinstance(tokens, Quantized):
            return grouped_weight_gradient(as_quantized(grad), tokens, self._padded)
        grad, sizes = data_of(grad), self.groups.sizes
        if self._has_kernel(tokens, grad.shape[1]):
            stack = F.grouped_mm(grad.t(), tokens, offs=self.groups.ends)
        else:
            stack = tokens.new_empty(len(sizes), grad.shape[1], tokens.shape[1])
            for group, rows in self.groups.with_rows():
                torch.mm(grad[rows].t(), tokens[rows], out=stack[group])
        if empty := [group for group, size in enumerate(sizes) if not size]:  # nothing wrote those
            indices = torch.tensor(empty, device="cpu").to(stack.device, non_blocking=True)
            stack.index_fill_(0, indices, 0)
        return stack

    @property
    def _padded(self) -> PaddedGroups:
        return PaddedGroups(self.groups.ends, self.groups.tiles)

    def _multiply(self, x: torch.Tensor, matrices: torch.Tensor) -> torch.Tensor:
        if self._has_kernel(x, matrices.shape[2]):
            return F.grouped_mm(x, matrices, offs=self.groups.ends)
        y = x.new_empty(len(x), matrices.shape[2])
        for group, rows in self.groups.with_rows():
            torch.mm(x[rows], matrices[group], out=y[rows])
        return y

    def _has_kernel(self, x: torch.Tensor, width: int) -> bool:
        """Whether `F.grouped_mm` computes all groups in one launch.

        For other inputs it would loop as well, after a wait for the sizes that we have.
        """
        is_aligned = all(size * x.itemsize % _ALIGNMENT == 0 for size in (x.shape[1], width))
        is_native = x.dtype == torch.bfloat16 and capability(x.device)[0] in (9, 10)
        return is_native and is_aligned and len(x) > 0 and len(self.groups.sizes) <= MOST_GROUPS
