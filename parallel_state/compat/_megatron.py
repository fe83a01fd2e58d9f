"""A stand-in for `megatron.core.parallel_state`, and the import hook that puts it in place."""

import functools
import importlib.abc
import importlib.util
import sys
from collections.abc import Sequence
from importlib.machinery import ModuleSpec, PathFinder
from types import ModuleType
from typing import Any

from .. import _api
from .._errors import ParallelStateError, StateError
from .._runtime import require
from ._megatron_globals import properties

_NAME = "megatron.core.parallel_state"
# How Megatron's names begin. Ours beside them, such as `use`, must not leak through a star import.
_PREFIXES = (
    "default_",
    "destroy_",
    "get_",
    "has_",
    "initialize_",
    "is_",
    "model_parallel_",
    "set_",
    "update_",
)
# These read none of Megatron's state, so its own definitions serve.
_BUILDING_BLOCKS = (
    "GlobalMemoryBuffer",
    "GlobalSymmetricMemoryBuffer",
    "RankGenerator",
    "create_group",
    "create_hierarchical_groups",
    "create_hybrid_dp_cp_groups",
    "generate_masked_orthogonal_rank_groups",
    "overwrite_nccl_comm_cfgs",
)
_SYMMETRIC_MEGABYTES = 256  # Megatron's


def install_as_megatron() -> None:
    """Make megatron-core run on our groups: its `parallel_state` reads the current context.

    Call it in every process, before anything imports `megatron.core`. Calling it again does
    nothing.
    """
    loaded = sys.modules.get(_NAME)
    if loaded is not None and not isinstance(loaded, _StandIn):
        raise StateError(
            f"install_as_megatron() came too late: {_NAME} is already imported, and Megatron's "
            "modules keep the functions that they took from it. Call it first, above every import "
            "that leads to megatron.core."
        )
    if not any(isinstance(finder, _Importer) for finder in sys.meta_path):
        sys.meta_path.insert(0, _Importer())


class _NotServedError(ParallelStateError, AttributeError):
    """An AttributeError, so that `hasattr` goes on working."""


class _StandIn(ModuleType):
    """A module whose private globals are properties.

    A plain one would take an assignment and ignore it.
    """

    def __getattr__(self, name: str) -> Any:
        if name in _BUILDING_BLOCKS:
            return getattr(_original(), name)
        raise _NotServedError(
            f"{_NAME} is parallel-state's stand-in, which has no {name!r}. It has the names of "
            "megatron-core 0.16.1: use that version, or leave install_as_megatron() out."
        )

    def __setattr__(self, name: str, value: object) -> None:
        # A name that Megatron does not have either is the caller's own business.
        is_global = name.startswith("_") and name.isupper()
        if is_global and not hasattr(self, name) and hasattr(_original(), name):
            raise StateError(
                f"{name} cannot be set to {value!r}: megatron-core 0.16.1 has no such global, so "
                "nothing would read it. Use that version, or leave install_as_megatron() out."
            )
        super().__setattr__(name, value)


for _global, _property in properties().items():
    setattr(_StandIn, _global, _property)


class _Importer(importlib.abc.MetaPathFinder, importlib.abc.Loader):
    """Serves the stand-in when Megatron's module is imported.

    With an entry in `sys.modules` instead, that import would skip the packages above it.
    """

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        return ModuleSpec(name, self, origin=__file__) if name == _NAME else None

    def create_module(self, spec: ModuleSpec) -> ModuleType:
        return _StandIn(spec.name, "parallel-state's stand-in for Megatron's module.")

    def exec_module(self, module: ModuleType) -> None:
        served = {name: value for name, value in vars(_api).items() if name.startswith(_PREFIXES)}
        vars(module).update(
            served,
            __all__=[*served, *_BUILDING_BLOCKS],
            _set_global_memory_buffer=_set_global_memory_buffer,
            _set_global_symmetric_memory_buffer=_set_global_symmetric_memory_buffer,
        )


@functools.cache
def _original() -> ModuleType:
    """Megatron's own module. It is never initialised, and is kept out of `sys.modules`."""
    spec = PathFinder.find_spec(_NAME, sys.modules["megatron.core"].__path__)
    if spec is None or spec.loader is None:
        raise StateError(
            f"Megatron's own {_NAME} is not in its package's folder. Reinstall megatron-core."
        )
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def _set_global_memory_buffer() -> None:
    _api.get_global_memory_buffer()


def _set_global_symmetric_memory_buffer() -> None:
    context = require("global symmetric memory buffer")
    if "symmetric" not in context._buffers:
        make = _original().GlobalSymmetricMemoryBuffer
        context._buffers["symmetric"] = make(
            size_in_mb=_SYMMETRIC_MEGABYTES, process_group=context.group("tp")
        )
