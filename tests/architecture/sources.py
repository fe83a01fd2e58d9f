"""The project's source files, read as syntax trees."""

import ast
import importlib.util
import re
from functools import cache
from pathlib import Path
from typing import NamedTuple

ROOT = Path(__file__).parents[2]
FOLDERS = {
    "parallel_state": "parallel_state",
    "fp8": "fp8",
    "layers": "layers",
    "parallel_state_cli": "scripts",
}


def _files_of(package, folder):
    """By module name, where that of a package ends in `.__init__`."""
    return {
        ".".join([package, *path.relative_to(ROOT / folder).with_suffix("").parts]): path
        for path in sorted((ROOT / folder).rglob("*.py"))
    }


SOURCES = {
    module: path
    for package, folder in FOLDERS.items()
    for module, path in _files_of(package, folder).items()
}
EXAMPLES = _files_of("examples", "examples")
PACKAGES = {module.rpartition(".")[0] for module in SOURCES}


class Import(NamedTuple):
    """`from source import name`, or with no name, `import source`."""

    source: str
    name: str | None

    @property
    def target(self):
        """The module whose code it asks for."""
        path = f"{self.source}.{self.name}"
        is_submodule = path in SOURCES or path in PACKAGES
        return path if is_submodule else self.source


@cache
def tree_of(module):
    return ast.parse((SOURCES | EXAMPLES)[module].read_text())


def imports_of(module, *, top_level_only=False):
    tree = tree_of(module)
    for node in tree.body if top_level_only else ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from (Import(alias.name, None) for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            relative = "." * node.level + (node.module or "")
            source = importlib.util.resolve_name(relative, module.rpartition(".")[0])
            yield from (Import(source, alias.name) for alias in node.names)


@cache
def offered_by(package):
    """What its `__init__` imports from the files in it, or defines."""
    init = f"{package}.__init__"
    imports = (node for node in tree_of(init).body if isinstance(node, ast.ImportFrom))
    imported = {one.asname or one.name for node in imports if node.level == 1 for one in node.names}
    return imported | set(names_defined_at_the_top(init))


@cache
def words_in(module):
    return set(re.findall(r"\w+", SOURCES[module].read_text()))


def names_defined_at_the_top(module):
    """Of its functions and classes."""
    body = tree_of(module).body
    return [node.name for node in body if isinstance(node, ast.FunctionDef | ast.ClassDef)]


def is_inside(module, folder):
    return f"{module}.".startswith(f"{folder}.")


def is_ours(module):
    return module.split(".")[0] in FOLDERS


def is_private(name):
    return name.startswith("_") and not name.endswith("__")
