"""Which launcher started this process, read from the environment alone. Needs no torch."""

from __future__ import annotations

import dataclasses
import os
import zlib
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from .._errors import ArgumentError, LaunchError
from .hostlist import expand_hostlist

# Below torchrun's default, and below the ports that Linux hands out by itself.
_PORTS = range(15000, 29000)
# Higher numbers stand for the batch script, salloc's shell and the like.
_LAST_SLURM_STEP = 0xFFFFFFF0


@dataclass(frozen=True)
class LaunchInfo:
    """This process's place in its job. Printing it shows each value and where it came from.

    Attributes:
        launcher: "torchrun", "slurm", "mpi", or "local" for a process that none of them started.
        rank: Among all ranks of the job.
        world_size: How many those are.
        local_rank: Among the ranks of this host. It is not always the index of the device.
        master_addr: The host of rank 0, where the ranks meet.
        master_port: The port there.
        device: Such as "cuda:3". `init_distributed` chooses it.
        backend: Such as "nccl". `init_distributed` chooses it.
        reasons: Where each value came from, by its name.
    """

    launcher: str
    rank: int = 0
    world_size: int = 1
    local_rank: int = 0
    master_addr: str | None = None
    master_port: int | None = None
    device: str | None = None
    backend: str | None = None
    reasons: Mapping[str, str] = field(default_factory=dict, repr=False, compare=False)

    def __str__(self) -> str:
        values = {
            name: value
            for name, value in vars(self).items()
            if name != "reasons" and value is not None
        }
        width = max(len(str(value)) for value in values.values())
        lines = (
            f"{name:<11}  {value!s:<{width}}  {self.reasons.get(name, '')}"
            for name, value in values.items()
        )
        return "\n".join(line.rstrip() for line in lines)

    def _with(self, name: str, value: Any, reason: str) -> LaunchInfo:
        changes: dict[str, Any] = {name: value, "reasons": {**self.reasons, name: reason}}
        return dataclasses.replace(self, **changes)


@dataclass(frozen=True)
class _Launcher:
    """The variables in which a launcher describes a rank.

    Of several, the first that is set counts.
    """

    name: str
    reason: str
    rank: str
    world_size: tuple[str, ...]
    local_rank: tuple[str, ...]


_TORCHRUN = _Launcher(
    name="torchrun",
    reason="torchrun's variables are set",
    rank="RANK",
    world_size=("WORLD_SIZE",),
    local_rank=("LOCAL_RANK",),
)
_OPEN_MPI = _Launcher(
    name="mpi",
    reason="Open MPI's variables are set",
    rank="OMPI_COMM_WORLD_RANK",
    world_size=("OMPI_COMM_WORLD_SIZE",),
    local_rank=("OMPI_COMM_WORLD_LOCAL_RANK",),
)
_MPICH = _Launcher(
    name="mpi",
    reason="MPICH's variables are set",
    rank="PMI_RANK",
    world_size=("PMI_SIZE",),
    local_rank=("MPI_LOCALRANKID", "PMI_LOCAL_RANK"),
)
_SRUN = _Launcher(
    name="slurm",
    reason="this is a task of an srun step",
    rank="SLURM_PROCID",
    world_size=("SLURM_STEP_NUM_TASKS", "SLURM_NTASKS"),
    local_rank=("SLURM_LOCALID",),
)


def detect_launch(environ: Mapping[str, str] | None = None) -> LaunchInfo:
    """Read this process's place in its job from the environment. Nothing is contacted.

    The innermost launcher wins: torchrun, then mpirun, then srun. Under MPI the master is known
    only if `MASTER_ADDR` names it; `init_distributed` otherwise asks rank 0.

    Args:
        environ: The variables to read; by default this process's.
    """
    environ = os.environ if environ is None else environ
    launcher = _innermost(environ)
    if launcher is None:
        reason = "no launcher started this process"
        if _first(environ, "SLURM_JOB_ID", "SLURM_NTASKS"):
            reason = "this shell is in a Slurm allocation, but srun started no ranks"
        return LaunchInfo("local", reasons={"launcher": reason})

    reason = launcher.reason
    if launcher is not _SRUN and environ.get("SLURM_JOB_ID"):
        reason += ", inside a Slurm job"
    info = LaunchInfo(launcher.name, reasons={"launcher": reason})
    size, source = _world_size(environ, launcher)
    info = info._with("world_size", size, source)
    info = info._with("rank", _number(environ, launcher.rank, range(size)), launcher.rank)
    if variable := _first(environ, *launcher.local_rank):
        info = info._with("local_rank", _number(environ, variable, range(size)), variable)
    else:
        info = info._with(
            "local_rank", info.rank, f"the rank, since {launcher.local_rank[0]} is not set"
        )
    return _with_port(_with_address(info, environ), environ)


