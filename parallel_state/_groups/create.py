"""Making a context: plan, agree, then build."""

import dataclasses
import hashlib
from collections.abc import Sequence
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from .. import _torch_private
from .._errors import LayoutError, NotInitializedError
from .._launch import mpi
from .._peers import Proposal, RollCall, world_log
from .._topology import Layout, Options, RoleTable, replaced_megatron_release, require_served_by
from .._validation import one_of, ranges, whole_number
from .communicators import NAMES_PER_RANK, Communicators, can_build_alone
from .context import ParallelContext
from .device import check_world_device
from .tuning import Tunings

OPTIONS = [field.name for field in dataclasses.fields(Options) if not field.name.startswith("_")]
LAYOUT_ARGUMENTS = {
    "tp": "tensor_model_parallel_size",
    "pp": "pipeline_model_parallel_size",
    "vpp": "virtual_pipeline_model_parallel_size",
    "cp": "context_parallel_size",
    "ep": "expert_model_parallel_size",
    "etp": "expert_tensor_parallel_size",
    "order": "order",
    "gtp": "gtp_remat_size",
    "egtp": "expert_gtp_remat_size",
    "gtp_sequence_shards": "gtp_remat_num_sequence_shards",
}
# Each part of the world that builds groups alone has this many names, beyond any counter's reach.
_NAMES_PER_PART = 10**32
# Options that may differ between ranks, or whose effect is compared instead of their value.
_NOT_COMPARED = {
    "use_fp8",
    "nccl_communicator_config_path",
    "get_embedding_ranks",
    "get_position_embedding_ranks",
}


def require_world(purpose: str) -> None:
    if not dist.is_initialized():
        raise NotInitializedError(
            f"{purpose} needs torch.distributed, which is not initialized. "
            "Call init_distributed() or torch.distributed.init_process_group() first."
        )


def create(
    purpose: str,
    sizes: dict[str, Any],
    ranks: Sequence[int] | None,
    given: dict[str, Any],
    *,
    members_only: bool = False,
) -> ParallelContext | None:
    """A new context, or None on a rank that is not among `ranks`.

    Args:
        purpose: The public function that was called, for messages.
        sizes: Keywords of `Layout`.
        ranks: The layout's global ranks. None is all.
        given: Keywords of `Options`.
        members_only: Only the `ranks`, which are consecutive, take part.
    """
    require_world(purpose)
    global_rank = dist.get_rank()
    world_size = dist.get_world_size()
    part = ranks if members_only else None
    if part is not None and global_rank not in part:
        return None
    settings = _settings(sizes, ranks, given)
    timeout = Options().timeout
    try:
        for name in given.keys() - vars(Options()).keys():
            one_of("option", name, OPTIONS)
        options = Options(**given)
        timeout = options.timeout
        layout = Layout(**{"world_size": world_size, **sizes})
        options.check(layout)
        if release := replaced_megatron_release():
            require_served_by(release, layout, options)
        table = RoleTable(layout, options, _members(layout, ranks, world_size))
        rank = table.members.index(global_rank) if global_rank in table.members else None
        tunings = Tunings(options, table)
        settings |= tunings.settings()
        communicators = Communicators(table, options, rank, tunings)
        communicators.check_tunings()
        check_world_device()
        if options._init_mpi_proc_group and not dist.is_mpi_available():
            mpi.require("init_mpi_proc_group=True")
        for name in ("embedding", "position_embedding"):
            chosen = table.divide(table.roles[name], layout.ranks(0, "pp"))
            settings[f"get_{name}_ranks"] = str(chosen)
        numbers = {"held": communicators.most_needed()}
    except Exception as failure:
        # Take the failure to the roll call, or the other ranks would wait for this one in vain.
        _agree(purpose, Proposal(settings, {}, failure), timeout, part)
        raise

    if part is None:
        numbers["name"] = _torch_private.group_counter() or 0
    proposal = Proposal(settings, numbers, seed=torch.initial_seed(), seed_from=table.members[0])
    agreed = _agree(purpose, proposal, timeout, part)
    if options._init_mpi_proc_group and not dist.is_mpi_available():
        mpi.world("init_mpi_proc_group=True", global_rank, world_size, timeout)
    communicators.build(agreed["name"], agreed["held"], with_all_ranks=part is None)
    return None if rank is None else ParallelContext(communicators, rank, seed=agreed["seed"])


