"""Megatron's differentiable collectives: each pairs one collective with its transpose."""

from collections.abc import Callable, Sequence

import torch
import torch.distributed as dist

from parallel_state import (
    ArgumentError,
    get_tensor_model_parallel_group,
    get_tensor_model_parallel_world_size,
)
from parallel_state._torch_private import AutogradContext, function_result, works_in_place
from parallel_state._waits import waiting

from . import collectives
from .shared_inputs import shared_input

_Group = dist.ProcessGroup | None
_Step = Callable[[torch.Tensor, dist.ProcessGroup], torch.Tensor]


def copy_to_tensor_model_parallel_region(
    input_: torch.Tensor, group: _Group = None
) -> torch.Tensor:
    """Pass a replicated tensor on; sum its gradient.

    It goes before a column-parallel product.

    Args:
        input_: The same on every rank.
        group: By default the current tensor-parallel group.
    """
    return _apply(input_, group, forward=_identity, backward=_all_reduce)


def reduce_from_tensor_model_parallel_region(
    input_: torch.Tensor, group: _Group = None
) -> torch.Tensor:
    """Sum over the ranks; pass the gradient on.

    It goes after a row-parallel product.

    Args:
        input_: This rank's term of the sum.
        group: By default the current tensor-parallel group.
    """
    return _apply(input_, group, forward=_all_reduce, backward=_identity)


def scatter_to_tensor_model_parallel_region(
    input_: torch.Tensor, group: _Group = None
) -> torch.Tensor:
    """Keep this rank's part of the last dimension; gather the gradient.

    Args:
        input_: The same on every rank.
        group: By default the current tensor-parallel group.
    """
    return _apply(input_, group, forward=_split_last, backward=_all_gather_last)


def gather_from_tensor_model_parallel_region(
    input_: torch.Tensor, group: _Group = None
) -> torch.Tensor:
    """Gather along the last dimension; keep this rank's part of the gradient.

    Args:
        input_: This rank's part of the features.
        group: By default the current tensor-parallel group.
    """
    return _apply(input_, group, forward=_all_gather_last, backward=_split_last)


def scatter_to_sequence_parallel_region(input_: torch.Tensor, group: _Group = None) -> torch.Tensor:
    """Keep this rank's part of the first dimension; gather the gradient.

    Args:
        input_: The whole sequence, the same on every rank.
        group: By default the current tensor-parallel group.
    """
    return _apply(input_, group, forward=collectives.own_part, backward=_all_gather_first)


def reduce_scatter_to_sequence_parallel_region(
    input_: torch.Tensor, group: _Group = None
) -> torch.Tensor:
    """Sum, and keep this rank's part of the first dimension; gather the gradient.

    Under sequence parallelism, it goes after a row-parallel product.

    Args:
        input_: This rank's term of the sum, for the whole sequence.
        group: By default the current tensor-parallel group.
    """
    return _apply(input_, group, forward=_reduce_scatter, backward=_all_gather_first)


def gather_from_sequence_parallel_region(
    input_: torch.Tensor, tensor_parallel_output_grad: bool = True, group: _Group = None
) -> torch.Tensor:
    """Gather along the first dimension; keep this rank's part of the gradient.

    Under sequence parallelism, it goes before a column-parallel product.

    Args:
        input_: This rank's part of the sequence.
        tensor_parallel_output_grad: What follows is sharded, so sum the gradient first.
        group: By default the current tensor-parallel group.
    """
    backward = _reduce_scatter if tensor_parallel_output_grad else collectives.own_part
    return _apply(input_, group, forward=_all_gather_first, backward=backward)


