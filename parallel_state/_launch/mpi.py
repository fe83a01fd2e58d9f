"""Starting MPI through mpi4py with a timeout, and working around how its launchers end a job."""

from __future__ import annotations

import importlib
import importlib.util
import os
import stat
import subprocess
import sys
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from datetime import timedelta
from types import TracebackType
from typing import TYPE_CHECKING

from .._errors import LaunchError

if TYPE_CHECKING:
    from mpi4py.MPI import Intracomm

# MPI_Init has no timeout and holds the GIL, so only another process can end the wait.
_KILL_ON_TIMEOUT = """
import os, select, signal, sys
if not select.select([0], [], [], float(sys.argv[1]))[0]:
    print(sys.argv[2], file=sys.stderr, flush=True)
    os.kill(int(sys.argv[3]), signal.SIGKILL)
"""


def is_installed() -> bool:
    return importlib.util.find_spec("mpi4py") is not None


def require(purpose: str) -> None:
    if not is_installed():
        raise LaunchError(
            f"{purpose} needs mpi4py, which is not installed. Install parallel-state[mpi]."
        )


def world(purpose: str, rank: int, world_size: int, timeout: timedelta) -> Intracomm:
    """`COMM_WORLD`, if it numbers the processes as torch does.

    The first call starts MPI, on every rank at once.
    """
    require(purpose)
    if "mpi4py.MPI" not in sys.modules:
        with deadline(purpose, rank, timeout):
            try:
                importlib.import_module("mpi4py.MPI")
            except (ImportError, RuntimeError) as error:
                raise LaunchError(
                    f"{purpose}: mpi4py cannot load an MPI library ({error}). Load the cluster's "
                    "MPI module first."
                ) from error
        _abort_after_an_exception()
    communicator = sys.modules["mpi4py.MPI"].COMM_WORLD
    if (communicator.rank, communicator.size) != (rank, world_size):
        raise LaunchError(
            f"{purpose}: this is rank {rank} of {world_size}, but mpi4py says {communicator.rank} "
            f"of {communicator.size}. Start the job with the mpirun of the library that mpi4py "
            "uses, or with srun --mpi=pmix or --mpi=pmi2."
        )
    return communicator


def subset(communicator: Intracomm, ranks: Sequence[int]) -> Intracomm:
    """A communicator of `ranks`, which only they need to ask for."""
    everyone = communicator.Get_group()
    members = everyone.Incl(list(ranks))
    try:
        return communicator.Create_group(members)
    finally:
        members.Free()
        everyone.Free()


@contextmanager
def deadline(purpose: str, rank: int, timeout: timedelta) -> Iterator[None]:
    """End this process, with a message, if the block waits for MPI for longer than `timeout`."""
    seconds = timeout.total_seconds()
    message = (
        f"{purpose}: rank {rank} gave up after {seconds:g} s, because some rank never started MPI. "
        "MPI cannot tell which. With MASTER_ADDR and MASTER_PORT set, init_distributed needs no "
        "MPI and names the rank."
    )
    command = [
        sys.executable,
        "-I",
        "-S",
        "-c",
        _KILL_ON_TIMEOUT,
        str(seconds),
        message,
        str(os.getpid()),
    ]
    with subprocess.Popen(command, stdin=subprocess.PIPE) as timer:
        try:
            yield
        finally:
            timer.kill()


def _mpiexec_descriptor() -> int | None:
    """This process's connection to MPICH's mpiexec, if that started it."""
    descriptor = os.environ.get("PMI_FD", "")
    return int(descriptor) if descriptor.isdecimal() and "MPI_LOCALRANKID" in os.environ else None


@contextmanager
def outlasting_mpiexec(seconds: float) -> Iterator[None]:
    """If this process dies in the block, leave the other ranks that long to say so.

    MPICH kills the whole job the instant that a rank's descriptors close. A shell holds them.
    """
    with ExitStack() as stack:
        if (descriptor := _mpiexec_descriptor()) is not None:
            with suppress(OSError):
                command = ["sh", "-c", f"read line || sleep {seconds:.0f}"]
                shell = subprocess.Popen(command, stdin=subprocess.PIPE, pass_fds=[descriptor])
                stack.callback(shell.communicate, b"\n")
        yield


def abort_mpiexec(status: int) -> None:
    """Have MPICH end the job. It overlooks a rank that fails before starting MPI, and hangs."""
    if (descriptor := _mpiexec_descriptor()) is not None:
        with suppress(OSError):
            # A child process inherits only the variable.
            if stat.S_ISSOCK(os.fstat(descriptor).st_mode):
                # In the PMI-1 protocol.
                os.write(descriptor, f"cmd=abort exitcode={status}\n".encode())


def _abort_after_an_exception() -> None:
    """Have an uncaught exception abort MPI, whose finalizer would wait for the other ranks."""
    show = sys.excepthook

    def hook(kind: type[BaseException], error: BaseException, trace: TracebackType | None) -> None:
        importlib.import_module("mpi4py.run").set_abort_status(error)
        show(kind, error, trace)

    sys.excepthook = hook
