"""What the installed megatron-core's `parallel_state` defines, read from its source.

The module cannot be imported for that: the stand-in is needed in the middle of Megatron's import.
"""

import ast
import importlib.util
import re
import warnings
from inspect import Parameter, Signature
from pathlib import Path
from typing import NamedTuple

from .._errors import StateError

OLDEST_KNOWN = (0, 16)
NEWEST_KNOWN = (0, 21)
_KNOWN = " to ".join(f"{major}.{minor}" for major, minor in (OLDEST_KNOWN, NEWEST_KNOWN))


class Release(NamedTuple):
    """The version of one release of megatron-core, and the names in its `parallel_state`."""

    version: tuple[int, int]
    patch: int
    functions: dict[str, Signature]
    globals: set[str]
    classes: set[str]  # with whatever it imports from the rest of Megatron

    def __str__(self) -> str:
        return "megatron-core {}.{}.{}".format(*self.version, self.patch)


def core_folder() -> Path | None:
    """The folder that `megatron.core` would be imported from, if it is installed."""
    spec = importlib.util.find_spec("megatron")
    places = (spec and spec.submodule_search_locations) or ()
    folders = (Path(place, "core") for place in places)
    return next((folder for folder in folders if (folder / "parallel_state.py").exists()), None)


def require_known(folder: Path) -> tuple[int, ...]:
    """The version in `folder`. Refuses a newer one, whose groups may have other members."""
    info = folder / "package_info.py"
    text = info.read_text("utf-8") if info.exists() else ""
    version = tuple(map(int, re.findall(r"^(?:MAJOR|MINOR|PATCH) = (\d+)", text, re.MULTILINE)))
    if len(version) != 3 or version[:2] > NEWEST_KNOWN:
        which = ".".join(map(str, version)) or "of an unknown version"
        raise StateError(
            f"{folder} holds megatron-core {which}, but the stand-in knows only {_KNOWN}. Install "
            "one of those, or upgrade parallel-state. Or leave install_as_megatron() out, and give "
            "the model context.process_group_collection()."
        )
    return version


def read_release(folder: Path) -> Release:
    major, minor, patch = require_known(folder)
    release = Release((major, minor), patch, functions={}, globals=set(), classes=set())
    if release.version < OLDEST_KNOWN:
        warnings.warn(
            f"The stand-in is tested with megatron-core {_KNOWN}, and this is {release}. It "
            "raises for a function or an argument that those lack.",
            RuntimeWarning,
            stacklevel=2,
        )
    for node in ast.parse((folder / "parallel_state.py").read_bytes()).body:
        match node:
            case ast.FunctionDef(name=name, args=arguments):
                release.functions[name] = _signature(arguments)
            case ast.ClassDef(name=name):
                release.classes.add(name)
            case ast.Assign(targets=[ast.Name(id=name)]) | ast.AnnAssign(target=ast.Name(id=name)):
                release.globals.add(name)
            case ast.ImportFrom(module=str(module)) if node.level or module.startswith("megatron"):
                release.classes.update(alias.asname or alias.name for alias in node.names)
    return release


def _signature(arguments: ast.arguments) -> Signature:
    defaults = [_literal(default) for default in arguments.defaults]
    defaults = [Parameter.empty] * (len(arguments.args) - len(defaults)) + defaults
    return Signature(
        [
            Parameter(argument.arg, Parameter.POSITIONAL_OR_KEYWORD, default=default)
            for argument, default in zip(arguments.args, defaults, strict=True)
        ]
    )


def _literal(node: ast.expr) -> object:
    try:
        return ast.literal_eval(node)
    except ValueError:
        return ast.unparse(node)
