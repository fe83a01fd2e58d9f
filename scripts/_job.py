"""Joining the job that a launcher started, or starting one."""

import os
from collections.abc import Callable
from dataclasses import dataclass
from datetime import timedelta
from functools import partial

import torch
import torch.distributed as dist

import parallel_state as ps

from ._local import run_local_ranks


@dataclass(frozen=True)
class Job:
    """What a command knows on each of its ranks."""

    context: ps.ParallelContext
    device: torch.device
    launcher: str


def launched_world_size() -> int | None:
    """The size of the job that this process is a rank of, if a launcher started it."""
    return int(os.environ["WORLD_SIZE"]) if "RANK" in os.environ and "WORLD_SIZE" in os.environ else None


def run_job(layout: ps.Layout, worker: Callable[[Job], int], timeout_seconds: float) -> int:
    """Run `worker` on every rank of `layout`, with its groups built."""
    timeout = timedelta(seconds=timeout_seconds)
    if launched_world_size() is None:
        return run_local_ranks(layout.world_size, partial(_in_context, layout, worker, timeout, "local"), timeout)
    device = torch.device("cpu")
    if torch.cuda.is_available():
        device = torch.device("cuda", int(os.environ["LOCAL_RANK"]))
        torch.cuda.set_device(device)
    dist.init_process_group("nccl" if device.type == "cuda" else "gloo", timeout=timeout)
    status = _in_context(layout, worker, timeout, "torchrun", device)
    dist.barrier()
    ps.destroy_model_parallel()
    dist.destroy_process_group()
    return status


def _in_context(
    layout: ps.Layout, worker: Callable[[Job], int], timeout: timedelta, launcher: str, device: torch.device
) -> int:
    context = ps.initialize_model_parallel(
        layout.tp,
        layout.pp,
        layout.vpp,
        context_parallel_size=layout.cp,
        expert_model_parallel_size=layout.ep,
        expert_tensor_parallel_size=layout.etp,
        order=layout.order,
        distributed_timeout_minutes=timeout / timedelta(minutes=1),
    )
    return worker(Job(context, device, launcher))
