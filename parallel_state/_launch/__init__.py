"""Starting under torchrun, Slurm or MPI.

The names listed here read the launcher's environment, and need no torch. `join` builds on the
rest of the package to start `torch.distributed`, so it is imported by its own name.
"""

from . import mpi
from .detect import (
    LaunchInfo,
    detect_launch,
    is_launched_alone,
    job_size,
)
from .exit_status import fail_at_exit
from .mpi import abort_mpiexec, outlasting_mpiexec
from .sockets import is_loopback, listen, raise_open_files_limit
