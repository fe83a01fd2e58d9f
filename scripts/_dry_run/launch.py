"""A dry run's options, and starting its process, since only a new one can preload the stub."""

import json
import os
import sys
from collections.abc import Sized
from dataclasses import asdict, dataclass
from typing import NoReturn

from parallel_state._gpus import Gpu

from .._processes import check_local_ranks
from .._user_script import NO_SAVES, Script
from .build import build, environment

VALUES = ("none", "small", "all")
BYTES_OF_A_RANK = 2**28  # an estimate, beside what it shares with the others

# Python puts the working folder first on its path, where a script's imports would not have it.
_JOB = (
    "import sys; sys.path = [entry for entry in sys.path if entry]; "
    f"from {__package__}.job import main; sys.exit(main())"
)


@dataclass(frozen=True)
class DryRunOptions:
    """The flags of a dry run. They travel to the job's process as JSON.

    Attributes:
        ranks: The ranks that run, in ascending order. If there are none, it chooses them.
        values: One of `VALUES`: which results are computed.
        timeout: For how many seconds all ranks may be idle.
    """

    script: Script
    world: int
    ranks: list[int]
    gpu: Gpu
    steps: int
    values: str
    timeout: float
    allow_writes: bool
    json_path: str | None
    trace_path: str | None

    @property
    def is_simulated(self) -> bool:
        """Whether any rank or value is left out."""
        return self.values != "all"


def check_ranks(ranks: Sized) -> None:
    check_local_ranks(len(ranks), BYTES_OF_A_RANK, "Choose fewer with --ranks.")


def start(options: DryRunOptions) -> NoReturn:
    """Replace this process with the dry run's, in which `job.main` runs.

    Raises:
        BuildError: The stub cannot be built.
    """
    variables = environment(build(), is_simulated=options.is_simulated)
    if options.allow_writes:
        variables |= NO_SAVES
    command = [sys.executable, "-c", _JOB, json.dumps(asdict(options))]
    os.execve(sys.executable, command, variables)
