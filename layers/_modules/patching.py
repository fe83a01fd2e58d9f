"""Replacing a method of one module, whose class is not ours, in a way that survives `deepcopy`."""

import weakref
from collections.abc import Callable
from functools import partial
from typing import Any

from torch import nn

from parallel_state import StateError

from .state_dicts import register_module


class WeakMethod:
    """A method that holds its module weakly. A bound one would make a cycle, and keep memory."""

    def __init__(self, function: Callable[..., object], module: nn.Module) -> None:
        self._function = function
        self._module = weakref.ref(module)
        register_module(module)  # nothing else of ours runs when the module is copied

    @property
    def module(self) -> nn.Module:
        module = self._module()
        if module is None:
            raise StateError(
                "The module that was declared or parallelized is gone, and a shallow copy cannot "
                "be used without it. Keep it, or use copy.deepcopy()."
            )
        return module

    def __call__(self, /, *args: object, **kwargs: object) -> object:
        return self._function(self.module, *args, **kwargs)

    def __reduce__(self) -> tuple[object, ...]:
        return type(self), (self._function, self._module())  # binds to the copied module


class _Override(WeakMethod):
    """A method that is also given the one that it replaces: the class's, or an earlier patch."""

    def __init__(
        self, function: Callable[..., object], module: nn.Module, name: str, earlier: Any
    ) -> None:
        super().__init__(function, module)
        self._name = name
        self._earlier = earlier
        # In `build().generate()` nothing else holds the module. `forward` is called through it.
        self._owner = None if name == "forward" else module

    @property
    def __wrapped__(self) -> Callable[..., object]:
        """The replaced method. `inspect.signature` follows this attribute, and so does generate."""
        module = self.module
        # After a graph break, the compiler would look a bound method up again, and find this one.
        return self._earlier or partial(getattr(type(module), self._name), module)

    def __call__(self, /, *args: object, **kwargs: object) -> object:
        return self._function(self.module, self.__wrapped__, *args, **kwargs)

    def __reduce__(self) -> tuple[object, ...]:
        return type(self), (self._function, self._module(), self._name, self._earlier)


def override(module: nn.Module, name: str, function: Callable[..., object]) -> None:
    """Have `module.name(...)` call `function(module, replaced_method, ...)`.

    `function` must not be a closure over the model, or a copy would go on using the original.
    """
    vars(module)[name] = _Override(function, module, name, vars(module).get(name))
