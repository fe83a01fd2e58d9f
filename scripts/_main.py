"""The command line: picks a command, and turns its failure into one message."""

import argparse
import importlib
import pkgutil
import sys
from collections.abc import Sequence

from parallel_state import ArgumentError, ParallelStateError

from . import _commands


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
    arguments = build_parser().parse_args(argv)
    try:
        return arguments.run(arguments)
    except KeyboardInterrupt:
        print("parallel-state: interrupted; every rank has been stopped.", file=sys.stderr)
        return 130
    except ParallelStateError as error:
        print(f"parallel-state: error: {error}", file=sys.stderr)
        return 2 if isinstance(error, ArgumentError) else 1
