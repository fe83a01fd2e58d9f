"""Which ranks share amaxes, and the collectives that share them."""

import hashlib
from collections.abc import Iterable

import torch
import torch.distributed as dist

from parallel_state._collectives import collective_device
from parallel_state._context import ParallelContext
from parallel_state._current import current
from parallel_state._errors import AgreementError, ArgumentError
from parallel_state._text import name_ranks

Group = dist.ProcessGroup | None  # None: this process alone


def amax_group(
    context: ParallelContext | None, given: Group, axes: Iterable[str | None] = ()
) -> Group:
    """The group for layers that are split along `axes`: `given` if it is sound, or the default."""
    context = context or current()
    if given is None and context is not None:
        given = context.group("amax") if context.layout.world_size > context.layout.pp else None
    elif given is None:
        given = dist.group.WORLD if dist.is_initialized() else None
    elif context is not None:
        _check_members(set(dist.get_process_group_ranks(given)), context, axes)
    return given if given is not None and given.size() > 1 else None


def _check_members(members: set[int], context: ParallelContext, axes: Iterable[str | None]) -> None:
    fix = "Leave the group out, or pass get_amax_reduction_group(with_context_parallel=True)."
    for axis in filter(None, axes):
        if absent := set(context._members[axis]) - members:
            raise ArgumentError(
                f"The amax reduction group ({name_ranks(members)}) omits {name_ranks(absent)}, "
                f"with which this layer is split along {axis}, so one tensor would get several "
                f"scales. {fix}"
            )
    if strangers := members - set(context._members["amax"]):
        raise ArgumentError(
            f"The amax reduction group ({name_ranks(members)}) reaches beyond this pipeline stage, "
            f"to {name_ranks(strangers)}, where other layers run. {fix}"
        )


def reduce_max(values: torch.Tensor, group: Group) -> torch.Tensor:
    """The largest of each element over `group`. May overwrite `values`."""
    if group is None:
        return values
    wire = values if values.is_cuda else values.to(collective_device(group))
    dist.all_reduce(wire, dist.ReduceOp.MAX, group)
    return wire.to(values.device)


def require_same_layers(direction: str, layers: list[str], group: Group) -> None:
    """Make sure that all of `group` is about to reduce the same layers' amaxes.

    Waits for the host.
    """
    if group is None:
        return
    fix = "Use an fp8.Fp8Manager, which gives every layer a fixed slot."
    digest = int.from_bytes(
        hashlib.blake2b(repr((direction, layers)).encode(), digest_size=7).digest(), "big"
    )
    try:
        highest, negated_lowest = reduce_max(
            torch.tensor([digest, -digest], device="cpu"), group
        ).tolist()
    except RuntimeError as error:
        raise AgreementError(
            f"Not every rank of the amax group came to update its {direction} FP8 scales. Without "
            "a manager, all must enter the same autocast regions and run the same backward passes. "
            f"{fix}"
        ) from error
    if highest != -negated_lowest:
        shown = ", ".join(layers[:8]) + (f" and {len(layers) - 8} more" if len(layers) > 8 else "")
        raise AgreementError(
            "The ranks of the amax group ran different FP8 layers, so their amaxes cannot be "
            f"matched up. The {direction} pass of rank {dist.get_rank()} ran {shown or 'none'}. "
            f"{fix}"
        )
