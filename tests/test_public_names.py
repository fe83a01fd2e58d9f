"""Every name, signature and flag that the manual shows is a promise.

The API reference shows what a package exports and, of a class, each member that has a docstring or
stands under "Attributes". `python -m tests.test_public_names` prints today's names.
"""

import argparse
import enum
import inspect
import re
import sys
import typing
from pathlib import Path

import fp8
import layers
import parallel_state as ps
from layers._modules.config import LayerOptions
from parallel_state_cli._main import build_parser

OURS = ("parallel_state", "fp8", "layers")
# Users get these from factories.
NEVER_CONSTRUCTED = (ps.ParallelContext, ps.ShardSpec)
LAYER_KEYWORDS = {name for name in LayerOptions.__annotations__ if not name.startswith("_")}


def signature(function):
    found = inspect.signature(function)
    bare = [p.replace(annotation=p.empty) for p in found.parameters.values() if p.name != "self"]
    return re.sub(
        r"<(Format\.\w+): .*?>",
        r"\1",
        str(found.replace(parameters=bare, return_annotation=found.empty)),
    )


def members_shown(kind):
    """Its documented methods and properties, its fields and its documented attributes."""
    names = set(getattr(kind, "_fields", getattr(kind, "__dataclass_fields__", ())))
    for owner in (base for base in kind.__mro__ if base.__module__.startswith(OURS)):
        for name, member in vars(owner).items():
            if inspect.isroutine(member) or isinstance(member, property):
                names |= {name} if inspect.getdoc(getattr(kind, name)) else set()
        section = (inspect.getdoc(owner) or "").partition("Attributes:\n")[2].split("\n\n")[0]
        for head in re.findall(r"^ {4}([\w, ]+):", section, re.MULTILINE):
            names |= set(head.split(", "))
    return {name for name in names if not name.startswith("_")} - {"extra_repr"}


def classes_in(annotation):
    """Ours that no package exports, which users know only as results."""
    for argument in typing.get_args(annotation):
        yield from classes_in(argument)
    is_ours = inspect.isclass(annotation) and annotation.__module__.startswith(OURS)
    if is_ours and not any(hasattr(package, annotation.__name__) for package in (ps, fp8, layers)):
        yield annotation


def describe_members(path, kind):
    for name in members_shown(kind):
        member = getattr(kind, name, None)
        if inspect.isroutine(member):
            yield from describe(f"{path}.{name}", member)
        else:
            yield f"{path}.{name}"


def describe(path, value):
    if inspect.ismodule(value):
        for name in value.__all__:
            yield from describe(f"{path}.{name}", getattr(value, name))
    elif inspect.isclass(value) and issubclass(value, Exception):
        yield f"{path}: {', '.join(base.__name__ for base in value.__bases__)}"
    elif inspect.isclass(value) and issubclass(value, enum.Enum):
        yield from (f"{path}.{member.name}" for member in value)
    elif inspect.isclass(value):
        yield path + ("" if value in NEVER_CONSTRUCTED else signature(value))
        yield from describe_members(path, value)
    elif callable(value):
        yield path + signature(value)
        result = inspect.signature(value).return_annotation
        if isinstance(result, str):  # a name that is imported only for mypy is not one of ours
            names = vars(sys.modules[value.__module__])
            found = [names[name] for name in re.findall(r"\w+", result) if name in names]
        else:
            found = [result]
        for kind in (kind for one in found for kind in classes_in(one)):
            yield from describe_members(f"{path}()", kind)
    else:
        yield path


def parsers_by_command():
    (commands,) = (
        action
        for action in build_parser()._actions
        if isinstance(action, argparse._SubParsersAction)
    )
    return commands.choices


def public_names():
    lines = [line for module in (ps, fp8, layers) for line in describe(module.__name__, module)]
    lines += [f"layers.*({name}=)" for name in LAYER_KEYWORDS]
    for command, parser in parsers_by_command().items():
        names = ((action.option_strings or [action.metavar])[-1] for action in parser._actions)
        lines += [f"parallel-state {command} {name}" for name in names]
    return sorted(lines)


def test_public_names_and_signatures_are_as_pinned():
    assert public_names() == (Path(__file__).parent / "public_names.txt").read_text().splitlines()


def test_the_pages_show_no_name_that_is_not_pinned():
    pinned = {re.split(r"[(:]", line)[0] for line in public_names()}
    packages = {"ps": "parallel_state", "context": "parallel_state.ParallelContext"}
    root = Path(__file__).parents[1]
    shown = {
        f"{packages.get(owner, owner)}.{name}"
        for page in [root / "README.md", *root.glob("docs/*.md")]
        for owner, name in re.findall(
            r"(?<![\w./'\"-])(ps|context|fp8|layers)\.([A-Za-z]\w*)\b(?!\.)", page.read_text()
        )
    }
    assert "layers.Pipeline" in shown
    modules = {name.rpartition(".")[0] for name in pinned}
    assert shown - pinned - modules == {"fp8.md", "layers.md"}  # links to pages


if __name__ == "__main__":
    print("\n".join(public_names()))
