"""This process's place in its job, read from the environment alone. Needs no torch."""

from __future__ import annotations

import dataclasses
import os
import zlib
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from .._errors import ArgumentError, LaunchError
from .conflicts import numbering_launcher
from .hostlist import expand_hostlist
from .launcher_precedence import CHOICE, RUN_ALONE, innermost_launcher, slurm_step, world_size
from .launchers import LAUNCHERS, SRUN, Launcher
from .no_launcher import announced_size, refuse_partial_variables, why_alone
from .variables import first_set, number_or_zero, read_number

# Below torchrun's default, and below the ports that Linux hands out by itself.
_PORTS = range(15000, 29000)
# The launcher's own name for an MPI job, or else that of the allocation.
_MPI_JOB_IDS = ("PMIX_NAMESPACE", "SLURM_JOB_ID", "FLUX_JOB_ID", "PALS_APID")
# Without one of these, nothing started ranks.
_LAUNCHER_VARIABLES = frozenset(
    variable
    for launcher in LAUNCHERS
    for variable in (CHOICE, launcher.rank, *launcher.world_size, *launcher.local_rank)
)


@dataclass(frozen=True)
class LaunchInfo:
    """This process's place in its job. Printing it shows each value and where it came from.

    Attributes:
        launcher: "torchrun", "slurm", "mpi", or "local" for a process that none of them started.
            "mpi" covers every launcher of MPI programs but srun, such as jsrun and Flux.
        rank: This process's number among all ranks of the job.
        world_size: The number of ranks in the job.
        local_rank: Its number among the ranks of this host, or `rank` if the launcher gives none.
            The GPU's index is this number modulo the number of visible GPUs.
        master_addr: The host of rank 0, where the ranks meet.
        master_port: The port of the store on that host.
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

    def _with(self, name: str, value: object, reason: str) -> LaunchInfo:
        changes: dict[str, Any] = {name: value, "reasons": {**self.reasons, name: reason}}
        return dataclasses.replace(self, **changes)


def detect_launch(environ: Mapping[str, str] | None = None) -> LaunchInfo:
    """Read this process's place in its job from the environment. Nothing is contacted.

    It needs no torch. These variables give the rank and the size:

    | Launcher | Rank | Size |
    |---|---|---|
    | torchrun, DeepSpeed, Ray Train, Azure ML | `RANK` | `WORLD_SIZE` |
    | srun, with any `--mpi` | `SLURM_PROCID`, with `SLURM_STEP_ID` | `SLURM_STEP_NUM_TASKS` |
    | Open MPI | `OMPI_COMM_WORLD_RANK` | `OMPI_COMM_WORLD_SIZE` |
    | mpiexec of MPICH, Intel MPI or MVAPICH | `PMI_RANK` | `PMI_SIZE` |
    | MVAPICH2's mpirun_rsh | `MV2_COMM_WORLD_RANK` | `MV2_COMM_WORLD_SIZE` |
    | Flux | `FLUX_TASK_RANK` | `FLUX_JOB_SIZE` |
    | LSF's jsrun | `JSM_NAMESPACE_RANK` | `JSM_NAMESPACE_SIZE` |
    | Cray PALS | `PALS_RANKID` | `PMI_SIZE`, or else your `WORLD_SIZE` |
    | Cray's aprun | `ALPS_APP_PE` | Your `WORLD_SIZE` |
    | `mpiexec -pmi-port`, MVAPICH 3's mpirun_rsh | `PMI_ID` | Your `WORLD_SIZE` |
    | prterun, or another PMIx server | `PMIX_RANK` | Your `WORLD_SIZE` |

    If several launchers' variables are set, the innermost wins. Unless `PARALLEL_STATE_LAUNCHER`
    names it, that is taken to be the first of these:

    1. Torchrun itself, or DeepSpeed's launcher, even with one rank.
    2. `RANK`, `WORLD_SIZE` and `LOCAL_RANK` from any other source. `WORLD_SIZE=1`, as a container's
       hook exports it, gives way to an MPI launcher of several ranks.
    3. An MPI launcher.
    4. srun.
    5. `RANK` and `WORLD_SIZE` alone. These also win over a launcher that gives no size.

    A batch script that exports `RANK=$SLURM_PROCID` and `LOCAL_RANK` above its srun or mpirun line
    gives every task 0. So if both are 0 and `WORLD_SIZE` is the number of tasks, the launcher's
    ranks count instead. They do not if a program has evidently started ranks of its own: it has set
    `LOCAL_WORLD_SIZE`, or a loopback `MASTER_ADDR` in a step of several nodes. A wrapper that gives
    rank 0 to another task than the first must set `PARALLEL_STATE_LAUNCHER=torchrun`.

    Under MPI the master is known only if `MASTER_ADDR` names it; `init_distributed` otherwise asks
    rank 0. Under Slurm the default port lies between 15000 and 28999.

    Args:
        environ: The variables to read; by default this process's.

    Returns:
        The rank, the size of the job and the master's address, each with its source. The device
        and the back end are None.

    Raises:
        LaunchError: The variables show that there are several ranks, but not which one this is, or
            how many. With `PARALLEL_STATE_LAUNCHER=local` the process runs alone regardless.
    """
    environ = os.environ if environ is None else environ
    launcher = innermost_launcher(environ)
    if launcher is None:
        return LaunchInfo("local", reasons={"launcher": why_alone(environ)})

    reason = launcher.reason
    if launcher is not SRUN and environ.get("SLURM_JOB_ID"):
        reason += ", inside a Slurm job"
    info = LaunchInfo(launcher.name, reasons={"launcher": reason})
    numbering = numbering_launcher(environ, launcher)
    info = _with_ranks(info, environ, numbering)
    if numbering is not launcher:
        info = info._with("rank", info.rank, f"{numbering.rank}, since RANK=0 is inherited")
    return _with_master(info, environ)


def job_size(environ: Mapping[str, str]) -> int | None:
    """How many ranks a launcher started, or None if none did."""
    # A lone process gets here on every call of an accessor, and os.environ is slow to miss.
    if _LAUNCHER_VARIABLES.isdisjoint(environ):
        return None
    launcher = innermost_launcher(environ)
    if launcher is None:
        refuse_partial_variables(environ)
        return announced_size(environ)
    return _checked_size(environ, launcher)[0]


def is_launched_alone(environ: Mapping[str, str]) -> bool:
    """Whether no other rank has been started, nor is about to be."""
    size = job_size(environ)
    if size is None:
        return bool(environ.get(CHOICE)) or (environ.get("WORLD_SIZE") or "1") == "1"
    return size == 1


def job_name(info: LaunchInfo, environ: Mapping[str, str]) -> str:
    """A name that tells this job from others on its hosts, or "" if its ranks share none."""
    if info.launcher == "slurm":
        return f"Slurm step {environ.get('SLURM_JOB_ID', '')}.{slurm_step(environ)}"
    if info.launcher == "mpi" and (variable := first_set(environ, *_MPI_JOB_IDS)):
        return f"MPI job {environ[variable]}"
    return ""


def step_hosts(environ: Mapping[str, str]) -> list[str]:
    """The hosts of this Slurm step. The job's list may start with one that the step leaves out."""
    variable = _node_list(environ)
    try:
        return expand_hostlist(environ[variable]) if variable else []
    except ArgumentError as error:
        raise LaunchError(f"{variable}={error} Or set MASTER_ADDR to the host of rank 0.") from None


