"""The hooks that keep `declare`'s declarations in force on a module whose class is not ours.

`Layer` overrides conversion, loading and `reset_parameters`. Here one instance is patched instead.
"""

import weakref
from collections.abc import Callable, Mapping

import torch
from torch import nn

from parallel_state import ShardSpec, StateError, _torch_private
from parallel_state._sharding import local

from .declaration import (
    Declaration,
    apply_declarations,
    converting,
    declared_parameters,
    initialize_all,
    own_shard_specs,
)
from .state_dicts import mark_state_dict_of, register_module


def record_declaration(
    module: nn.Module, name: str, spec: ShardSpec, declaration: Declaration
) -> None:
    """Store a parameter's declaration on `module`, and patch the module if it is not ours."""
    attributes = vars(module)
    specs = own_shard_specs(module)
    declarations = attributes.setdefault("_declarations", {})
    specs[name] = spec
    declarations[name] = declaration
    apply_declarations(module)
    mark_state_dict_of(module)

    is_patched = isinstance(_torch_private.parameters_of(module), _DeclaredParameterDict)
    if not is_patched and not declaration.is_of_layer:
        _torch_private.store_parameters_in(module, _DeclaredParameterDict(specs, declarations))
        _torch_private.override_convert(module, _WeakMethod(_convert, module))
        module.register_load_state_dict_post_hook(_after_load)
        attributes["reset_parameters"] = _WeakMethod(_reset_parameters, module)


class _DeclaredParameterDict(dict[str, torch.Tensor | None]):
    """A module's `_parameters`, which applies a declaration to any tensor put under its name.

    FSDP2, `deepcopy`, `load_state_dict(assign=True)` and plain assignment all write here, and
    torch has no hook that sees them all.
    """

    def __init__(
        self,
        specs: dict[str, ShardSpec],
        declarations: dict[str, Declaration],
        parameters: Mapping[str, torch.Tensor | None] | None = None,
    ) -> None:
        self._specs = specs
        self._declarations = declarations
        for name, parameter in (parameters or {}).items():
            self[name] = parameter

    def __setitem__(self, name: str, parameter: torch.Tensor | None) -> None:
        super().__setitem__(name, parameter)
        if name in self._declarations and isinstance(parameter, torch.Tensor):
            self._declarations[name].apply_to(parameter, self._specs[name])

    def __reduce__(self) -> tuple[object, ...]:
        return type(self), (self._specs, self._declarations, dict(self))


class _WeakMethod:
    """A method that holds its module weakly. A bound one would make a cycle, and keep memory."""

    def __init__(self, function: Callable[..., object], module: nn.Module) -> None:
        self._function = function
        self._module = weakref.ref(module)
        register_module(module)  # nothing else of ours runs when the module is copied

    def __call__(self, *args: object, **kwargs: object) -> object:
        module = self._module()
        if module is None:
            raise StateError(
                "The module whose parameters were declared is gone, and a shallow copy cannot be "
                "converted or reset without it. Keep it, or use copy.deepcopy()."
            )
        return self._function(module, *args, **kwargs)

    def __reduce__(self) -> tuple[object, ...]:
        return type(self), (self._function, self._module())  # binds to the copied module


def _convert(module: nn.Module, *args: object, **kwargs: object) -> nn.Module:
    with converting(module):
        return _torch_private.convert(module, *args, **kwargs)


def _after_load(module: nn.Module, _incompatible_keys: object) -> None:
    apply_declarations(module)  # torch may have swapped other memory into the parameters


def _reset_parameters(module: nn.Module, *args: object, **kwargs: object) -> None:
    """Call the class's `reset_parameters`, if it has one, and then the declared initializers."""
    if hasattr(type(module), "reset_parameters"):
        # The class's method must not change a tied parameter that another module initialises.
        kept = []
        for declaration, parameter, _ in declared_parameters(module):
            if not declaration.may_fill(parameter):
                kept.append((local(parameter), local(parameter).clone()))
        type(module).reset_parameters(module, *args, **kwargs)  # type: ignore[attr-defined]
        for tensor, values in kept:
            tensor.copy_(values)
    initialize_all(module)