def _agree(
    purpose: str, proposal: Proposal, timeout: timedelta, part: Sequence[int] | None
) -> dict[str, int]:
    """Meet the world, or only its `part`. Gives the numbers, with the first "name" for groups."""
    world_size = dist.get_world_size()
    ranks = range(world_size) if part is None else part
    scope = f"world of {world_size}" if part is None else f"ranks {part[0]}-{part[-1]}"
    roll_call = RollCall(world_log(), ranks, scope, purpose, on_failure="built no group")
    if dist.get_backend() == "fake":  # no other rank exists
        agreed = {**proposal.numbers, "seed": proposal.seed}
    else:
        agreed = roll_call.hold(proposal, timeout)
    # A new world group restarts torch's counter, but its store may still hold the old groups'
    # addresses.
    unused = roll_call.call.number * NAMES_PER_RANK * world_size
    if part is not None:
        unused += (part[0] * world_size + len(part)) * _NAMES_PER_PART
    return {**agreed, "name": max(agreed.get("name", 0), unused)}


def _settings(
    sizes: dict[str, Any], ranks: Sequence[int] | None, given: dict[str, Any]
) -> dict[str, str]:
    """What all ranks must have in common, as text. It cannot fail, whatever the arguments are."""
    values = {"world_size": dist.get_world_size(), **sizes}
    if values["etp"] == values["tp"]:
        values["etp"] = None  # the default, so that a wrong tp is reported once
    named = {_label(field): value for field, value in values.items()}
    named |= {
        name: value
        for name, value in {**vars(Options()), **given}.items()
        if name not in _NOT_COMPARED
    }
    settings = {name.lstrip("_"): _text(value) for name, value in named.items()}
    settings["ranks"] = _describe_ranks(range(dist.get_world_size()) if ranks is None else ranks)
    settings["builds only its own groups (see TORCH_DIST_INIT_BARRIER)"] = str(can_build_alone())
    return settings


def _label(field: str) -> str:
    argument = LAYOUT_ARGUMENTS.get(field, field)
    return field if argument == field else f"{argument} ({field})"


def _text(value: object) -> str:
    """Equal text for values that mean the same, such as 30 and 30.0, or a list and a tuple."""
    if isinstance(value, set | frozenset):  # their order differs between processes
        return _text(sorted(value, key=str))
    if isinstance(value, list | tuple):
        return f"[{', '.join(map(_text, value))}]"
    if isinstance(value, float) and value.is_integer():
        return str(int(value))
    return str(value)


def _describe_ranks(ranks: Sequence[int]) -> str:
    if ranks == range(dist.get_world_size()) or ranks == list(range(dist.get_world_size())):
        return "all"
    text = ranges(ranks) if all(isinstance(rank, int) for rank in ranks) else str(ranks)
    # A long list is cut short, so a digest stands for the rest.
    if "more" not in text:
        return text
    digest = hashlib.blake2b(str(ranks).encode(), digest_size=4).hexdigest()
    return f"{text} (#{digest})"


def _members(layout: Layout, ranks: Sequence[int] | None, world_size: int) -> Sequence[int]:
    members: Sequence[int] = range(world_size)
    if ranks is not None:
        members = tuple(whole_number("ranks", rank, 0, LayoutError) for rank in ranks)
        if list(members) != sorted(set(members)) or any(rank >= world_size for rank in members):
            raise LayoutError(
                f"ranks={ranks} is not valid. List distinct ranks below {world_size}, ascending."
            )
    if len(members) != layout.world_size:
        raise LayoutError(
            f"The layout has world_size={layout.world_size}, but it was given {len(members)} "
            f"ranks. Pass ranks= with exactly {layout.world_size} of them, or change the layout."
        )
    return members
