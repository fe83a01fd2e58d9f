"""The names by which pickles of earlier releases know this package's classes."""

from parallel_state._old_pickles import alias_class, alias_modules, renaming

from ._delayed import Fp8Meta

_MOVED = {
    "fp8._manager": "fp8._delayed.manager",
    "fp8._scaling": "fp8._delayed.scaling",
    "fp8._state": "fp8._delayed.state",
}


def register() -> None:
    alias_modules(_MOVED)
    alias_class("fp8._state", "Fp8Meta", Fp8Meta, renaming(placement="coordinates"))
