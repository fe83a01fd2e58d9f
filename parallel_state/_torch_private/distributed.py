"""The insides of `torch.distributed`: its tables of groups, its back ends, and renamed calls."""

import itertools
import re
import sys
from collections.abc import Collection, Iterator
from contextlib import contextmanager, suppress
from datetime import timedelta
from typing import Any, cast

import torch
import torch.distributed as dist

from .._errors import ParallelStateError

# Later releases renamed these two, and warn about the old names.
_ALL_GATHER = (
    "all_gather_single" if hasattr(dist, "all_gather_single") else "all_gather_into_tensor"
)
_REDUCE_SCATTER = (
    "reduce_scatter_single" if hasattr(dist, "reduce_scatter_single") else "reduce_scatter_tensor"
)
_OLDEST_SUSPENDABLE_NCCL = (2, 29, 7)
_GUESSING_CREATORS = ("_create_nccl2_process_group", "_create_nccl_lazy_process_group")
_UNUSED_TAG = 2**30
_MOMENT = timedelta(milliseconds=1)


def all_gather(
    whole: torch.Tensor, part: torch.Tensor, group: dist.ProcessGroup, async_op: bool
) -> dist.Work | None:
    """Join the ranks' parts along the first dimension of `whole`."""
    work = getattr(dist, _ALL_GATHER)(whole, part, group=group, async_op=async_op)
    return work if async_op else None  # some compilers give a tensor


def reduce_scatter(
    part: torch.Tensor, whole: torch.Tensor, group: dist.ProcessGroup, async_op: bool
) -> dist.Work | None:
    """Sum `whole` over the ranks, and leave this rank's rows in `part`."""
    work = getattr(dist, _REDUCE_SCATTER)(part, whole, group=group, async_op=async_op)
    return work if async_op else None


def is_communication_error(error: BaseException | None) -> bool:
    """Whether torch raised `error`, or its cause, because another rank did not answer."""
    if error is None or isinstance(error, ParallelStateError):
        return False
    # Gloo and the file store raise plain RuntimeErrors.
    has_sign = any(sign in str(error).lower() for sign in ("gloo", "wait timeout"))
    is_one = isinstance(error, dist.DistError) or (isinstance(error, RuntimeError) and has_sign)
    return is_one or is_communication_error(error.__cause__)


def close_connections(group: dist.ProcessGroup) -> None:
    """Close a Gloo group's connections for good, so that ranks that wait for this one fail now.

    Gloo cannot abort a group, but a receive that times out closes all of its connections.
    """
    for backend in backends_of(group):
        if backend.name() != "gloo":
            continue
        # Each network interface has connections of its own, and the tag chooses among them.
        tags = range(_UNUSED_TAG, _UNUSED_TAG + len(backend.options._devices))
        peers = [peer for peer in range(group.size()) if peer != group.rank()]
        for tag, peer in itertools.product(tags, peers):
            with suppress(RuntimeError):
                backend.recv([torch.empty(1, device="cpu")], peer, tag).wait(_MOMENT)


def group_counter() -> int | None:
    """The number from which torch will name its next group, or None if this torch hides it."""
    count = getattr(getattr(dist.distributed_c10d, "_world", None), "group_count", None)
    return count if isinstance(count, int) else None


def set_group_counter(count: int) -> None:
    dist.distributed_c10d._world.group_count = count


def group_named(name: str) -> dist.ProcessGroup:
    """The group with that `group_name`. A custom operator can take a name, but not a group."""
    return torch._C._distributed_c10d._resolve_process_group(cast(Any, name))


def live_groups() -> list[dist.ProcessGroup]:
    """Every process group that this rank holds, oldest first; none if this torch hides them."""
    return list(getattr(getattr(dist.distributed_c10d, "_world", None), "pg_names", ()))


def members_of(group: dist.ProcessGroup) -> Collection[int]:
    """The group's global ranks, in order, at a cost that does not grow with their number.

    `get_process_group_ranks` copies torch's table, and this is a view of it. The view stays valid
    after the group is destroyed.
    """
    tables = getattr(getattr(dist.distributed_c10d, "_world", None), "pg_group_ranks", {})
    return tables[group].keys() if group in tables else dist.get_process_group_ranks(group)


def backends_of(group: dist.ProcessGroup) -> list[Any]:
    """The group's back ends, one for each kind of device that it serves."""
    return [group._get_backend(device) for device in group._device_types]


def timeout_of(group: dist.ProcessGroup) -> timedelta:
    """How long the group's collectives may wait."""
    options = (getattr(backend, "options", None) for backend in backends_of(group))
    timeouts = [one._timeout for one in options if hasattr(one, "_timeout")]  # type: ignore[union-attr]
    return min(timeouts, default=dist.constants.default_pg_timeout)


@contextmanager
def unbound_world() -> Iterator[torch.device | None]:
    """Unbind the world group from its `device_id` within the block, and yield that device or None.

    While the world is bound, torch makes each new group by splitting its communicator. Every rank
    must join every split, and some releases miscount them for a group that is not NCCL's.
    """
    world: Any = dist.group.WORLD
    device = world.bound_device_id
    world.bound_device_id = None
    try:
        yield device
    finally:
        world.bound_device_id = device


def guesses_device(backend: str) -> bool:
    """Whether a group on `backend`, such as "cpu:gloo,cuda:nccl", needs a `device_id`.

    Without one, the NCCL back end of torch 2.16 ignores the current device. It connects at once,
    on the GPU of `LOCAL_RANK`, or else on the global rank modulo the number of GPUs.
    """
    c10d: Any = dist.distributed_c10d
    if not hasattr(c10d, "_nccl2_device"):
        return False
    for name in re.findall(r"nccl[\w-]*", backend):
        c10d.Backend._ensure_backend_registered(name)
        plugin = c10d.Backend._plugins.get(name.upper())
        if plugin is not None and plugin.creator_fn.__name__ in _GUESSING_CREATORS:
            return True
    return False


def selected_gpu() -> torch.device | None:
    """The current GPU, or None if this process has neither selected nor used it."""
    if not torch.cuda.is_initialized():
        return None
    index = torch.cuda.current_device()
    is_selected = index != 0 or cast(Any, torch._C)._cuda_hasPrimaryContext(index)
    return torch.device("cuda", index) if is_selected else None


def set_options_timeout(options: object, timeout: object) -> None:
    """Put a group's timeout in its back end's options. Torch warns if the two differ."""
    if hasattr(options, "_timeout"):
        options._timeout = timeout


def suspendable_backend(group: dist.ProcessGroup) -> Any:
    """The NCCL back end of `group`, if both torch and NCCL can free its memory in place."""
    if "nccl" not in dist.get_backend_config(group) or not hasattr(group, "_get_backend"):
        return None
    backend: Any = group._get_backend(torch.device("cuda"))
    if not hasattr(backend, "suspend") or not hasattr(backend, "get_runtime_nccl_version"):
        return None
    version = min(backend.get_build_nccl_version(), backend.get_runtime_nccl_version())
    return backend if version >= _OLDEST_SUSPENDABLE_NCCL else None


def forget_device_meshes() -> None:
    """Clear DTensor's caches, which would give a new mesh the groups of an equal, dead one."""
    if "torch.distributed.tensor" in sys.modules:
        from torch.distributed.tensor import debug

        getattr(debug, "_clear_sharding_prop_cache", lambda: None)()
