"""The amax reduction: which ranks share amaxes, and the collectives that share them."""

from collections.abc import Iterable, Sequence

import torch
import torch.distributed as dist

from parallel_state import ArgumentError, ParallelContext, current
from parallel_state._groups import Coordinates, state
from parallel_state._peers import Peers, collective_device, world_group
from parallel_state._validation import name_ranks

from .registry import process_registry
from .scaling import NOT_RUN
from .state import COLUMNS_PER_PRODUCT, Fp8Meta

Group = dist.ProcessGroup | None  # None: this process alone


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
    """Check a user's amax group. The result is cached, as the check is slow on a large stage."""
    checked = process_registry.checked_groups.setdefault(context, set())
    if (group.group_name, axes) in checked:
        return
    members = set(dist.get_process_group_ranks(group))
    fix = "Leave the group out, or pass get_amax_reduction_group(with_context_parallel=True)."
    for axis in sorted(axes):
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
    checked.add((group.group_name, axes))


def reduce_max(values: torch.Tensor, group: Group, call: str) -> torch.Tensor:
    """All-reduce `values` with MAX, perhaps in place. A hang is reported as one in `call`."""
    if group is None:
        return values
    peers = Peers.of(group)
    with peers.step_call(call):
        return peers.all_reduce(values, dist.ReduceOp.MAX)


def share_amaxes(layers: Sequence[tuple[int, Fp8Meta | None]], group: dist.ProcessGroup) -> None:
    """Give all stages' copies of each tied layer their largest amaxes, so their scales stay equal.

    Args:
        layers: Each tied layer's number of products, and its state if this rank has a copy.
    """
    widths = [products * count for products, _ in layers for count in COLUMNS_PER_PRODUCT.values()]
    scalings = [
        None if meta is None else getattr(meta, direction)
        for _, meta in layers
        for direction in COLUMNS_PER_PRODUCT
    ]
    device = next((one.scale.device for one in scalings if one), collective_device(group))
    own = torch.full([sum(widths)], NOT_RUN, dtype=torch.float32, device=device)
    for scaling, amax in zip(scalings, own.split(widths), strict=True):
        if scaling is not None:
            amax.copy_(scaling.amax_history[0])
    largest = reduce_max(own, group, "GradientSync.finish()")
    for scaling, amax in zip(scalings, largest.split(widths), strict=True):
        if scaling is not None:
            scaling.amax_history[0] = amax
            # A copy may be idle while another is not, so only the shared amaxes say what ran.
            scaling.ran = False
    for _, meta in layers:
        if meta is not None:
            meta.has_unshared_amaxes = False
