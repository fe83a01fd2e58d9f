"""Megatron's differentiable collectives, for frameworks' own layers.

`group=None` is the current tensor-parallel group. In a lone process, and on a group of one, each
function returns its input.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.distributed as dist

from parallel_state._accessors.lookup import group as _group
from parallel_state._accessors.ranks import get_tensor_model_parallel_world_size as _tp_size
from parallel_state._errors import ArgumentError
from parallel_state._torch_private import function_result as _function_result

from ._ops import collectives as _collectives

__all__ = [
    "all_to_all",
    "copy_to_tensor_model_parallel_region",
    "gather_from_sequence_parallel_region",
    "gather_from_tensor_model_parallel_region",
    "reduce_from_tensor_model_parallel_region",
    "reduce_scatter_to_sequence_parallel_region",
    "scatter_to_sequence_parallel_region",
    "scatter_to_tensor_model_parallel_region",
]

_Group = dist.ProcessGroup | None
_Step = Callable[[torch.Tensor, dist.ProcessGroup], torch.Tensor]


def copy_to_tensor_model_parallel_region(
    input_: torch.Tensor, group: _Group = None
) -> torch.Tensor:
    """Pass a replicated tensor on; sum its gradient."""
    return _apply(input_, group, _keep, _sum)


def reduce_from_tensor_model_parallel_region(
    input_: torch.Tensor, group: _Group = None
) -> torch.Tensor:
    """Sum over the ranks; pass the gradient on."""
    return _apply(input_, group, _sum, _keep)


def scatter_to_tensor_model_parallel_region(
    input_: torch.Tensor, group: _Group = None
) -> torch.Tensor:
    """Keep this rank's part of the last dimension; gather the gradient."""
    return _apply(input_, group, _split_last, _gather_last)


def gather_from_tensor_model_parallel_region(
    input_: torch.Tensor, group: _Group = None
) -> torch.Tensor:
    """Gather along the last dimension; keep this rank's part of the gradient."""
    return _apply(input_, group, _gather_last, _split_last)


def scatter_to_sequence_parallel_region(input_: torch.Tensor, group: _Group = None) -> torch.Tensor:
    """Keep this rank's part of the first dimension; gather the gradient."""
    return _apply(input_, group, _collectives.own_part, _gather_first)


def reduce_scatter_to_sequence_parallel_region(
    input_: torch.Tensor, group: _Group = None
) -> torch.Tensor:
    """Sum, and keep this rank's part of the first dimension; gather the gradient."""
    return _apply(input_, group, _sum_and_split_first, _gather_first)


def gather_from_sequence_parallel_region(
    input_: torch.Tensor, tensor_parallel_output_grad: bool = True, group: _Group = None
) -> torch.Tensor:
    """Gather along the first dimension; split the gradient, summed if what follows is sharded."""
    backward = _sum_and_split_first if tensor_parallel_output_grad else _collectives.own_part
    return _apply(input_, group, _gather_first, backward)


def all_to_all(
    group: dist.ProcessGroup,
    input_: torch.Tensor,
    output_split_sizes_: Sequence[int] | None = None,
    input_split_sizes: Sequence[int] | None = None,
) -> torch.Tensor:
    """Send each rank its rows of `input_`, and return the gradient likewise."""
    if not isinstance(group, dist.ProcessGroup):
        raise ArgumentError(
            f"all_to_all() got group={group!r}. Pass a process group that this rank is in."
        )
    if (output_split_sizes_ is None) != (input_split_sizes is None):
        raise ArgumentError(
            "all_to_all() got only one of its two lists of sizes. Pass both, or neither."
        )
    if output_split_sizes_ is None or input_split_sizes is None:
        received = sent = [_collectives.part_size(input_, 0, group.size())] * group.size()
    else:
        received, sent = [int(n) for n in output_split_sizes_], [int(n) for n in input_split_sizes]
    if sum(sent) != input_.shape[0] or not len(sent) == len(received) == group.size():
        raise ArgumentError(
            f"all_to_all() cannot send {sent} of {input_.shape[0]} rows and receive {received}. "
            f"Give one size for each of the {group.size()} ranks, with the sizes sent adding up to "
            "the rows."
        )

    def exchange(x: torch.Tensor, incoming: list[int], outgoing: list[int]) -> torch.Tensor:
        result = x.new_empty(sum(incoming), *x.shape[1:])
        dist.all_to_all_single(result, x.contiguous(), incoming, outgoing, group)
        return result

    return _apply(
        input_,
        group,
        lambda x, _: exchange(x, received, sent),
        lambda x, _: exchange(x, sent, received),
    )


class _Paired(torch.autograd.Function):
    """One collective forward and its transpose backward."""

    @staticmethod
    def forward(
        ctx: Any, x: torch.Tensor, group: dist.ProcessGroup, forward: _Step, backward: _Step
    ) -> torch.Tensor:
        ctx.group, ctx.steps = group, (backward, forward)
        return _function_result(forward(x, group))

    @staticmethod
    def backward(ctx: Any, grad: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        if torch.is_grad_enabled():  # for a second derivative
            return _Paired.apply(grad, ctx.group, *ctx.steps), None, None, None
        return ctx.steps[0](grad, ctx.group), None, None, None


def _apply(x: torch.Tensor, group: _Group, forward: _Step, backward: _Step) -> torch.Tensor:
    if group is None and _tp_size() > 1:
        group = _group("tp")
    return x if group is None or group.size() == 1 else _Paired.apply(x, group, forward, backward)


def _keep(x: torch.Tensor, group: dist.ProcessGroup) -> torch.Tensor:
    return x.view_as(x)


def _sum(x: torch.Tensor, group: dist.ProcessGroup) -> torch.Tensor:
    return _collectives.all_reduce_(x.clone(memory_format=torch.contiguous_format), group).wait()


def _split_last(x: torch.Tensor, group: dist.ProcessGroup) -> torch.Tensor:
    return _collectives.own_part(x, group, x.dim() - 1)


def _gather_last(x: torch.Tensor, group: dist.ProcessGroup) -> torch.Tensor:
    return torch.cat(_gather_first(x.unsqueeze(0), group).unbind(), -1)


def _gather_first(x: torch.Tensor, group: dist.ProcessGroup) -> torch.Tensor:
    return _collectives.all_gather(x, group).wait()


def _sum_and_split_first(x: torch.Tensor, group: dist.ProcessGroup) -> torch.Tensor:
    return _collectives.reduce_scatter(x, group).wait()
