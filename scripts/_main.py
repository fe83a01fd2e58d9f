"""The command line: picks a command, and turns its failure into one message."""

import argparse
import importlib
import os
import pkgutil
import sys
import time
from collections.abc import Sequence
from contextlib import suppress

from . import _commands
from ._shadows import find_shadows

_DEFER_SECONDS = 3


def build_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="parallel-state", description="Train on any parallel layout, and check it.")
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    for found in pkgutil.iter_modules(_commands.__path__):
        module = importlib.import_module(f"{_commands.__name__}.{found.name}")
        command = commands.add_parser(found.name, help=module.__doc__, description=module.__doc__, allow_abbrev=False)
        command.set_defaults(run=module.run)
        module.add_arguments(command)
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    """Returns 0, 1 for a failure, 2 for bad input, or 130 after Ctrl-C."""
    if shadows := find_shadows(["parallel_state"], sys.path):  # looked for first, since nothing else can be imported
        print(f"parallel-state: error: {shadows[0]}", file=sys.stderr)
        return 1
    from parallel_state import ArgumentError, ParallelStateError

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
        return 2 if isinstance(error, ArgumentError) else 1


def _say_once(message: str) -> None:
    """All ranks of a launched job usually fail alike. The first of a host speaks, and its launcher ends the rest."""
    from parallel_state import LaunchError, detect_launch

    with suppress(LaunchError, KeyboardInterrupt):
        if detect_launch().local_rank != 0:
            time.sleep(_DEFER_SECONDS)
    print(f"parallel-state: {message}", file=sys.stderr)
