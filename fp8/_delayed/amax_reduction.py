"""The amax reduction: which ranks share amaxes, and the collectives that share them."""

from collections.abc import Iterable

import torch
import torch.distributed as dist

from parallel_state import AgreementError, ArgumentError, ParallelContext, current
from parallel_state._groups import Coordinates, state
from parallel_state._peers import Peers, world_group
from parallel_state._validation import listed, name_ranks

from .registry import process_registry

Group = dist.ProcessGroup | None  # None: this process alone
_UNMANAGED = "The update of FP8 scales without an Fp8Manager"


def runs_alone(*layers: Coordinates) -> bool:
    """Whether the layers are a one-process reference: with no group, and inside `use(None)`."""
    return state.is_hidden and not any(one.context or one.has_own_group for one in layers)


def amax_group(
    context: ParallelContext | None,
    given: Group,
    axes: Iterable[str | None] = (),
    *,
    is_alone: bool,
) -> Group:
    """The amax group of layers split along `axes`: `given`, once checked, or else the default."""
    context = context or current()
    if given is not None:
        if context is not None:
            _check_once(given, context, frozenset(filter(None, axes)))
        group = given
    elif is_alone:
        return None
    elif context is not None and context.layout.world_size > context.layout.pp:
        group = context.group("amax")
    elif context is None and dist.is_initialized():
        group = world_group()
    else:
        return None
    return group if group.size() > 1 else None


def check_is_group(given: object) -> None:
    """Refuse an `amax_reduction_group` such as the number that `new_group` gives a non-member."""
    if given is not None and not isinstance(given, dist.ProcessGroup):
        raise ArgumentError(
            f"amax_reduction_group={given!r} is not a process group that this rank is in. Pass "
            "one, or leave it out."
        )


def _check_once(group: dist.ProcessGroup, context: ParallelContext, axes: frozenset[str]) -> None:
    """Check a user's group only once: every layer's call asks, and the cost grows with a stage."""
    checked = process_registry.checked_groups.setdefault(context, set())
    if (group.group_name, axes) not in checked:
        _check_members(set(dist.get_process_group_ranks(group)), context, sorted(axes))
        checked.add((group.group_name, axes))


def _check_members(members: set[int], context: ParallelContext, axes: Iterable[str]) -> None:
    fix = "Leave the group out, or pass get_amax_reduction_group(with_context_parallel=True)."
    for axis in axes:
        if absent := set(context.members(axis)) - members:
            raise ArgumentError(
                f"The amax reduction group ({name_ranks(members)}) omits {name_ranks(absent)}, "
                f"with which this layer is split along {axis}, so one tensor would get several "
                f"scales. {fix}"
            )
    if beyond := members - set(context.members("amax")):
        raise ArgumentError(
            f"The amax reduction group ({name_ranks(members)}) reaches beyond this pipeline stage, "
            f"to {name_ranks(beyond)}, where other layers run. {fix}"
        )


def reduce_max(values: torch.Tensor, group: Group, call: str = _UNMANAGED) -> torch.Tensor:
    """All-reduce `values` with MAX, perhaps in place. A hang is reported as one in `call`."""
    if group is None:
        return values
    peers = Peers.of(group)
    with peers.step_call(call):
        return peers.all_reduce(values, dist.ReduceOp.MAX)


def require_same_layers(direction: str, layers: list[str], group: Group) -> None:
    """Raise unless all of `group` is about to reduce these layers' amaxes. The host waits."""
    if group is None:
        return
    fix = "Use an fp8.Fp8Manager, which gives every layer a fixed slot."
    peers = Peers.of(group)
    try:
        with peers.step_call(_UNMANAGED):
            ran_the_same = peers.all_equal(repr((direction, layers)))
    except RuntimeError as error:
        who = f"\n{error}" if isinstance(error, AgreementError) else ""
        raise AgreementError(
            f"Not every rank of the amax group came to update its {direction} FP8 scales. Without "
            "a manager, all must enter the same autocast regions and run the same backward passes. "
            f"{fix}{who}"
        ) from error
    if not ran_the_same:
        shown = listed(layers, most=8)
        raise AgreementError(
            "The ranks of the amax group ran different FP8 layers, so their amaxes cannot be "
            f"matched up. The {direction} pass of rank {dist.get_rank()} ran {shown or 'none'}. "
            f"{fix}"
        )
