"""Which launcher started this process, when the environment has the variables of several.

Every rank must reach the same answer, so the rules compare sizes, which all ranks share, and not
ranks, which may be equal by chance.
"""

from collections.abc import Mapping

from .._errors import LaunchError
from .._validation import suggest
from .launchers import ALPS, HYDRA, MPI_LAUNCHERS, OPEN_MPI, PALS, PMIX, SRUN, TORCHRUN, Launcher
from .variables import first_set, number_or_zero, read_number

CHOICE = "PARALLEL_STATE_LAUNCHER"
RUN_ALONE = f"To run this process on its own, set {CHOICE}=local."
_CHOICES = ("torchrun", "slurm", "mpi", "local")
# Higher numbers stand for the batch script, salloc's shell and the like.
_LAST_SLURM_STEP = 0xFFFFFFF0


def innermost_launcher(environ: Mapping[str, str]) -> Launcher | None:
    """The launcher whose rank this process is, or None."""
    if choice := environ.get(CHOICE):
        return _chosen(environ, choice)
    has_rank = bool(environ.get("RANK") and environ.get("WORLD_SIZE"))
    if has_rank and is_from_torchrun(environ):
        return TORCHRUN
    other = other_launcher(environ)
    if not has_rank:
        return other
    if other is None or _rank_variables_win(environ, other):
        return TORCHRUN
    return other


def is_from_torchrun(environ: Mapping[str, str]) -> bool:
    """Whether torchrun itself or DeepSpeed's launcher set RANK, and not a script or a hook."""
    return bool(first_set(environ, "TORCHELASTIC_RUN_ID", "CROSS_RANK"))


def other_launcher(environ: Mapping[str, str]) -> Launcher | None:
    """The innermost launcher, if RANK is left aside."""
    if environ.get(OPEN_MPI.rank):
        return OPEN_MPI
    # Others set PMI_RANK too, but only mpiexec sets MPI_LOCALRANKID. It may run in their tasks.
    if environ.get(HYDRA.rank) and environ.get("MPI_LOCALRANKID"):
        return HYDRA
    for launcher in MPI_LAUNCHERS:
        is_set = environ.get(launcher.rank) and not _is_set_by_srun(environ, launcher)
        if is_set and not _only_started_another(environ, launcher):
            return launcher
    return None if slurm_step(environ) is None else SRUN


def world_size(environ: Mapping[str, str], launcher: Launcher) -> tuple[int, str]:
    """The number of ranks, and the variable that holds it."""
    variable = first_set(environ, *launcher.world_size)
    if variable is None:
        missing = launcher.world_size[-1]
        fix = "Export it as the number of ranks, on every rank."
        if missing != "WORLD_SIZE":
            missing = launcher.world_size[0]
            fix = "Pass the launcher's whole environment on to this process."
        raise LaunchError(
            f"{launcher.rank}={environ[launcher.rank]} is set, but {missing} is not, so the size "
            f"of the job is unknown. {fix} {RUN_ALONE}"
        )
    return read_number(environ, variable, range(1, 2**31)), variable


def slurm_step(environ: Mapping[str, str]) -> int | None:
    """The number of the srun step that this process is a task of. A shell is not a task."""
    step = environ.get("SLURM_STEP_ID") or environ.get("SLURM_STEPID", "")
    if not (step.isdecimal() and int(step) <= _LAST_SLURM_STEP and environ.get(SRUN.rank)):
        return None
    # `srun --pty bash`. The port alone proves nothing, since steps started from such a shell
    # inherit it.
    is_shell = environ.get("SLURM_PTY_PORT") and world_size(environ, SRUN)[0] == 1
    return None if is_shell else int(step)


def is_under_srun(environ: Mapping[str, str]) -> bool:
    """Whether srun started this process or a parent of it, as a task or as a shell."""
    return bool(environ.get(SRUN.rank) and first_set(environ, "SLURM_STEP_ID", "SLURM_STEPID"))


def _chosen(environ: Mapping[str, str], choice: str) -> Launcher | None:
    if choice not in _CHOICES:
        raise LaunchError(f"{CHOICE}={choice!r} is not a launcher. {suggest(choice, _CHOICES)}")
    if choice == "local":
        return None
    candidates = {"torchrun": (TORCHRUN,), "slurm": (SRUN,), "mpi": MPI_LAUNCHERS}[choice]
    for launcher in candidates:
        if environ.get(launcher.rank):
            return launcher
    variables = " or ".join(launcher.rank for launcher in candidates)
    raise LaunchError(
        f"{CHOICE}={choice} needs a rank in {variables}, and there is none. Start this process "
        f"with that launcher, or unset {CHOICE}."
    )


def _only_started_another(environ: Mapping[str, str], launcher: Launcher) -> bool:
    """Whether a scheduler's single task has gone on to start ranks, by srun or by itself."""
    if launcher is HYDRA or number_or_zero(environ, launcher.world_size[0]) != 1:
        return False
    has_spawned = environ.get("RANK") and number_or_zero(environ, "WORLD_SIZE") > 1
    return bool(has_spawned) or slurm_step(environ) is not None


def _is_set_by_srun(environ: Mapping[str, str], launcher: Launcher) -> bool:
    """Whether the variables of `launcher` come from an --mpi plugin of srun that imitates it."""
    if not is_under_srun(environ):
        return False
    if launcher is PMIX:
        return environ.get("PMIX_NAMESPACE", "slurm.").startswith("slurm.")
    if launcher is HYDRA and slurm_step(environ) is not None:
        return number_or_zero(environ, "PMI_SIZE") <= world_size(environ, SRUN)[0]
    return launcher in (PALS, ALPS)


def _rank_variables_win(environ: Mapping[str, str], other: Launcher) -> bool:
    """Whether RANK and WORLD_SIZE, whose source is unknown, win over the variables of `other`."""
    lacks_size = first_set(environ, *other.world_size) in (None, "WORLD_SIZE")
    if not (environ.get("LOCAL_RANK") or lacks_size):
        return False  # exported by hand, so the real launcher is further in
    if number_or_zero(environ, "WORLD_SIZE") != 1:
        return True
    # A world of one, among several processes: each would train alone, and none would notice.
    if lacks_size:
        return number_or_zero(environ, other.rank) == 0
    size, source = world_size(environ, other)
    if size > 1 and other is SRUN:
        # A container's hook copies Slurm's own size, so it does not explain this.
        raise LaunchError(
            f"RANK={environ['RANK']} and WORLD_SIZE=1 describe a job of one rank, but "
            f"{source}={size} says that srun started {size}. To join them in one job, unset RANK, "
            f"WORLD_SIZE and LOCAL_RANK, or set {CHOICE}=slurm. {RUN_ALONE}"
        )
    return size == 1