def job_size(environ: Mapping[str, str]) -> int | None:
    """How many ranks a launcher started, or None if none did."""
    launcher = _innermost(environ)
    return None if launcher is None else _world_size(environ, launcher)[0]


def job_name(info: LaunchInfo, environ: Mapping[str, str]) -> str:
    """What tells this job from others on the same hosts, as far as all its ranks know it."""
    if info.launcher == "slurm":
        return f"Slurm step {environ.get('SLURM_JOB_ID', '')}.{_slurm_step(environ)}"
    if info.launcher == "mpi" and (variable := _first(environ, "PMIX_NAMESPACE", "SLURM_JOB_ID")):
        return f"MPI job {environ[variable]}"
    return ""


def step_hosts(environ: Mapping[str, str]) -> list[str]:
    """The hosts of this Slurm step.

    The job's list may start with a host that the step does not use.
    """
    variable = _node_list(environ)
    try:
        return list(expand_hostlist(environ[variable])) if variable else []
    except ArgumentError as error:
        raise LaunchError(f"{variable}={error} Or set MASTER_ADDR to the host of rank 0.") from None


def _innermost(environ: Mapping[str, str]) -> _Launcher | None:
    has_rank = environ.get("RANK") and environ.get("WORLD_SIZE")
    if has_rank and _first(environ, "LOCAL_RANK", "TORCHELASTIC_RUN_ID"):
        return _TORCHRUN
    if environ.get(_OPEN_MPI.rank):
        return _OPEN_MPI
    in_step = _slurm_step(environ) is not None
    # `srun --mpi=pmi2` sets PMI_RANK too, but only mpiexec sets MPI_LOCALRANKID.
    if environ.get(_MPICH.rank) and (environ.get("MPI_LOCALRANKID") or not in_step):
        return _MPICH
    if in_step:
        return _SRUN
    return _TORCHRUN if has_rank else None  # exported by hand, so any real launcher is further in


def _slurm_step(environ: Mapping[str, str]) -> int | None:
    step = environ.get("SLURM_STEP_ID") or environ.get("SLURM_STEPID", "")
    if not (step.isdecimal() and int(step) <= _LAST_SLURM_STEP and environ.get(_SRUN.rank)):
        return None
    # `srun --pty bash`. The port alone proves nothing, since steps started from such a shell
    # inherit it.
    is_shell = environ.get("SLURM_PTY_PORT") and _world_size(environ, _SRUN)[0] == 1
    return None if is_shell else int(step)


def _node_list(environ: Mapping[str, str]) -> str | None:
    return _first(environ, "SLURM_STEP_NODELIST", "SLURM_JOB_NODELIST", "SLURM_NODELIST")


def _with_address(info: LaunchInfo, environ: Mapping[str, str]) -> LaunchInfo:
    if address := environ.get("MASTER_ADDR", "").strip():
        return info._with("master_addr", address, "MASTER_ADDR")
    if info.launcher == "slurm" and (hosts := step_hosts(environ)):
        return info._with("master_addr", hosts[0], f"the first host of {_node_list(environ)}")
    return info


def _with_port(info: LaunchInfo, environ: Mapping[str, str]) -> LaunchInfo:
    if environ.get("MASTER_PORT"):
        return info._with(
            "master_port", _number(environ, "MASTER_PORT", range(1, 2**16)), "MASTER_PORT"
        )
    return with_job_port(info, environ) if info.launcher == "slurm" else info


def with_job_port(info: LaunchInfo, environ: Mapping[str, str]) -> LaunchInfo:
    """Add a port that every rank can work out alone.

    Two steps of one Slurm job get different ones.
    """
    name = job_name(info, environ)
    if not name:
        return info._with("master_port", 29500, "torch's default")
    job = name
    step = 0
    if info.launcher == "slurm":
        job = name.rpartition(".")[0]
        step = _slurm_step(environ) or 0
    port = _PORTS[(zlib.crc32(job.encode()) + step) % len(_PORTS)]
    return info._with("master_port", port, f"derived from {name}")


def _world_size(environ: Mapping[str, str], launcher: _Launcher) -> tuple[int, str]:
    variable = _first(environ, *launcher.world_size)
    if variable is None:
        raise LaunchError(
            f"{launcher.rank} is set, but {launcher.world_size[0]} is not, so the size of the job "
            "is unknown. Pass the launcher's whole environment on to this process."
        )
    return _number(environ, variable, range(1, 2**31)), variable


def _first(environ: Mapping[str, str], *variables: str) -> str | None:
    return next((variable for variable in variables if environ.get(variable)), None)


def _number(environ: Mapping[str, str], variable: str, allowed: range) -> int:
    text = environ[variable].strip()
    if not (text.isdecimal() and int(text) in allowed):
        raise LaunchError(
            f"{variable}={environ[variable]!r} is not valid: it must be a whole number from "
            f"{allowed[0]} to {allowed[-1]}. Correct it, or unset it and let the launcher set it."
        )
    return int(text)
