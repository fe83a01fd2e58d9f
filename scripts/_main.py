"""The command line: picks a command, and turns its failure into one message."""

import argparse
import errno
import importlib
import os
import pkgutil
import socket
import sys
import time
import zlib
from collections.abc import Sequence
from contextlib import suppress

from . import _commands
from ._shadowed_modules import find_shadows

_LINGER_SECONDS = 2


def build_parser() -> argparse.ArgumentParser:
    from parallel_state import __version__  # only now, as `main` first looks for shadowed modules

    parser = argparse.ArgumentParser(
        prog="parallel-state", description="Train on any parallel layout, and check it."
    )
    parser.add_argument("--version", action="version", version=__version__)
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    for found in pkgutil.iter_modules(_commands.__path__):
        module = importlib.import_module(f"{_commands.__name__}.{found.name}")
        command = commands.add_parser(
            found.name.replace("_", "-"),
            help=module.__doc__,
            description=module.__doc__,
            allow_abbrev=False,
        )
        command.set_defaults(run=module.run)
        module.add_arguments(command)
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    """Run a command. Returns 0, 1 (failure), 2 (bad input), 130 (Ctrl-C) or 143 (SIGTERM)."""
    # Checked first, since a user's parallel_state.py would break every import below.
    if shadows := find_shadows(["parallel_state"], sys.path):
        print(f"parallel-state: error: {shadows[0]}", file=sys.stderr)
        return 1
    from parallel_state import ArgumentError, ParallelStateError
    from parallel_state._launch import abort_mpiexec

    arguments = build_parser().parse_args(argv)
    try:
        status = arguments.run(arguments)
        sys.stdout.flush()
        return status
    except KeyboardInterrupt:
        _print_once("interrupted; every rank has been stopped.")
        return 130
    except BrokenPipeError:  # as under `| head`
        os.dup2(os.open(os.devnull, os.O_WRONLY), 1)
        return 1
    except ParallelStateError as error:
        _print_once(f"error: {error}")
        status = 2 if isinstance(error, ArgumentError) else 1
        abort_mpiexec(status)
        return status


def _print_once(message: str) -> None:
    """Print an error on the first rank that has it, of those that share a launcher's process.

    The ranks usually fail alike. But no fixed one can print, since it may be the one that is late.
    """
    from parallel_state import LaunchError, detect_launch

    line = f"parallel-state: {message}"
    try:
        has_peers = detect_launch().world_size > 1
    except LaunchError:
        has_peers = False
    if not has_peers or sys.platform != "linux":
        print(line, file=sys.stderr)
        return
    # A name in the abstract namespace is a lock that leaves nothing behind.
    with socket.socket(socket.AF_UNIX) as lock, suppress(KeyboardInterrupt):
        try:
            lock.bind(
                f"\0parallel-state {os.getppid()} {zlib.crc32(line.encode(errors='replace'))}"
            )
            is_first = True
        except OSError as error:
            is_first = error.errno != errno.EADDRINUSE
        if is_first:
            print(line, file=sys.stderr, flush=True)
        time.sleep(_LINGER_SECONDS)  # for slower ranks to find it taken
