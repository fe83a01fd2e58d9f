"""A dry run's options, and starting its process, since only a new one can preload the stub."""

import json
import os
import sys
from dataclasses import asdict, dataclass
from typing import NoReturn

from .._user_script import NO_SAVES, Script
from .build import build, cache_folder, environment

VALUES = ("none", "small", "all")

# Python puts the working folder first on its path, where a script's imports would not have it.
_WITHOUT_WORKING_FOLDER = "import sys; sys.path = [entry for entry in sys.path if entry]; "


@dataclass(frozen=True)
class DryRunOptions:
    """What a dry run has been asked for. It travels to the job's process as JSON.

    Attributes:
        ranks: The ranks that run, in ascending order.
        values: One of `VALUES`: which results are computed.
        json_descriptor: An open file for the report.
    """

    world: int
    ranks: list[int]
    values: str
    script: Script
    json_descriptor: int | None


def start(options: DryRunOptions, *, allow_writes: bool) -> NoReturn:
    """Replace this process with the dry run's, in which `job.main` runs.

    Raises:
        BuildError: The stub cannot be built.
    """
    stub_folder = build()
    variables = environment(stub_folder, is_simulated=options.values != "all")
    command = [*_python("_dry_run.job"), json.dumps(asdict(options))]
    if allow_writes:
        variables |= NO_SAVES
    else:
        command = [*_python("_user_script.sandbox"), str(cache_folder()), *command]
    if options.json_descriptor is not None:
        os.set_inheritable(options.json_descriptor, True)
    os.execve(command[0], command, variables)


def _python(module: str) -> list[str]:
    """The command that runs `main` of one of our modules in a new interpreter."""
    package = __name__.partition(".")[0]
    code = f"{_WITHOUT_WORKING_FOLDER}from {package}.{module} import main; sys.exit(main())"
    return [sys.executable, "-c", code]
