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
from ._shadows import find_shadows

_LINGER_SECONDS = 2


def build_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="parallel-state", description="Train on any parallel layout, and check it."
    )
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
    """Returns 0, 1 for a failure, 2 for bad input, 130 after Ctrl-C or 143 after SIGTERM."""
    # Looked for first, since nothing else can be imported.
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
        _say_once("interrupted; every rank has been stopped.")
        return 130
    except BrokenPipeError:  # as under `| head`
        os.dup2(os.open(os.devnull, os.O_WRONLY), 1)
        return 1
    except ParallelStateError as error:
        _say_once(f"error: {error}")
        status = 2 if isinstance(error, ArgumentError) else 1
        abort_mpiexec(status)
        return status


def _say_once(message: str) -> None:
    """The ranks of a launched job usually fail alike.

    Of those that share a launcher's process, the first speaks.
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
