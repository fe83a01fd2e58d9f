"""Starting real jobs, and making sure that they end."""

import os
import secrets
import signal
import socket
import subprocess
import sys
import time
from contextlib import contextmanager, suppress
from pathlib import Path

import pytest

from tests import ranks
from tests.cli.commands import BIN, ENVIRONMENT

TEMPLATES = Path(__file__).parents[2] / "scripts" / "templates"
SPINNER = Path(__file__).with_name("spinner.py")
JOB_ENVIRONMENT = {
    **ENVIRONMENT,
    "OMP_NUM_THREADS": "1",
    "PATH": f"{BIN}{os.pathsep}{os.environ['PATH']}",
}
# For the mpirun template, with two ranks.
MPICH_ENVIRONMENT = {**JOB_ENVIRONMENT, "RANKS_PER_HOST": "2", "MPIRUN": str(BIN / "mpiexec")}
PATIENCE = 240  # seconds; generous, for a busy machine
# What each MPI launcher tells a rank.
OPEN_MPI = {
    "OMPI_COMM_WORLD_RANK": "6",
    "OMPI_COMM_WORLD_SIZE": "12",
    "OMPI_COMM_WORLD_LOCAL_RANK": "2",
}
MPICH = {"PMI_RANK": "7", "PMI_SIZE": "10", "MPI_LOCALRANKID": "3"}

needs_mpich = pytest.mark.skipif(
    not (BIN / "mpiexec").exists(), reason="needs PyPI's mpich and mpi4py"
)


def mpiexec(world_size):
    return [BIN / "mpiexec", "-n", world_size, sys.executable]


def free_port():
    """A port below the ephemeral ones, any of which another test's Gloo may take meanwhile."""
    while True:
        port = secrets.choice(range(10_000, 15_000))
        with suppress(OSError), socket.create_server(("127.0.0.1", port)):
            return port


def pose_as_rank(rank, world_size, port, **more):
    """Give this process the variables that torchrun would."""
    values = {
        "RANK": rank,
        "LOCAL_RANK": rank,
        "WORLD_SIZE": world_size,
        "MASTER_ADDR": "127.0.0.1",
    }
    os.environ.update(
        {name: str(value) for name, value in {**values, "MASTER_PORT": port, **more}.items()}
    )


@contextmanager
def started(command, **options):
    """A process whose output and errors go to one pipe, and that does not outlive the block."""
    options.setdefault("env", JOB_ENVIRONMENT)
    pipes = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
    with subprocess.Popen(
        list(map(str, command)), text=True, start_new_session=True, **pipes, **options
    ) as process:
        try:
            yield process
        finally:
            # The first lets a launcher end its ranks.
            for number in (signal.SIGTERM, signal.SIGKILL):
                if process.poll() is None:
                    os.killpg(process.pid, number)
                    with suppress(subprocess.TimeoutExpired):
                        process.wait(10)


@contextmanager
def forked_ranks(world_size, function, *args):
    """Processes that call `function(rank, *args)` and then exit, and do not outlive the block."""
    processes = [
        ranks._SERVER.Process(target=function, args=(rank, *args)) for rank in range(world_size)
    ]
    try:
        for process in processes:
            process.start()
        yield processes
    finally:
        for process in filter(lambda process: process.pid, processes):
            process.kill()
            process.join()


def wait_until(condition, *processes):
    deadline = time.monotonic() + PATIENCE
    while not condition():
        for process in processes:
            assert process.poll() is None, process.communicate()[0]
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.05)


def spinning_ranks(folder, count, *processes):
    """The process ids of `spinner.py`'s ranks, once all are in their loop."""
    files = [folder / f"pid{rank}" for rank in range(count)]
    wait_until(lambda: all(file.exists() and file.stat().st_size for file in files), *processes)
    return [int(file.read_text()) for file in files]


def has_ended(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(") ")[2][0] == "Z"
    except OSError:
        return True


def our_messages(output):
    return [line for line in output.splitlines() if "parallel-state:" in line]
