"""What the accessors share."""

from typing import Literal, overload

import torch.distributed as dist

from .._current import current, is_lone_process, require, state
from .._errors import StateError
from .._text import whole_number


@overload
def group(name: str, check_initialized: Literal[True] = True) -> dist.ProcessGroup: ...
@overload
def group(name: str, check_initialized: bool) -> dist.ProcessGroup | None: ...
def group(name: str, check_initialized: bool = True) -> dist.ProcessGroup | None:
    context = state.context
    found = None if context is None else context._communicators.by_role.get(name)
    if found is None and check_initialized:
        return require(f"{name!r} group").group(name)
    return found


def members(name: str) -> tuple[int, ...]:
    """The global ranks of this rank's group `name`."""
    return state.members.get(name) or (lone_value(0, f"{name!r} group"),)


def is_member(name: str) -> bool:
    return name in state.members


def lone_value(value: int, what: str) -> int:
    """`value` in a lone process.

    Among other ranks it would be silently wrong, so there it is an error.
    """
    if not is_lone_process():
        require(what)
    return value


def override(table: Literal["sizes", "ranks"], value: int | None, *names: str) -> None:
    """Make the accessors report `value`.

    None brings back the real group's, or None where no group is meant.
    """
    context, is_size = current(), table == "sizes"
    entries = state.sizes if is_size else state.ranks
    for name in names:
        if value is not None:
            entries[name] = whole_number("world_size" if is_size else "rank", value, int(is_size))
        elif context is not None and name in context._members:
            entries[name] = context._true_position()[0 if is_size else 1][name]
        else:
            entries.pop(name, None)


def data_parallel_role(with_context_parallel: bool, partial_data_parallel: bool) -> str:
    if not partial_data_parallel:
        return "dp_cp" if with_context_parallel else "dp"
    if not with_context_parallel:
        raise StateError(
            "partial_data_parallel=True asks for one optimizer instance's share of DP x CP. "
            "Pass with_context_parallel=True as well."
        )
    return "intra_dp_cp"
