"""The look-ups and overrides in the current context's tables that the accessors share."""

from typing import Literal, overload

import torch
import torch.distributed as dist

from .._errors import NotInitializedError, StateError
from .._groups import current, is_lone_process, numbered, require, state
from .._log import log_once
from .._validation import whole_number

#: What Megatron's overrides of the data-parallel rank and size apply to.
DATA_PARALLEL_ROLES = tuple(
    f"{instance}{role}{gtp}"
    for instance in ("", "intra_")
    for role in ("dp", "dp_cp")
    for gtp in ("", "_no_gtp")
)


@overload
def group(name: str, check_initialized: Literal[True] = True) -> dist.ProcessGroup: ...
@overload
def group(name: str, check_initialized: bool) -> dist.ProcessGroup | None: ...
def group(name: str, check_initialized: bool = True) -> dist.ProcessGroup | None:
    found = state.groups.get(name)
    if found is None and check_initialized:
        return require(f"{name!r} group").group(name)
    return found


def members(name: str) -> tuple[int, ...]:
    """The global ranks of this rank's group `name`."""
    return state.members.get(name) or (lone_value(0, f"{name!r} group"),)


def by_size(stem: str) -> dict[int, dist.ProcessGroup]:
    """This rank's groups whose names are `stem` and a size."""
    return numbered(state.groups, stem)


def is_member(name: str) -> bool:
    return name in state.members


def lone_value(value: int, what: str) -> int:
    """An accessor's default `value`, in a lone process. Among other ranks it would be wrong."""
    if not is_lone_process():
        require(what)
    elif state.is_child_of_a_rank and current() is None:
        raise NotInitializedError(
            f"The {what} is not initialized: one of several ranks spawned this process, and it has "
            "no context. Pass it the value. If it is a job of its own, set "
            "PARALLEL_STATE_LAUNCHER=local in it."
        )
    elif not torch.compiler.is_compiling() and current() is None:
        log_once("This process is alone and has no context: the accessors give size 1 and rank 0.")
    return value


def override(table: Literal["sizes", "ranks"], value: int | None, *names: str) -> None:
    """Make the accessors report `value`. None brings back the real group's, if there is one."""
    entries = getattr(state, table)
    if value is not None:
        argument, least = ("world_size", 1) if table == "sizes" else ("rank", 0)
        entries.update(dict.fromkeys(names, whole_number(argument, value, least)))
        return
    real = real_values(table)
    for name in names:
        if name in real:
            entries[name] = real[name]
        else:
            entries.pop(name, None)


def real_values(table: Literal["sizes", "ranks"]) -> dict[str, int]:
    """The sizes of the current context's groups or this rank's places, whatever was set."""
    context = current()
    if context is None:
        return {}
    if table == "sizes":
        return {role: context.size(role) for role in context.roles}
    return {role: context.members(role).index(context.global_rank) for role in context.roles}


def data_parallel_role(
    with_context_parallel: bool, partial_data_parallel: bool, with_gtp_remat: bool = True
) -> str:
    if partial_data_parallel and not with_context_parallel:
        raise StateError(
            "partial_data_parallel=True asks for one optimizer instance's share of DP x CP. "
            "Pass with_context_parallel=True as well."
        )
    role = "dp_cp" if with_context_parallel else "dp"
    return variant(role, partial_data_parallel, with_gtp_remat)


def variant(role: str, in_one_instance: bool, with_gtp: bool = True) -> str:
    """The name of a data-parallel `role` within one optimiser instance, or less the GTP axis."""
    if in_one_instance:
        role = f"intra_{role}"
    return role if with_gtp else f"{role}_no_gtp"
