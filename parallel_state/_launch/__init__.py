"""What a launcher leaves in the environment, and MPI. Needs no torch."""

from . import mpi
from .conflicts import describe_conflict
from .detect import (
    LaunchInfo,
    detect_launch,
    is_launched_alone,
    job_name,
    job_size,
    step_hosts,
    with_job_port,
)
from .mpi import abort_mpiexec, outlasting_mpiexec
from .sockets import is_loopback, listen, raise_open_files_limit

__all__ = [
    "LaunchInfo",
    "abort_mpiexec",
    "describe_conflict",
    "detect_launch",
    "is_launched_alone",
    "is_loopback",
    "job_name",
    "job_size",
    "listen",
    "mpi",
    "outlasting_mpiexec",
    "raise_open_files_limit",
    "step_hosts",
    "with_job_port",
]
