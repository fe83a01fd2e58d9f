"""Starting a dry run: the stub can be preloaded only into a new process."""

import json
import os
import sys
from dataclasses import asdict
from typing import NoReturn

from .._script import NO_SAVES
from .build import build, cache_folder, environment
from .options import Options

# Python puts the working folder first on its path, where a script's imports would not have it.
_WITHOUT_WORKING_FOLDER = "import sys; sys.path = [entry for entry in sys.path if entry]; "


def start(options: Options, *, allow_writes: bool) -> NoReturn:
    """Replace this process with the job's.

    Raises:
        BuildError: The stub cannot be built.
    """
    stub_folder = build()
    variables = environment(stub_folder, is_simulated=options.values != "all")
    command = [*_python("_dry_run.job"), json.dumps(asdict(options))]
    if allow_writes:
        variables |= NO_SAVES
    else:
        command = [*_python("_sandbox"), str(cache_folder()), *command]
    if options.json_descriptor is not None:
        os.set_inheritable(options.json_descriptor, True)
    os.execve(command[0], command, variables)


def _python(module: str) -> list[str]:
    package = __name__.partition(".")[0]
    code = f"{_WITHOUT_WORKING_FOLDER}from {package}.{module} import main; sys.exit(main())"
    return [sys.executable, "-c", code]