def all_to_all(
    group: dist.ProcessGroup,
    input_: torch.Tensor,
    output_split_sizes_: Sequence[int] | None = None,
    input_split_sizes: Sequence[int] | None = None,
) -> torch.Tensor:
    """Send each rank its rows of `input_`, and return the gradient likewise.

    Args:
        group: The ranks that exchange rows.
        input_: The rows for the first rank, then those for the second, and so on.
        output_split_sizes_: How many rows come from each rank. By default all parts are equal.
        input_split_sizes: How many go to each. Pass both lists, or neither.
    """
    if not isinstance(group, dist.ProcessGroup):
        raise ArgumentError(
            f"all_to_all() got group={group!r}. Pass a process group that this rank is in."
        )
    if (output_split_sizes_ is None) != (input_split_sizes is None):
        raise ArgumentError(
            "all_to_all() got only one of its two lists of sizes. Pass both, or neither."
        )
    if output_split_sizes_ is None or input_split_sizes is None:
        sent = [collectives.part_size(input_, 0, group.size())] * group.size()
        received = sent
    else:
        received = [int(n) for n in output_split_sizes_]
        sent = [int(n) for n in input_split_sizes]
    if sum(sent) != input_.shape[0] or not len(sent) == len(received) == group.size():
        raise ArgumentError(
            f"all_to_all() cannot send {sent} of {input_.shape[0]} rows and receive {received}. "
            f"Give one size for each of the {group.size()} ranks, with the sizes sent adding up to "
            "the rows."
        )

    def exchange(x: torch.Tensor, incoming: list[int], outgoing: list[int]) -> torch.Tensor:
        result = x.new_empty(sum(incoming), *x.shape[1:])
        with waiting("all_to_all", group):
            dist.all_to_all_single(result, x.contiguous(), incoming, outgoing, group)
        return result

    return _apply(
        input_,
        group,
        forward=lambda x, _: exchange(x, incoming=received, outgoing=sent),
        backward=lambda grad, _: exchange(grad, incoming=sent, outgoing=received),
    )


class _PairedCollective(torch.autograd.Function):
    """One collective forward and its transpose backward."""

    @staticmethod
    @works_in_place
    def forward(
        ctx: AutogradContext,
        x: torch.Tensor,
        group: dist.ProcessGroup,
        forward: _Step,
        backward: _Step,
    ) -> torch.Tensor:
        ctx.group = group
        ctx.steps = (backward, forward)
        return function_result(forward(x, group))

    @staticmethod
    def backward(ctx: AutogradContext, grad: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        if torch.is_grad_enabled():  # for a second derivative
            return _PairedCollective.apply(grad, ctx.group, *ctx.steps), None, None, None
        return ctx.steps[0](grad, ctx.group), None, None, None


def _apply(x: torch.Tensor, group: _Group, forward: _Step, backward: _Step) -> torch.Tensor:
    if group is None and get_tensor_model_parallel_world_size() > 1:
        group = get_tensor_model_parallel_group()
    if group is None or group.size() == 1:
        return x
    if forward is collectives.own_part:
        x = shared_input(x, group, "activations", "The sequence that is scattered")
    return _PairedCollective.apply(x, group, forward, backward)


def _identity(x: torch.Tensor, group: dist.ProcessGroup) -> torch.Tensor:
    return x.view_as(x)


def _all_reduce(x: torch.Tensor, group: dist.ProcessGroup) -> torch.Tensor:
    return collectives.all_reduce_(x.clone(memory_format=torch.contiguous_format), group).wait()


def _split_last(x: torch.Tensor, group: dist.ProcessGroup) -> torch.Tensor:
    return collectives.own_part(x, group, x.dim() - 1)


def _all_gather_last(x: torch.Tensor, group: dist.ProcessGroup) -> torch.Tensor:
    return torch.cat(_all_gather_first(x.unsqueeze(0), group).unbind(), -1)


def _all_gather_first(x: torch.Tensor, group: dist.ProcessGroup) -> torch.Tensor:
    return collectives.all_gather(x, group).wait()


def _reduce_scatter(x: torch.Tensor, group: dist.ProcessGroup) -> torch.Tensor:
    return collectives.reduce_scatter(x, group).wait()
