"""Conflicts between two launchers' variables, which give one process different ranks."""

from collections.abc import Mapping

from .launcher_precedence import (
    CHOICE,
    innermost_launcher,
    is_from_torchrun,
    other_launcher,
    slurm_step,
)
from .launchers import LAUNCHERS, SRUN, TORCHRUN, Launcher
from .variables import first_set, number_or_zero

_LOOPBACK = ("localhost", "127.0.0.1", "::1")


def numbering_launcher(environ: Mapping[str, str], launcher: Launcher) -> Launcher:
    """The launcher whose ranks count: `launcher`, unless its ranks are a batch script's.

    A script that exports `RANK=$SLURM_PROCID` above its srun or mpirun line gives every task 0. The
    job is then as large as WORLD_SIZE says, but its tasks all claim to be its first.
    """
    if launcher is not TORCHRUN or is_from_torchrun(environ):
        return launcher
    # Programs that start ranks of their own, as Ray does, set LOCAL_WORLD_SIZE as well.
    is_meant = first_set(environ, CHOICE, "LOCAL_WORLD_SIZE")
    if is_meant or number_or_zero(environ, "RANK") or number_or_zero(environ, "LOCAL_RANK"):
        return launcher
    other = other_launcher(environ)
    if other is None or number_or_zero(environ, other.rank) == 0:
        return launcher
    size = first_set(environ, *other.world_size)
    is_as_large = size not in (None, "WORLD_SIZE") and _are_equal(environ, str(size), "WORLD_SIZE")
    has_hosts = other is SRUN and number_or_zero(environ, "SLURM_STEP_NUM_NODES") > 1
    is_job_of_one_host = has_hosts and environ.get("MASTER_ADDR") in _LOOPBACK
    return other if is_as_large and not is_job_of_one_host else launcher


def describe_conflict(environ: Mapping[str, str]) -> str | None:
    """A hint for a failure to join: each launcher's variables, if those of several are set.

    One process cannot tell which are right, since launchers do run inside each other.
    """
    launcher = innermost_launcher(environ)
    if launcher is None or (launcher is TORCHRUN and is_from_torchrun(environ)):
        return None
    others = [
        other
        for other in LAUNCHERS
        if other is not launcher
        and environ.get(other.rank)
        and (other is not SRUN or slurm_step(environ) is not None)
        # If all tasks have inherited RANK=0, the first task sees no difference.
        and (TORCHRUN in (launcher, other) or not _are_equal(environ, launcher.rank, other.rank))
    ]
    if not others:
        return None
    choices = " or ".join(dict.fromkeys(one.name for one in (launcher, *others)))
    return (
        f"This process has {_format_variables(environ, launcher)}, but also "
        f"{'; and '.join(_format_variables(environ, other) for other in others)}. Unset those that "
        f"it has only inherited, as from a batch script, or set {CHOICE} to {choices}."
    )


def _are_equal(environ: Mapping[str, str], first: str, second: str) -> bool:
    return number_or_zero(environ, first) == number_or_zero(environ, second)


def _format_variables(environ: Mapping[str, str], launcher: Launcher) -> str:
    size = first_set(environ, *launcher.world_size)
    names = launcher.rank, size, first_set(environ, *launcher.local_rank)
    return " ".join(f"{name}={environ[name]}" for name in names if name)