def _checked_size(environ: Mapping[str, str], launcher: Launcher) -> tuple[int, str]:
    size, source = world_size(environ, launcher)
    if size == 1:
        refuse_partial_variables(environ, only_task_of=launcher)
    is_users = source == "WORLD_SIZE" and launcher.name == "mpi"
    if is_users and number_or_zero(environ, launcher.rank) >= size:
        raise LaunchError(
            f"{launcher.rank}={environ[launcher.rank]} does not fit WORLD_SIZE={size}. This "
            "launcher does not say how many ranks it started, so export that number as WORLD_SIZE. "
            f"{RUN_ALONE}"
        )
    return size, source


def _with_ranks(info: LaunchInfo, environ: Mapping[str, str], launcher: Launcher) -> LaunchInfo:
    size, source = _checked_size(environ, launcher)
    info = info._with("world_size", size, source)
    info = info._with("rank", read_number(environ, launcher.rank, range(size)), launcher.rank)
    if variable := first_set(environ, *launcher.local_rank):
        local_rank = read_number(environ, variable, range(size))
        return info._with("local_rank", local_rank, variable)
    reason = "the rank, since this launcher gives no local one"
    if launcher.local_rank:
        reason = f"the rank, since {launcher.local_rank[0]} is not set"
    return info._with("local_rank", info.rank, reason)


def _node_list(environ: Mapping[str, str]) -> str | None:
    return first_set(environ, "SLURM_STEP_NODELIST", "SLURM_JOB_NODELIST", "SLURM_NODELIST")


def _with_master(info: LaunchInfo, environ: Mapping[str, str]) -> LaunchInfo:
    if address := environ.get("MASTER_ADDR", "").strip():
        info = info._with("master_addr", address, "MASTER_ADDR")
    elif info.launcher == "slurm" and (hosts := step_hosts(environ)):
        info = info._with("master_addr", hosts[0], f"the first host of {_node_list(environ)}")
    if environ.get("MASTER_PORT"):
        port = read_number(environ, "MASTER_PORT", range(1, 2**16))
        return info._with("master_port", port, "MASTER_PORT")
    return with_job_port(info, environ) if info.launcher == "slurm" else info


def with_job_port(info: LaunchInfo, environ: Mapping[str, str]) -> LaunchInfo:
    """`info` with a port that every rank can work out alone. Each Slurm step gets its own."""
    name = job_name(info, environ)
    if not name:
        return info._with("master_port", 29500, "torch's default")
    job = name
    step = 0
    if info.launcher == "slurm":
        job = name.rpartition(".")[0]
        step = slurm_step(environ) or 0
    port = _PORTS[(zlib.crc32(job.encode()) + step) % len(_PORTS)]
    return info._with("master_port", port, f"derived from {name}")
