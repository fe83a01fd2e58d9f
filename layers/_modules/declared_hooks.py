"""Keeping declarations in force on a module whose class is not ours.

Our layers override methods for this. Here the same is done to the one instance.
"""

import weakref
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn

from parallel_state import ShardSpec, StateError, _torch_private
from parallel_state._sharding import local

from .declaration import (
    Declaration,
    converting,
    declared_parameters,
    equip_all,
    initialize_all,
    own_shard_specs,
)
from .state_dicts import mark_state_dict_of, register_module


def record_declaration(
    module: nn.Module, name: str, spec: ShardSpec, declaration: Declaration
) -> None:
    attributes = vars(module)
    specs = own_shard_specs(module)
    declarations = attributes.setdefault("_declarations", {})
    specs[name] = spec
    declarations[name] = declaration
    equip_all(module)
    mark_state_dict_of(module)

    is_watched = isinstance(_torch_private.parameters_of(module), _EquippingParameters)
    if not is_watched and not declaration.is_of_layer:
        _torch_private.store_parameters_in(module, _EquippingParameters(specs, declarations))
        _torch_private.override_convert(module, _Method(_convert, module))
        module.register_load_state_dict_post_hook(_after_load)
        attributes["reset_parameters"] = _Method(_reset_parameters, module)


class _EquippingParameters(dict[str, Any]):
    """A module's parameters by name. Whatever takes a declared one's place is equipped like it.

    FSDP2, `deepcopy`, `load_state_dict(assign=True)` and plain assignment all write here, and
    torch has no hook that sees them all.
    """

    def __init__(
        self,
        specs: dict[str, ShardSpec],
        declarations: dict[str, Declaration],
        parameters: Mapping[str, Any] | None = None,
    ) -> None:
        self._specs = specs
        self._declarations = declarations
        for name, parameter in (parameters or {}).items():
            self[name] = parameter

    def __setitem__(self, name: str, parameter: Any) -> None:
        super().__setitem__(name, parameter)
        if name in self._declarations and isinstance(parameter, torch.Tensor):
            self._declarations[name].equip(parameter, self._specs[name])

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self._specs, self._declarations, dict(self))


class _Method:
    """A method of one module. A bound method would make a cycle, and keep its memory in use."""

    def __init__(self, function: Callable[..., Any], module: nn.Module) -> None:
        self._function = function
        self._module = weakref.ref(module)
        register_module(module)  # nothing else of ours runs when the module is copied

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        module = self._module()
        if module is None:
            raise StateError(
                "The module whose parameters were declared is gone, and a shallow copy cannot be "
                "converted or reset without it. Keep it, or use copy.deepcopy()."
            )
        return self._function(module, *args, **kwargs)

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self._function, self._module())  # a copy's is the copy's


def _convert(module: nn.Module, *args: Any, **kwargs: Any) -> nn.Module:
    with converting(module):
        return _torch_private.convert(module, *args, **kwargs)


def _after_load(module: nn.Module, _incompatible_keys: object) -> None:
    equip_all(module)  # torch may have swapped other memory into the parameters


def _reset_parameters(module: nn.Module, *args: Any, **kwargs: Any) -> None:
    """The class's own method, if it has one, and then the declared initial values."""
    if hasattr(type(module), "reset_parameters"):
        with _ties_kept(module):
            type(module).reset_parameters(module, *args, **kwargs)  # type: ignore[attr-defined]
    initialize_all(module)


@contextmanager
def _ties_kept(module: nn.Module) -> Iterator[None]:
    """Undo the class's own values for a tied parameter that has them from another end."""
    kept = []
    for declaration, parameter, _ in declared_parameters(module):
        if not declaration.may_fill(parameter):
            kept.append((local(parameter), local(parameter).clone()))
    yield
    for held, values in kept:
        held.copy_(values)
