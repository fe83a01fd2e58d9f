"""The insides of `nn.Module`, and of the modules in which torch wraps one."""

from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import ActivationWrapper
from torch.nn.parallel import DistributedDataParallel
from torch.nn.parallel.distributed import _find_tensors

# Where `torch.compile` and `checkpoint_wrapper` keep the module that they wrap.
_WRAPPED_KEYS = ("_orig_mod", "_checkpoint_wrapped_module")


def parameters_of(module: nn.Module) -> dict[str, Any]:
    """The module's own parameters by name, as it stores them: some may be None, or the same."""
    return module._parameters


def parameters_named(module: nn.Module, names: Iterable[str]) -> dict[str, Any]:
    """`getattr(module, name)` for each name, without the slow fallback that finds a parameter."""
    if torch.compiler.is_compiling():
        return {name: getattr(module, name) for name in names}
    stored, own = module._parameters, vars(module)
    return {
        name: stored[name] if name in stored and name not in own else getattr(module, name)
        for name in names
    }


def tensors_of(module: nn.Module) -> dict[str, Any]:
    """The module's own parameters and persistent buffers by name, as it stores them."""
    if not module._buffers:
        return module._parameters
    transient = module._non_persistent_buffers_set
    buffers = {name: buffer for name, buffer in module._buffers.items() if name not in transient}
    return {**module._parameters, **buffers}


def children_of(module: nn.Module) -> dict[str, nn.Module | None]:
    """The module's children by name. Unlike `named_children`, it keeps repeats and None."""
    return module._modules


def forward_pre_hooks(module: nn.Module) -> list[Callable[..., object]]:
    return list(module._forward_pre_hooks.values())


def forward_hooks(module: nn.Module) -> list[Callable[..., object]]:
    return list(module._forward_hooks.values())


def has_hooks(module: nn.Module) -> bool:
    """Whether a call of `module` runs a hook, in either pass."""
    forward = module._forward_pre_hooks or module._forward_hooks
    return bool(forward or module._backward_pre_hooks or module._backward_hooks)


def share_hooks(old: nn.Module, new: nn.Module) -> None:
    """Have `new`, which takes the place of `old`, run its hooks. The old handles stay valid."""
    for name, table in vars(old).items():
        if name.startswith(("_forward_", "_backward_", "_is_full_backward_hook")):
            vars(new)[name] = table


def replace_data(parameter: torch.Tensor, values: torch.Tensor) -> None:
    """Give `parameter` values of another shape. It stays the object that an optimiser may hold."""
    # Autograd remembers the old shape while any old graph lives, unless the dtype changes.
    parameter.grad = None
    parameter.data = values.new_empty(0, dtype=torch.complex128)
    parameter.data = values


def tensors_within(value: object) -> list[torch.Tensor]:
    """The tensors in a module's arguments or output, as DDP finds them."""
    return list(_find_tensors(value))


def wrapped_key(module: nn.Module) -> str | None:
    """If `module` is one of torch's wrappers, the name of the child that it wraps."""
    if isinstance(module, DistributedDataParallel):
        return "module"
    for key in _WRAPPED_KEYS:
        if key in module._modules:
            return key
    return None


def unwrapped(module: nn.Module) -> nn.Module:
    """The module that is inside any number of torch's wrappers."""
    key = wrapped_key(module)
    return module if key is None else unwrapped(getattr(module, key))


def is_compiled(module: nn.Module) -> bool:
    """Whether `module` is a result of `torch.compile`, or its own `compile` has been called."""
    return module._compiled_call_impl is not None or "_orig_mod" in module._modules


def store_parameters_in(module: nn.Module, table: dict[str, Any]) -> None:
    """Have the module keep its parameters in `table`, which so sees every replacement."""
    table.update(module._parameters)
    module._parameters = table


def convert(module: nn.Module, *args: object, **kwargs: object) -> nn.Module:
    """Run the class's own `_apply`, through which `to`, `to_empty` and the like convert tensors."""
    return type(module)._apply(module, *args, **kwargs)


def override_convert(module: nn.Module, method: Callable[..., object]) -> None:
    """Have `to`, `to_empty` and the like call `method` in place of `_apply`, on this module."""
    vars(module)["_apply"] = method


class PassThroughWrapper(ActivationWrapper):
    """A module that only calls the one that it wraps, and has its attributes and its state dict."""

    def forward(self, *args: object, **kwargs: object) -> object:
        return self._checkpoint_wrapped_module(*args, **kwargs)


class ObservantModule(nn.Module):
    """A module whose subclass can take part in conversions, loads and saves, which lack hooks."""

    def _converting(self) -> AbstractContextManager[None]:
        """A context manager around `to`, `to_empty` and the like."""
        return nullcontext()

    def _loading(self, state: dict[str, Any], prefix: str) -> AbstractContextManager[None]:
        """A context manager around the load of the module's own tensors. It may edit `state`."""
        return nullcontext()

    def _other_state(self) -> dict[str, torch.Tensor]:
        """The tensors that the state dict holds beside parameters and buffers."""
        return {}

    def _apply(self, fn: Callable[[torch.Tensor], torch.Tensor], recurse: bool = True) -> object:
        with self._converting():
            return super()._apply(fn, recurse)

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *args: object) -> None:
        with self._loading(state_dict, prefix):
            super()._load_from_state_dict(state_dict, prefix, *args)

    def _save_to_state_dict(
        self, destination: dict[str, object], prefix: str, keep_vars: bool
    ) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        for key, tensor in self._other_state().items():
            destination[prefix + key] = tensor
