"""Starting `torch.distributed` under any launcher."""

import os
import socket
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from datetime import timedelta
from typing import Any, cast
from weakref import WeakKeyDictionary

import torch
import torch.distributed as dist

from .._errors import AgreementError, ArgumentError, LaunchError, ParallelStateError, StateError
from .._groups import (
    BLOCK_VARIABLE,
    check_environment,
    device_arguments,
    ib_block,
    nccl_options,
    network_tuning,
)
from .._log import log_once, logger
from .._peers import (
    CallLog,
    Proposal,
    RollCall,
    collective_device,
    missing_ranks,
    start_world_log,
    world_group,
)
from .._simulation import IS_SIMULATED
from .._topology import minutes
from .._validation import suggest
from .conflicts import describe_conflict
from .detect import LaunchInfo, detect_launch, step_hosts
from .rendezvous import Deadline, Rendezvous
from .sockets import is_loopback, raise_open_files_limit

_LEAST_WAIT_SECONDS = 1.0

# Connections to the job's store, by launch. Each outlives a world, so that another can follow.
_connections: dict[LaunchInfo, Rendezvous] = {}
_launches: WeakKeyDictionary[dist.ProcessGroup, LaunchInfo] = WeakKeyDictionary()  # by world


def init_distributed(
    backend: str | None = None,
    *,
    timeout_minutes: float = 30,
    join_timeout_minutes: float = 5,
    bind_device: bool = False,
) -> LaunchInfo:
    """Join the job that torchrun, srun or mpirun started, and select this rank's GPU.

    With no launcher it makes a world of one. If `torch.distributed` is up already, this only
    describes it. After `destroy_process_group()` or a restart by torchrun, call it as before: each
    world uses a fresh part of the store.

    Rank 0 holds a socket for every other rank, so this raises the soft limit on open files to the
    hard one. If it has started MPI, an uncaught exception aborts the job, which would otherwise
    wait in `MPI_Finalize`.

    Example:
        launch = init_distributed()
        print(launch)  # each value, and why it was chosen
        model.to(launch.device)

    Args:
        backend: By default "nccl" with a GPU and "gloo" without.
        timeout_minutes: Bounds every collective on the world group.
        join_timeout_minutes: Bounds the wait for the other ranks. Those that stay away are named.
        bind_device: Pass `device_id` to torch, so that NCCL connects the world group at once,
            and splits the groups that you make from it. Ours are built as quickly either way.
            The NCCL back end of torch 2.16 connects every group at once, and would guess its GPU,
            so there the world and our groups are always bound to this rank's.

    Returns:
        This process's rank, device and back end, each with the reason for it.

    Raises:
        LaunchError: The launcher's variables make no sense, or rank 0 cannot be reached.
        AgreementError: A rank does not arrive, has other settings, or shares a GPU under NCCL.
    """
    timeout = minutes("timeout_minutes", timeout_minutes)
    deadline = Deadline(minutes("join_timeout_minutes", join_timeout_minutes))
    if dist.is_initialized():
        return _existing_world(backend)
    raise_open_files_limit()
    info = _with_backend(_with_device(detect_launch()), backend)
    device = torch.device(cast(str, info.device))
    if device.type == "cuda":
        torch.cuda.set_device(device)
    arguments = {}
    try:
        arguments = _world_arguments(info, timeout, bind_device)
        failure = None
    except ArgumentError as error:
        # Taken to the roll call, or the other ranks would wait for this one in vain.
        failure = error

    if info.world_size > 1 and not IS_SIMULATED:
        settings = {
            "world_size": str(info.world_size),
            "backend": str(info.backend),
            "bind_device": str(bind_device),
            BLOCK_VARIABLE: os.environ.get(BLOCK_VARIABLE) or "unset",
        }
        proposal = Proposal(settings, failure=failure, gpu=_exclusive_gpu(info))
        with _naming_other_launchers():
            info, store = _rendezvous(info, proposal, deadline)
    elif failure:
        raise failure
    elif info.world_size > 1:  # a dry run adapts torch's rendezvous to the ranks that it runs
        store, _, _ = next(dist.rendezvous("env://", info.rank, info.world_size))
    else:
        store = dist.HashStore()
    store.set_timeout(timeout)
    with _explaining_gloo(info):
        dist.init_process_group(
            info.backend,
            timeout=timeout,
            world_size=info.world_size,
            rank=info.rank,
            store=store,
            **arguments,
        )
    start_world_log()
    _launches[world_group()] = info
    logger.info(_summary(info))
    return info


def master_address() -> str | None:
    """The host of rank 0 in the world that is up, if that is known."""
    info = _launches.get(world_group())
    return info.master_addr if info else os.environ.get("MASTER_ADDR")


def _rendezvous(
    info: LaunchInfo, proposal: Proposal, deadline: Deadline
) -> tuple[LaunchInfo, dist.Store]:
    """Hold a roll call in the job's store. Returns `info` with the address, and the store."""
    detected = detect_launch()
    if detected not in _connections:
        _connections[detected] = Rendezvous(detected, deadline)
    rendezvous = _connections[detected]
    try:
        with rendezvous.new_world(deadline) as store:
            roll_call = RollCall(
                CallLog(store, info.rank),
                range(info.world_size),
                scope="joining",
                name="init_distributed",
                on_failure="formed no world",
                timeout_argument="join_timeout_minutes",
                expected_hosts=_slurm_hosts() if info.launcher == "slurm" else (),
            )
            roll_call.hold(proposal, timedelta(seconds=max(deadline.left, _LEAST_WAIT_SECONDS)))
    except dist.DistError as error:
        del _connections[detected]
        raise missing_ranks.lost_store("init_distributed", info.rank) from error
    for name in ("master_addr", "master_port"):
        info = info._with(name, getattr(rendezvous.info, name), rendezvous.info.reasons[name])
    return info, dist.PrefixStore("world", store)


