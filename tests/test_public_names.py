"""Every public name, signature and flag is a promise.

`python -m tests.test_public_names` prints today's.
"""

import argparse
import enum
import inspect
import re
from pathlib import Path

import fp8
import layers
import parallel_state as ps
from layers._modules.config import LayerOptions
from parallel_state_cli._main import build_parser

OURS = ("parallel_state", "fp8", "layers")


def signature(function):
    found = inspect.signature(function)
    bare = [p.replace(annotation=p.empty) for p in found.parameters.values() if p.name != "self"]
    return re.sub(
        r"<(Format\.\w+): .*?>",
        r"\1",
        str(found.replace(parameters=bare, return_annotation=found.empty)),
    )


def describe(path, value):
    if inspect.ismodule(value):
        for name in value.__all__:
            yield from describe(f"{path}.{name}", getattr(value, name))
    elif inspect.isclass(value) and issubclass(value, Exception):
        yield f"{path}: {', '.join(base.__name__ for base in value.__bases__)}"
    elif inspect.isclass(value) and issubclass(value, enum.Enum):
        yield from (f"{path}.{member.name}" for member in value)
    elif inspect.isclass(value):
        # These have factories.
        yield path + ("" if value in (ps.ParallelContext, ps.ShardSpec) else signature(value))
        owners = [base for base in value.__mro__ if base.__module__.startswith(OURS)]
        for name in {name for base in owners for name in vars(base) if not name.startswith("_")} - {
            "extra_repr"
        }:
            member = getattr(value, name)
            yield f"{path}.{name}" + (signature(member) if inspect.isroutine(member) else "")
    else:
        yield path + (signature(value) if callable(value) else "")


def public_names():
    lines = [line for module in (ps, fp8, layers) for line in describe(module.__name__, module)]
    lines += [
        f"layers.*({name}=)" for name in LayerOptions.__annotations__ if not name.startswith("_")
    ]
    (commands,) = (
        action
        for action in build_parser()._actions
        if isinstance(action, argparse._SubParsersAction)
    )
    for command, parser in commands.choices.items():
        names = ((action.option_strings or [action.metavar])[-1] for action in parser._actions)
        lines += [f"parallel-state {command} {name}" for name in names]
    return sorted(lines)


def test_public_names_and_signatures_are_as_pinned():
    assert public_names() == (Path(__file__).parent / "public_names.txt").read_text().splitlines()


if __name__ == "__main__":
    print("\n".join(public_names()))
