"""A stand-in for `megatron.core.parallel_state`, and the import hook that puts it in place."""

import functools
import importlib.abc
import importlib.util
import sys
from collections.abc import Sequence
from contextlib import suppress
from importlib.machinery import ModuleSpec, PathFinder
from pathlib import Path
from types import ModuleType

from .. import _api
from .._errors import ParallelStateError, StateError
from .._groups import (
    TeardownStage,
    current,
    options_of,
    register_model_parallel_teardown,
    require,
    state,
)
from .._topology import require_served_by
from ._megatron_functions import adapt_function
from ._megatron_globals import properties
from ._megatron_release import Release, core_folder, read_release, require_known

_NAME = "megatron.core.parallel_state"
# These read none of Megatron's state, so its own definitions serve. So do its classes.
_STATELESS_FUNCTIONS = {
    "_clear_dtensor_sharding_cache",
    "_destroy_created_process_groups",
    "_inject_gtp_remat_axis",
    "create_dynamic_dp_cp_groups",
    "create_group",
    "create_hierarchical_groups",
    "create_hybrid_dp_cp_groups",
    "generate_masked_orthogonal_rank_groups",
    "overwrite_nccl_comm_cfgs",
}
# Megatron has none of these, but DeepSpeed asks its `mpu` for them.
_FOR_DEEPSPEED = (
    "get_model_parallel_rank",
    "get_model_parallel_world_size",
    "get_sequence_data_parallel_group",
)
_SYMMETRIC_MEGABYTES = 256  # as in Megatron


def install_as_megatron() -> None:
    """Make megatron-core run on our groups: its `parallel_state` reads the current context.

    The stand-in has the names and the signatures of the installed release, from 0.16 to 0.21. Call
    this in every process, before anything imports `megatron.core`. Calling it again does nothing.
    A release before 0.16 gets a warning. A function or an argument that no known release has, as in
    a fork, raises when it is used.

    Code that reaches into Megatron's module finds the following:

    - `_MPU_*` and `_VIRTUAL_*` hold what a setter stored, and assigning one acts as that setter. An
      `_MPU_*` is None while its value equals the real group's.
    - Groups and lists of ranks, such as `_TENSOR_MODEL_PARALLEL_GROUP`, are the current context's,
      and cannot be changed. Swap layouts with `create_context` and `use`.
    - The two memory buffers are the current context's, and can be replaced.
    - `RankGenerator`, `create_group` and the other helpers that read no state are Megatron's own.
      Update the timeouts of their groups yourself, and before 0.21 destroy those groups too.
    - A patched function is seen by callers of the stand-in, but not by our layers or accessors.

    Raises:
        StateError: It is too late, or the release is a newer one.
    """
    loaded = sys.modules.get(_NAME)
    if loaded is not None and not isinstance(loaded, _MegatronModule):
        raise StateError(
            f"install_as_megatron() came too late: {_NAME} is already imported, and Megatron's "
            "modules keep the functions that they took from it. Call it first, above every import "
            "that leads to megatron.core."
        )
    if folder := core_folder():
        require_known(folder)
    if not any(isinstance(finder, _MegatronImporter) for finder in sys.meta_path):
        sys.meta_path.insert(0, _MegatronImporter())


class _NotServedError(ParallelStateError, AttributeError):
    """The stand-in lacks a name. It is an AttributeError, so that `hasattr` goes on working."""


class _MegatronModule(ModuleType):
    """The stand-in for Megatron's module. A subclass has the installed release's private globals.

    Those are properties, since a plain module would take an assignment and ignore it.
    """

    _release: Release
    _delegated: set[str]  # the names that Megatron's own module serves

    def __getattr__(self, name: str) -> object:
        if name in self._delegated:
            return getattr(_original(), name)
        raise _NotServedError(
            f"{_NAME} is parallel-state's stand-in, which has no {name!r}. It has the names of the "
            f"installed {self._release}."
        )

    def __setattr__(self, name: str, value: object) -> None:
        # A name that Megatron does not have either is the caller's own business.
        is_global = name.startswith("_") and name.isupper()
        if is_global and not hasattr(self, name) and hasattr(_original(), name):
            raise StateError(
                f"{name} cannot be set to {value!r}: the stand-in does not serve that global, so "
                "nothing would read it. Use an official release of megatron-core, or leave "
                "install_as_megatron() out."
            )
        super().__setattr__(name, value)


class _MegatronImporter(importlib.abc.MetaPathFinder, importlib.abc.Loader):
    """The import hook that gives the stand-in when Megatron's module is imported.

    With an entry in `sys.modules` instead, that import would skip the packages above it.
    """

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if name != _NAME or not path:
            return None
        return ModuleSpec(name, self, origin=__file__, loader_state=Path(path[0]))

    def create_module(self, spec: ModuleSpec) -> ModuleType:
        release = read_release(spec.loader_state)
        delegated = release.classes | (_STATELESS_FUNCTIONS & release.functions.keys())
        known = properties(release.version)
        members = {name: known[name] for name in release.globals & known.keys()}
        attributes = {**members, "_release": release, "_delegated": delegated}
        kind = type("MegatronModule", (_MegatronModule,), attributes)
        return kind(spec.name, "parallel-state's stand-in for Megatron's module.")

    def exec_module(self, module: ModuleType) -> None:
        release = module._release
        served = {name: getattr(_api, name) for name in _FOR_DEEPSPEED}
        for name in release.functions.keys() - module._delegated:
            served[name] = _SETTERS.get(name) or adapt_function(name, release)
        if "TeardownStage" in release.classes:
            served["TeardownStage"] = TeardownStage
        public = [name for name in {*served, *module._delegated} if not name.startswith("_")]
        vars(module).update(served, __all__=sorted(public))
        _register_teardown(release)
        if context := current():
            require_served_by(release.version, context.layout, options_of(context))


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


def _register_teardown(release: Release) -> None:
    """Register what the `destroy_model_parallel` of `release` does beyond groups and callbacks."""
    if (0, 19) <= release.version < (0, 21):
        register_model_parallel_teardown(TeardownStage.RELEASE_COMMUNICATION, _finalize_nccl_ep)
    if "_destroy_created_process_groups" in release.functions:
        register_model_parallel_teardown(TeardownStage.RESET_STATE, _destroy_created_groups)
    if "SymmetricMemoryManager" in release.classes:
        register_model_parallel_teardown(TeardownStage.RESET_STATE, _destroy_symmetric_memory)


def _finalize_nccl_ep() -> None:
    if module := sys.modules.get("megatron.core.transformer.moe.fused_a2a"):
        with suppress(Exception):  # as those releases do
            module.nccl_ep_finalize()


def _destroy_created_groups() -> None:
    if _original.cache_info().currsize:  # otherwise nobody has called its `create_group`
        vars(_original())["_destroy_created_process_groups"]()


def _destroy_symmetric_memory() -> None:
    if module := sys.modules.get("megatron.core.inference.symmetric_memory"):
        module.SymmetricMemoryManager.destroy()


def _set_global_memory_buffer() -> None:
    _api.get_global_memory_buffer()


def _set_global_symmetric_memory_buffer() -> None:
    context = require("global symmetric memory buffer")
    if "symmetric" not in state.buffers:
        make = _original().GlobalSymmetricMemoryBuffer
        state.buffers["symmetric"] = make(
            size_in_mb=_SYMMETRIC_MEGABYTES, process_group=context.group("tp")
        )


_SETTERS = {
    "_set_global_memory_buffer": _set_global_memory_buffer,
    "_set_global_symmetric_memory_buffer": _set_global_symmetric_memory_buffer,
}
