"""Pickles name the modules and classes of the release that wrote them. This keeps them loading.

`torch.save(model)` is such a pickle, and so is a checkpoint of yours that holds a `Layout`.
"""

import importlib
import sys
from collections.abc import Callable, Mapping
from functools import partial
from types import ModuleType
from typing import Any

_Upgrade = Callable[[dict[str, Any]], dict[str, Any]]

# Where the things of each module that is gone are now.
_MOVED = {
    "parallel_state._context": "parallel_state._runtime.context",
    "parallel_state._current": "parallel_state._runtime.current_context",
    "parallel_state._groups": "parallel_state._runtime.groups",
    "parallel_state._initialize": "parallel_state._runtime.initialize",
    "parallel_state._launch.join": "parallel_state._runtime.join",
    "parallel_state._layout": "parallel_state._topology.layout",
    "parallel_state._options": "parallel_state._topology.options",
    "parallel_state._placement": "parallel_state._runtime.coordinates",
    "parallel_state._roles": "parallel_state._topology.roles",
    "parallel_state._tuning": "parallel_state._runtime.tuning",
}


def register() -> None:
    alias_modules(_MOVED, renamed={"Placement": "Coordinates"})


def alias_modules(moved: Mapping[str, str], renamed: Mapping[str, str] | None = None) -> None:
    """Let each old module's name find its successor, which is imported only when it is needed."""
    for old, new in moved.items():
        alias = ModuleType(old, f"Stands in for {new} in old pickles.")
        vars(alias)["__getattr__"] = partial(_find, new, renamed or {})
        sys.modules[old] = alias


def alias_name(module: str, name: str, successor: type) -> None:
    """Let a class that was renamed, or has left its module, be found where it was."""
    setattr(sys.modules[module], name, successor)


def upgrade_on_load(cls: type[Any], upgrade: _Upgrade) -> None:
    """Pass the attributes of each instance that is loaded, or copied, through `upgrade`.

    It must leave today's attributes as they are.
    """
    restore = getattr(cls, "__setstate__", _set_attributes)

    def set_state(instance: Any, state: dict[str, Any]) -> None:
        restore(instance, upgrade(state))

    cls.__setstate__ = set_state


def renaming(**names: str) -> _Upgrade:
    """An `upgrade` that gives attributes their new names."""
    return lambda state: {names.get(key, key): value for key, value in state.items()}


def _set_attributes(instance: Any, state: dict[str, Any]) -> None:
    vars(instance).update(state)


def _find(module: str, renamed: Mapping[str, str], name: str) -> Any:
    if name.startswith("__"):  # tools probe every module for `__file__` and the like
        raise AttributeError(name)
    return getattr(importlib.import_module(module), renamed.get(name, name))
