"""Running a command's ranks: in the job that a launcher started, or in processes started here.

Either way the ranks run under a `JobMonitor`, which prints the one message of a failed job.
"""

import importlib
import os
import signal
import socket
from collections.abc import Callable
from dataclasses import dataclass
from datetime import timedelta
from functools import partial
from multiprocessing.connection import Connection, wait

import torch
import torch.distributed as dist

import parallel_state as ps
from parallel_state._groups import device_arguments
from parallel_state._launch import job_size
from parallel_state._simulation import IS_SIMULATED

from ._job_monitor import JobMonitor, explain, show_cursor, stopping_on_signals
from ._processes import (
    Child,
    ChildDied,
    RankFailed,
    check_local_ranks,
    child_processes,
    temporary_folder,
)


@dataclass(frozen=True)
class Job:
    """What a command knows on each of its ranks."""

    context: ps.ParallelContext
    device: torch.device
    launcher: str


@dataclass(frozen=True)
class _JobRequest:
    """The arguments of `run_job`."""

    layout: ps.Layout
    worker: Callable[[Job], int]
    timeout_seconds: float
    cp_levels: list[int] | None

    def run(self, launcher: str, device: torch.device) -> int:
        """Build the groups in a world that is up, and run the worker."""
        context = ps.initialize_model_parallel(
            tensor_model_parallel_size=self.layout.tp,
            pipeline_model_parallel_size=self.layout.pp,
            virtual_pipeline_model_parallel_size=self.layout.vpp,
            context_parallel_size=self.layout.cp,
            hierarchical_context_parallel_sizes=self.cp_levels,
            expert_model_parallel_size=self.layout.ep,
            expert_tensor_parallel_size=self.layout.etp,
            order=self.layout.order,
            distributed_timeout_minutes=self.timeout_seconds / 60,
        )
        return self.worker(Job(context, device, launcher))


def launched_world_size() -> int | None:
    """The size of the job that this process is a rank of, if a launcher started it."""
    return job_size(os.environ)


def run_job(
    layout: ps.Layout,
    worker: Callable[[Job], int],
    timeout_seconds: float,
    cp_levels: list[int] | None = None,
) -> int:
    """Run `worker` on every rank of `layout`, with its groups built. Returns the highest status."""
    request = _JobRequest(layout, worker, timeout_seconds, cp_levels)
    if launched_world_size() is None:
        return _launch_local_ranks(request)
    minutes = timeout_seconds / 60
    monitor = JobMonitor(ps.detect_launch(), timeout_seconds)
    with stopping_on_signals(monitor):
        launch = ps.init_distributed(timeout_minutes=minutes, join_timeout_minutes=minutes)
        work = partial(request.run, launch.launcher, torch.device(launch.device or "cpu"))
        status = work() if IS_SIMULATED else monitor.run(work, launch.master_addr)
    ps.destroy_model_parallel()
    dist.destroy_process_group()
    return status


def _launch_local_ranks(request: _JobRequest) -> int:
    """Act as the launcher of a job on this machine, and return the job's exit status."""
    check_local_ranks(request.layout.world_size)
    for module in ("torch._dynamo", "torch.distributed.pipelining"):  # optimisers import the first
        importlib.import_module(module)
    with temporary_folder("parallel-state-") as folder:
        main = partial(_local_rank_main, request, str(folder / "store"))
        try:
            with child_processes(range(request.layout.world_size), main) as ranks:
                return _wait_for_exit_status(ranks)
        finally:
            show_cursor()


def _wait_for_exit_status(ranks: list[Child]) -> int:
    """Wait until a rank sends the job's status, or dies. Only a parent can tell what killed it."""
    signals: list[int] = []

    def forward_sigterm(number: int, _frame: object) -> None:
        signals.append(number)
        for child in ranks:  # they may want to save first
            child.process.terminate()

    signal.signal(signal.SIGTERM, forward_sigterm)
    ready = wait([child.connection for child in ranks])
    for child in ranks:  # all are read, since a death explains the others' errors
        if child.connection not in ready:
            continue
        try:
            outcome = child.receive()
        except ChildDied as cause:
            if signals:
                raise KeyboardInterrupt from None
            raise RankFailed(f"rank {child.rank} {cause}; the others were stopped.") from None
    if isinstance(outcome, Exception):
        raise outcome
    return outcome


def _local_rank_main(request: _JobRequest, store: str, rank: int, parent: Connection) -> int:
    world_size = request.layout.world_size
    try:
        loopback = next(name for _, name in socket.if_nameindex() if name.startswith("lo"))
        os.environ.update(GLOO_SOCKET_IFNAME=loopback, NCCL_SOCKET_IFNAME=loopback)
        torch.set_num_threads(max(1, torch.get_num_threads() // world_size))
        backend, device = "gloo", torch.device("cpu")
        if torch.cuda.device_count() >= world_size:
            backend, device = "nccl", torch.device("cuda", rank)
            torch.cuda.set_device(device)
        dist.init_process_group(
            backend,
            store=dist.FileStore(store, world_size),
            rank=rank,
            world_size=world_size,
            timeout=timedelta(seconds=request.timeout_seconds),
            **device_arguments(backend, device),
        )
        monitor = JobMonitor(ps.LaunchInfo("local", rank), request.timeout_seconds, parent)
        return monitor.run(partial(request.run, "local", device), "127.0.0.1")
    except Exception as error:  # before the monitor ran
        raise explain(f"rank {rank}", error) from None
