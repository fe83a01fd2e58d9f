"""Joining the job that a launcher started, or starting one."""

import os
from collections.abc import Callable
from dataclasses import dataclass
from datetime import timedelta
from functools import partial

import torch
import torch.distributed as dist

import parallel_state as ps
from parallel_state._launch import job_size
from parallel_state._simulation import IS_SIMULATED

from ._local import run_local_ranks
from ._watch import CommandWatch, stopping_on_signals


@dataclass(frozen=True)
class Job:
    """What a command knows on each of its ranks."""

    context: ps.ParallelContext
    device: torch.device
    launcher: str


def launched_world_size() -> int | None:
    """The size of the job that this process is a rank of, if a launcher started it."""
    return job_size(os.environ)


def run_job(
    layout: ps.Layout,
    worker: Callable[[Job], int],
    timeout_seconds: float,
    cp_levels: list[int] | None = None,
) -> int:
    """Run `worker` on every rank of `layout`, with its groups built."""
    timeout = timedelta(seconds=timeout_seconds)
    if launched_world_size() is None:
        work = partial(_in_context, layout, cp_levels, worker, timeout, "local")
        return run_local_ranks(layout.world_size, work, timeout)
    minutes = timeout / timedelta(minutes=1)
    watch = CommandWatch(ps.detect_launch(), timeout_seconds)
    with stopping_on_signals(watch):
        launch = ps.init_distributed(timeout_minutes=minutes, join_timeout_minutes=minutes)
        device = torch.device(launch.device or "cpu")
        work = partial(_in_context, layout, cp_levels, worker, timeout, launch.launcher, device)
        status = work() if IS_SIMULATED else watch.run(work, launch.master_addr)
    ps.destroy_model_parallel()
    dist.destroy_process_group()
    return status


def _in_context(
    layout: ps.Layout,
    cp_levels: list[int] | None,
    worker: Callable[[Job], int],
    timeout: timedelta,
    launcher: str,
    device: torch.device,
) -> int:
    context = ps.initialize_model_parallel(
        tensor_model_parallel_size=layout.tp,
        pipeline_model_parallel_size=layout.pp,
        virtual_pipeline_model_parallel_size=layout.vpp,
        context_parallel_size=layout.cp,
        hierarchical_context_parallel_sizes=cp_levels,
        expert_model_parallel_size=layout.ep,
        expert_tensor_parallel_size=layout.etp,
        order=layout.order,
        distributed_timeout_minutes=timeout / timedelta(minutes=1),
    )
    return worker(Job(context, device, launcher))
