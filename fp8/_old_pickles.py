"""The names by which pickles of earlier releases know this package's classes."""

from parallel_state._old_pickles import alias_modules, renaming, upgrade_on_load

from ._delayed import Fp8Meta

_MOVED = {
    "fp8._manager": "fp8._delayed.manager",
    "fp8._scaling": "fp8._delayed.scaling",
    "fp8._state": "fp8._delayed.state",
}


def register() -> None:
    alias_modules(_MOVED)
    upgrade_on_load(Fp8Meta, renaming(placement="coordinates"))
