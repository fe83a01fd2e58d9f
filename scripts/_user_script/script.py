"""The user's script, which `dry-run` and `verify` run as torchrun would."""

import argparse
import atexit
import faulthandler
import multiprocessing
import os
import runpy
import socket
import sys
import threading
import traceback
from typing import NamedTuple

from parallel_state import ArgumentError
from parallel_state._validation import ceil_div

# The environment of a script that has no sandbox. Our own saves and pruning then touch no file.
NO_SAVES = {"PARALLEL_STATE_NO_SAVES": "1"}


def add_script_flags(parser: argparse._ActionsContainer, *, is_optional: bool = False) -> None:
    parser.add_argument(
        "--allow-writes",
        action="store_true",
        help="let the script change files and use the network",
    )
    parser.add_argument(
        "-m", dest="is_module", action="store_true", help="SCRIPT is a module, as for python -m"
    )
    parser.add_argument("script", nargs="?" if is_optional else None, metavar="SCRIPT")
    parser.add_argument("arguments", nargs=argparse.REMAINDER, metavar="ARGS")


class Script(NamedTuple):
    """A script or a module, with its command-line arguments."""

    target: str  # a path, or a module's name
    arguments: list[str]
    is_module: bool

    @classmethod
    def of(cls, flags: argparse.Namespace) -> "Script":
        if not flags.is_module and not os.path.exists(flags.script):
            raise ArgumentError(
                f"There is no script {flags.script}. For a module, put -m before it."
            )
        return cls(flags.script, flags.arguments, flags.is_module)

    @property
    def import_folder(self) -> str:
        """The folder that Python would put first on its path."""
        return os.getcwd() if self.is_module else os.path.dirname(os.path.realpath(self.target))

    def run(self) -> str | None:
        """Run the script in this process. Returns None, or a failure such as "exited with 3"."""
        faulthandler.enable()
        for stream in (sys.stdout, sys.stderr):  # a rank may be ended at any time
            stream.reconfigure(line_buffering=True, write_through=False)  # type: ignore[union-attr]
        multiprocessing.set_start_method(None, force=True)  # starting this process has set it
        sys.argv = [self.target, *self.arguments]
        sys.path.insert(0, self.import_folder)
        try:
            if self.is_module:
                runpy.run_module(self.target, run_name="__main__", alter_sys=True)
            else:
                runpy.run_path(self.target, run_name="__main__")
        except SystemExit as stop:
            if stop.code:
                return f"exited with {stop.code!r}."
        except BaseException as error:
            return f"failed:\n{_traceback_of(error)}"
        finally:
            sys.stdout.flush()
        # Join threads and run exit hooks as Python does at exit, since this process will be killed.
        threading._shutdown()  # type: ignore[attr-defined]
        atexit._run_exitfuncs()
        return None


def free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


def torchrun_variables(rank: int, world: int, port: int, ranks_per_host: int) -> dict[str, str]:
    """The environment variables that torchrun would give `rank`."""
    host, local_rank = divmod(rank, ranks_per_host)
    variables = {
        "RANK": rank,
        "WORLD_SIZE": world,
        "LOCAL_RANK": local_rank,
        "LOCAL_WORLD_SIZE": min(ranks_per_host, world - host * ranks_per_host),
        "GROUP_RANK": host,
        "GROUP_WORLD_SIZE": ceil_div(world, ranks_per_host),
        "ROLE_NAME": "default",
        "ROLE_RANK": rank,
        "ROLE_WORLD_SIZE": world,
        "TORCHELASTIC_RUN_ID": "none",
        "TORCHELASTIC_RESTART_COUNT": 0,
        "TORCHELASTIC_MAX_RESTARTS": 0,
        "MASTER_ADDR": "localhost",
        "MASTER_PORT": port,
    }
    return {name: str(value) for name, value in variables.items()}


def _traceback_of(error: BaseException) -> str:
    """The traceback of `error`, from the script's first frame on."""
    trace = error.__traceback__
    while trace and trace.tb_frame.f_globals.get("__name__") != "__main__":
        trace = trace.tb_next
    return "".join(traceback.format_exception(type(error), error, trace)).rstrip()
