"""The insides of `nn.Module` and of its wrappers."""

import sys
from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel

# Where `torch.compile` and `checkpoint_wrapper` keep the module that they wrap.
_WRAPPED_KEYS = ("_orig_mod", "_checkpoint_wrapped_module")


def parameters_of(module: nn.Module) -> dict[str, Any]:
    """The module's own parameters by name, as it stores them: some may be None, or the same."""
    return module._parameters


def tensors_of(module: nn.Module) -> dict[str, Any]:
    """The same, with the module's own buffers that belong in its state dict."""
    if not module._buffers:
        return module._parameters
    transient = module._non_persistent_buffers_set
    buffers = {name: buffer for name, buffer in module._buffers.items() if name not in transient}
    return {**module._parameters, **buffers}


def children_of(module: nn.Module) -> dict[str, Any]:
    """The module's children by name. Unlike `named_children`, it keeps repeats and None."""
    return module._modules


def forward_pre_hooks(module: nn.Module) -> list[Callable[..., Any]]:
    return list(module._forward_pre_hooks.values())


def fsdp_units(modules: Iterable[nn.Module]) -> list[Any]:
    """Those that `fully_shard` was called on."""
    fsdp = sys.modules.get("torch.distributed.fsdp")  # slow to import, and needed to shard
    if fsdp is None:
        return []
    return [module for module in modules if isinstance(module, fsdp.FSDPModule)]


def wrapped_key(module: nn.Module) -> str | None:
    """If `module` is one of torch's wrappers, the name of the child that it wraps."""
    if isinstance(module, DistributedDataParallel):
        return "module"
    for key in _WRAPPED_KEYS:
        if key in module._modules:
            return key
    return None


def forward_hooks(module: nn.Module) -> list[Any]:
    return list(module._forward_hooks.values())


def unwrapped(module: nn.Module) -> nn.Module:
    """What is inside any number of torch's wrappers."""
    key = wrapped_key(module)
    return module if key is None else unwrapped(getattr(module, key))


def store_parameters_in(module: nn.Module, table: dict[str, Any]) -> None:
    """Have the module keep its parameters in `table`, which so sees every replacement."""
    table.update(module._parameters)
    module._parameters = table


def convert(module: nn.Module, *args: Any, **kwargs: Any) -> Any:
    """What `to`, `to_empty` and their kin do to a module, as its class defines it."""
    return type(module)._apply(module, *args, **kwargs)


def override_convert(module: nn.Module, method: Callable[..., Any]) -> None:
    """Have `to`, `to_empty` and their kin call `method` for this one module."""
    vars(module)["_apply"] = method


class ObservantModule(nn.Module):
    """A module with a method for each event that torch reports only to private ones."""

    def _converting(self) -> AbstractContextManager[None]:
        """Surrounds `to`, `to_empty` and their kin."""
        return nullcontext()

    def _loading(self, state: dict[str, Any], prefix: str) -> AbstractContextManager[None]:
        """Surrounds the load of the module's own tensors. It may take keys out of `state`."""
        return nullcontext()

    def _other_state(self) -> dict[str, torch.Tensor]:
        """What the state dict holds beside parameters and buffers."""
        return {}

    def _apply(self, fn: Callable[[torch.Tensor], torch.Tensor], recurse: bool = True) -> Any:
        with self._converting():
            return super()._apply(fn, recurse)

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *args: Any) -> None:
        with self._loading(state_dict, prefix):
            super()._load_from_state_dict(state_dict, prefix, *args)

    def _save_to_state_dict(
        self, destination: dict[str, Any], prefix: str, keep_vars: bool
    ) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        for key, tensor in self._other_state().items():
            destination[prefix + key] = tensor