@contextmanager
def _naming_other_launchers() -> Iterator[None]:
    """Add conflicting launchers' variables to an error in the block, which they may have caused.

    Wrong ranks show only as a port that is taken, a rank that is missing or a shared GPU.
    """
    try:
        yield
    except (AgreementError, LaunchError) as error:
        if conflict := describe_conflict(os.environ):
            error.args = (f"{error}\n{conflict}",)
        raise


def _slurm_hosts() -> list[str]:
    with suppress(LaunchError):  # a bad list matters only where it decides the address
        return step_hosts(os.environ)
    return []


def _with_device(info: LaunchInfo) -> LaunchInfo:
    visible = torch.cuda.device_count() if torch.cuda.is_available() else 0
    if visible == 0:
        return info._with("device", "cpu", "torch sees no GPU")
    # A launcher may show each rank only its own GPUs. Whether two ranks then meet on one, the roll
    # call tells.
    reason = f"local rank {info.local_rank}, of {visible} visible GPUs"
    if visible == 1:
        reason = "the only visible GPU"
    return info._with("device", f"cuda:{info.local_rank % visible}", reason)


def _with_backend(info: LaunchInfo, backend: str | None) -> LaunchInfo:
    if backend is not None:
        return info._with("backend", str(backend).lower(), "asked for")
    if info.device == "cpu":
        return info._with("backend", "gloo", "the default for a CPU")
    if not dist.is_nccl_available():
        return info._with("backend", "gloo", "this build of torch lacks NCCL")
    return info._with("backend", "nccl", "the default for a GPU")


def _world_arguments(info: LaunchInfo, timeout: timedelta, bind_device: bool) -> dict[str, Any]:
    """The keywords that `init_process_group` needs for this back end and device."""
    backend = cast(str, info.backend)
    usable = [
        name
        for name in dist.Backend.backend_list
        if name != "undefined" and dist.is_backend_available(name)
    ]
    for part in backend.split(","):  # such as "cpu:gloo,cuda:nccl"
        name = part.rpartition(":")[2]
        if name not in usable:
            raise ArgumentError(
                f"backend={backend!r} is not in this build of torch. {suggest(name, usable)}"
            )
    if info.device == "cpu" and ("nccl" in backend or bind_device):
        asked = "bind_device=True" if bind_device else f"backend={backend!r}"
        raise ArgumentError(
            f"{asked} needs a GPU, but torch sees none on {socket.gethostname()}. Leave it out."
        )
    device = torch.device(cast(str, info.device))
    arguments = {"device_id": device} if bind_device else device_arguments(backend, device)
    tuning = network_tuning(range(info.world_size), ib_block())
    if tuning and "nccl" in backend:
        check_environment("world", tuning)
        arguments["pg_options"] = nccl_options(tuning, timeout)
    return arguments


def _exclusive_gpu(info: LaunchInfo) -> str | None:
    """The GPU that this rank must not share, by its UUID, as ranks may number GPUs differently."""
    if info.device == "cpu" or "nccl" not in cast(str, info.backend):
        return None
    return f"GPU-{torch.cuda.get_device_properties(info.device).uuid} on {socket.gethostname()}"


@contextmanager
def _explaining_gloo(info: LaunchInfo) -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        if isinstance(error, ParallelStateError) or "gloo" not in cast(str, info.backend):
            raise
        host = socket.gethostname()
        interface = os.environ.get("GLOO_SOCKET_IFNAME")
        if interface:
            cause = f"It was told to use GLOO_SOCKET_IFNAME={interface}."
        elif is_loopback(host):
            cause = f"It uses the address of the name {host}, which is loopback."
        else:
            cause = f"It uses the address of the name {host}."
        raise LaunchError(
            f"Rank {info.rank} on {host} met the other ranks, but Gloo could not connect to them. "
            f"{cause} Set GLOO_SOCKET_IFNAME on every host to an interface that the others can "
            f"reach. Gloo said: {error}"
        ) from error


def _existing_world(backend: str | None) -> LaunchInfo:
    found = str(dist.get_backend())
    if backend is not None and str(backend).lower() != found:
        raise StateError(
            f"init_distributed got backend={backend!r}, but torch.distributed is already up on "
            f"{found!r}. Leave the argument out, or call torch.distributed.destroy_process_group() "
            "first."
        )
    if known := _launches.get(world_group()):
        return known
    try:
        info = detect_launch()
    except LaunchError:  # the program has found its ranks in a way of its own
        info = LaunchInfo("local", reasons={"launcher": "none that could be read"})
    reason = "torch.distributed was already up"
    info = info._with("rank", dist.get_rank(), reason)
    info = info._with("world_size", dist.get_world_size(), reason)
    info = info._with("device", str(collective_device(world_group())), reason)
    info = info._with("backend", found, reason)
    log_once(_summary(info))
    return info


def _summary(info: LaunchInfo) -> str:
    return (
        f"Launcher {info.launcher}: rank {info.rank} of {info.world_size}, device {info.device}, "
        f"back end {info.backend} ({info.reasons['backend']})."
    )
