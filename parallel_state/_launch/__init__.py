"""Starting under torchrun, Slurm or MPI.

The names listed here read the launcher's environment, and need no torch. `join` builds on the
rest of the package to start `torch.distributed`, so it is imported by its own name.
"""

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
from .exit_status import fail_at_exit
from .mpi import abort_mpiexec, outlasting_mpiexec
from .sockets import is_loopback, listen, raise_open_files_limit

__all__ = [
    "LaunchInfo",
    "abort_mpiexec",
    "describe_conflict",
    "detect_launch",
    "fail_at_exit",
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
