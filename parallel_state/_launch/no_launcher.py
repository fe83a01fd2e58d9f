"""A process with no launcher that we can read: it is alone, or a rank that has lost variables."""

import json
import warnings
from collections.abc import Callable, Mapping

from .._errors import LaunchError
from .launcher_precedence import CHOICE, RUN_ALONE, is_under_srun
from .launchers import LAUNCHERS, MPI_LAUNCHERS, SRUN, TORCHRUN, Launcher
from .variables import first_set, number_or_zero

# The variables that mark a batch script's shell, each with the reason why it is alone.
_ALLOCATIONS = {
    "SLURM_JOB_ID": "this shell is in a Slurm allocation, but srun started no ranks",
    "SLURM_NTASKS": "this shell is in a Slurm allocation, but srun started no ranks",
    "PBS_JOBID": "this shell is in a PBS job, but no launcher started ranks",
    "LSB_JOBID": "this shell is in an LSF job, but no launcher started ranks",
    "FLUX_URI": "this shell is in a Flux allocation, but flux run started no ranks",
}
# Platforms that run one command on each node, where each node would silently train alone. By the
# variable that describes the nodes: the platform's name, and how to count them.
_PLATFORMS: dict[str, tuple[str, Callable[[str], int]]] = {
    "AWS_BATCH_JOB_NUM_NODES": ("AWS Batch", int),
    "CLUSTER_SPEC": ("Vertex AI", lambda text: sum(map(len, json.loads(text)["cluster"].values()))),
    "PET_NNODES": ("Kubeflow", lambda text: int(text.rpartition(":")[2])),  # may be "least:most"
    "SKYPILOT_NUM_NODES": ("SkyPilot", int),
    "SM_HOSTS": ("SageMaker", lambda text: len(json.loads(text))),
}
_RANKS = {name for launcher in LAUNCHERS for name in (launcher.rank, *launcher.local_rank)}
# A batch script's shell has Slurm's sizes, and often WORLD_SIZE.
_SIZES = {name for launcher in MPI_LAUNCHERS for name in launcher.world_size} - {"WORLD_SIZE"}
# Each variable with the highest value that a lone process may have in it.
_MOST_WHEN_ALONE = dict.fromkeys(sorted(_RANKS), 0) | dict.fromkeys(sorted(_SIZES), 1)


def announced_size(environ: Mapping[str, str]) -> int | None:
    """WORLD_SIZE, if it promises other ranks. A batch script may export it for a later command."""
    size = number_or_zero(environ, "WORLD_SIZE")
    if size > 1 and not first_set(environ, CHOICE, *_ALLOCATIONS):
        return size
    return None


def refuse_partial_variables(
    environ: Mapping[str, str], only_task_of: Launcher | None = None
) -> None:
    """Raise if part of a launcher's variables say that this process has peers.

    Args:
        only_task_of: The launcher that started it alone, if one did.
    """
    if environ.get(CHOICE) or only_task_of is TORCHRUN:
        return
    limits = _MOST_WHEN_ALONE
    # Inside a launcher's task or shell, the variables of MPI and Slurm may be an outer launcher's.
    if only_task_of is not None or is_under_srun(environ):
        limits = {"RANK": 0, "LOCAL_RANK": 0}
    for variable, most in limits.items():
        if number_or_zero(environ, variable) > most:
            raise _unreadable(environ, variable)


def why_alone(environ: Mapping[str, str]) -> str:
    """The reason for a world of one. Raises or warns if it may be a mistake."""
    if environ.get(CHOICE):
        return CHOICE
    refuse_partial_variables(environ)
    if announced_size(environ):
        raise _unreadable(environ, "WORLD_SIZE")
    for variable, (platform, count_nodes) in _PLATFORMS.items():
        try:
            nodes = count_nodes(environ[variable])
        except (ValueError, TypeError, KeyError, AttributeError):  # unset, or another program's
            continue
        if nodes > 1:
            # Not an error: a node's script may run one process on purpose, before its torchrun.
            warnings.warn(
                f"{variable} says that this {platform} job has {nodes} nodes, but no launcher "
                "started ranks, so this process is a job of its own. To use all nodes, run it with "
                f"torchrun on each. If it is meant to be alone, set {CHOICE}=local.",
                RuntimeWarning,
                stacklevel=3,
            )
            return f"this is one of {nodes} nodes of {platform}, but no launcher started ranks"
    if allocation := first_set(environ, *_ALLOCATIONS):
        return _ALLOCATIONS[allocation]
    return "no launcher started this process"


def _unreadable(environ: Mapping[str, str], variable: str) -> LaunchError:
    launcher = next(
        launcher
        for launcher in LAUNCHERS
        if variable in (launcher.rank, *launcher.world_size, *launcher.local_rank)
    )
    needed = [launcher.rank, launcher.world_size[0]]
    if launcher is SRUN:
        needed = [launcher.rank, "SLURM_STEP_ID"]
    missing = " and ".join(name for name in needed if not environ.get(name)) or "LOCAL_RANK"
    return LaunchError(
        f"{variable}={environ[variable]} says that this job has several ranks, but without "
        f"{missing} this process has no place in it. Pass the launcher's whole environment on, or "
        f"export RANK, WORLD_SIZE and LOCAL_RANK on every rank. {RUN_ALONE}"
    )
