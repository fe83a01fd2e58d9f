"""Keeping NCCL on the GPU that a rank has selected, where torch would guess another."""

import os
from typing import Any

import torch
import torch.distributed as dist

from .. import _torch_private
from .._errors import StateError
from .._peers import world_group


def device_arguments(backend: str, device: torch.device | None) -> dict[str, Any]:
    """What `init_process_group` or `new_group` needs for `backend` to run on `device`.

    Other back ends get no `device_id`: they follow their tensors, and it would make them connect
    before they have to.
    """
    return {"device_id": device} if _torch_private.guesses_device(backend) else {}


def check_world_device() -> None:
    """Refuse a world that the program started, if torch has guessed another GPU than it uses."""
    if "LOCAL_RANK" in os.environ or not _torch_private.guesses_device(dist.get_backend_config()):
        return
    if (selected := _torch_private.selected_gpu()) is None:
        return
    guessed = torch.device("cuda", dist.get_rank() % torch.cuda.device_count())
    if world_group().bound_device_id == guessed and selected != guessed:
        raise StateError(
            f"Rank {dist.get_rank()} has selected {selected}, but its world group runs on "
            f"{guessed}. Without device_id or LOCAL_RANK, this torch picks NCCL's GPU by the "
            "global rank. Pass device_id= to init_process_group(), or call init_distributed() "
            "in its place."
        )
