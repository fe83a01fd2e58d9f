"""Finding a user's module that shadows one of our packages, as any `layers.py` or `fp8.py` does."""

import os
from collections.abc import Iterable, Sequence
from importlib.machinery import PathFinder
from pathlib import Path

PACKAGES = ("parallel_state", "fp8", "layers")
# The checkout or site-packages: all four packages lie side by side.
_HOME = Path(__file__).resolve().parent.parent


def find_shadows(packages: Iterable[str], path: Sequence[str]) -> list[str]:
    """A message for each of `packages` that another module on `path` shadows. Imports nothing."""
    found = []
    for name in packages:
        spec = PathFinder.find_spec(name, list(path))
        if spec is None:  # an editable install, whose finder is asked next
            continue
        place = spec.origin or next(iter(spec.submodule_search_locations or ()), "")
        folder = Path(place).resolve() if spec.origin is None else Path(place).resolve().parent
        if folder != _HOME / name and not _is_another_checkout(folder):
            found.append(
                f"`import {name}` finds {os.path.abspath(place)}, and not ours in {_HOME / name}. "
                "Rename it, or run from another folder."
            )
    return found


def _is_another_checkout(folder: Path) -> bool:
    return all((folder.parent / name / "py.typed").exists() for name in PACKAGES)
