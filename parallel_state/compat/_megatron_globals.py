"""The private globals of Megatron's `parallel_state`, as properties on the current context."""

from collections.abc import Callable
from functools import partial
from typing import Literal

from torch.distributed import ProcessGroup

from .. import _api
from .._accessors import lookup
from .._errors import StateError
from .._groups import current, require, role_table_of, state, teardown_callbacks

_GROUPS = {
    "_CONTEXT_PARALLEL_GROUP": "cp",
    "_DATA_PARALLEL_GROUP": "dp_no_gtp",
    "_DATA_PARALLEL_GROUP_GLOO": "dp_gloo",
    "_DATA_PARALLEL_GROUP_WITH_CP": "dp_cp_no_gtp",
    "_DATA_PARALLEL_GROUP_WITH_CP_AG": "dp_cp_all_gather",
    "_DATA_PARALLEL_GROUP_WITH_CP_GLOO": "dp_cp_gloo",
    "_DATA_PARALLEL_GROUP_WITH_CP_WITH_GTP_REMAT": "dp_cp",
    "_DATA_PARALLEL_GROUP_WITH_GTP_REMAT": "dp",
    "_EMBEDDING_GROUP": "embedding",
    "_EXPERT_DATA_PARALLEL_GROUP": "edp_no_gtp",
    "_EXPERT_DATA_PARALLEL_GROUP_GLOO": "edp_gloo",
    "_EXPERT_DATA_PARALLEL_GROUP_WITH_GTP_REMAT": "edp",
    "_EXPERT_GTP_WEIGHT_REMAT_GROUP": "egtp",
    "_EXPERT_MODEL_PARALLEL_GROUP": "ep",
    "_EXPERT_TENSOR_AND_MODEL_PARALLEL_GROUP": "etp_ep",
    "_EXPERT_TENSOR_MODEL_PIPELINE_PARALLEL_GROUP": "etp_ep_pp",
    "_EXPERT_TENSOR_MODEL_PIPELINE_PARALLEL_GROUP_WITH_EGTP": "etp_ep_egtp_pp",
    "_EXPERT_TENSOR_PARALLEL_GROUP": "etp",
    "_GTP_WEIGHT_REMAT_GROUP": "gtp",
    "_INTER_PARTIAL_DATA_PARALLEL_GROUP_WITH_CP": "inter_dp_cp",
    "_INTER_PARTIAL_EXPERT_DATA_PARALLEL_GROUP": "inter_edp",
    "_INTRA_DISTRIBUTED_OPTIMIZER_INSTANCE_GROUP": "optimizer_instance",
    "_INTRA_PARTIAL_DATA_PARALLEL_GROUP_WITH_CP": "intra_dp_cp_no_gtp",
    "_INTRA_PARTIAL_DATA_PARALLEL_GROUP_WITH_CP_GLOO": "intra_dp_cp_gloo",
    "_INTRA_PARTIAL_DATA_PARALLEL_GROUP_WITH_CP_WITH_GTP_REMAT": "intra_dp_cp",
    "_INTRA_PARTIAL_EXPERT_DATA_PARALLEL_GROUP": "intra_edp_no_gtp",
    "_INTRA_PARTIAL_EXPERT_DATA_PARALLEL_GROUP_GLOO": "intra_edp_gloo",
    "_INTRA_PARTIAL_EXPERT_DATA_PARALLEL_GROUP_WITH_GTP_REMAT": "intra_edp",
    "_MODEL_PARALLEL_GROUP": "mp",
    "_PIPELINE_MODEL_PARALLEL_GROUP": "pp",
    "_POSITION_EMBEDDING_GROUP": "position_embedding",
    "_TENSOR_AND_CONTEXT_PARALLEL_GROUP": "tp_cp",
    "_TENSOR_AND_DATA_PARALLEL_GROUP": "tp_dp",
    "_TENSOR_AND_DATA_PARALLEL_GROUP_WITH_CP": "tp_dp_cp",
    "_TENSOR_MODEL_PARALLEL_GROUP": "tp",
}
_MEMBERS = {
    "_CONTEXT_PARALLEL_GLOBAL_RANKS": "cp",
    "_DATA_PARALLEL_GLOBAL_RANKS": "dp_no_gtp",
    "_DATA_PARALLEL_GLOBAL_RANKS_WITH_CP": "dp_cp_no_gtp",
    "_EMBEDDING_GLOBAL_RANKS": "embedding",
    "_EXPERT_GTP_WEIGHT_REMAT_GLOBAL_RANKS": "egtp",
    "_EXPERT_MODEL_PARALLEL_RANKS": "ep",
    "_GTP_WEIGHT_REMAT_GLOBAL_RANKS": "gtp",
    "_MODEL_PARALLEL_GLOBAL_RANKS": "mp",
    "_PIPELINE_GLOBAL_RANKS": "pp",
    "_POSITION_EMBEDDING_GLOBAL_RANKS": "position_embedding",
    "_TENSOR_MODEL_PARALLEL_GLOBAL_RANKS": "tp",
}
# Each is two globals, which end in _RANK and _WORLD_SIZE.
_OVERRIDES = {
    "_MPU_DATA_PARALLEL": lookup.DATA_PARALLEL_ROLES,
    "_MPU_EXPERT_MODEL_PARALLEL": ("ep",),
    "_MPU_EXPERT_TENSOR_PARALLEL": ("etp",),
    "_MPU_PIPELINE_MODEL_PARALLEL": ("pp",),
    "_MPU_TENSOR_MODEL_PARALLEL": ("tp",),
    "_VIRTUAL_PIPELINE_MODEL_PARALLEL": ("vpp",),
}


def properties(version: tuple[int, int]) -> dict[str, property]:
    """A property for each global of any release, by its name."""
    fixed: dict[str, Callable[[], object]] = {
        **{name: partial(lookup.group, role, False) for name, role in _GROUPS.items()},
        **{name: partial(_members, role) for name, role in _MEMBERS.items()},
        "_HIERARCHICAL_CONTEXT_PARALLEL_GROUPS": partial(
            _api.get_hierarchical_context_parallel_groups, False
        ),
        "_HYBRID_DP_CP_GROUPS": partial(lookup.by_size, "hybrid_"),
        "_DYNAMIC_DP_CP_GROUPS": partial(_dynamic_groups, with_largest=version >= (0, 21)),
        "_DYNAMIC_TENSOR_DATA_CONTEXT_PARALLEL_GROUPS": _dynamic_groups_with_tp,
        "_WEIGHT_REPLICA_RANK_SETS": _weight_replicas,
        "_MODEL_PARALLEL_TEARDOWN_CALLBACKS": lambda: teardown_callbacks,
    }
    return {
        **{name: _read_only(name, read) for name, read in fixed.items()},
        **{f"{stem}_RANK": _override("ranks", roles) for stem, roles in _OVERRIDES.items()},
        **{f"{stem}_WORLD_SIZE": _override("sizes", roles) for stem, roles in _OVERRIDES.items()},
        "_GLOBAL_MEMORY_BUFFER": _buffer("plain"),
        "_GLOBAL_SYMMETRIC_MEMORY_BUFFER": _buffer("symmetric"),
    }


def _members(role: str) -> list[int] | None:
    return list(lookup.members(role)) if lookup.is_member(role) else None


def _dynamic_groups(*, with_largest: bool) -> dict[int, ProcessGroup]:
    groups = list(lookup.by_size("dynamic_").items())
    return dict(groups if with_largest else groups[:-1])


def _dynamic_groups_with_tp() -> dict[int, ProcessGroup]:
    return lookup.by_size("tp_dynamic_") if len(state.members.get("tp", ())) > 1 else {}


def _weight_replicas() -> list[list[int]] | None:
    """The ranks of every DP x CP group of the layout, and not only of this rank's."""
    context = current()
    if context is None:
        return None
    table = role_table_of(context)
    return list(map(list, table.all(table.roles[table.resolve("dp_cp_no_gtp")])))


def _read_only(name: str, read: Callable[[], object]) -> property:
    def write(_: object, value: object) -> None:
        if value != read():
            raise StateError(
                f"{name} cannot be set to {value!r}: it follows the current context, whose groups "
                "are fixed. Make the other layout with parallel_state.create_context(), and enter "
                "parallel_state.use(context)."
            )

    return property(lambda _: read(), write)


def _override(table: Literal["sizes", "ranks"], roles: tuple[str, ...]) -> property:
    """A global that overrides a rank or size. It reads None while the real one is reported."""

    def read(_: object) -> int | None:
        reported = getattr(state, table)
        real = lookup.real_values(table)
        for role in roles:
            if role in reported and reported[role] != real.get(role):
                return reported[role]
        return None

    def write(_: object, value: int | None = None) -> None:
        lookup.override(table, value, *roles)

    return property(read, write, write)  # mock.patch undoes itself by deleting


def _buffer(kind: str) -> property:
    def read(_: object) -> object:
        if kind == "plain" and _api.is_initialized():
            return _api.get_global_memory_buffer()  # which is made on first use
        return state.buffers.get(kind)

    def write(_: object, value: object = None) -> None:
        if value is not None:
            require("memory buffer")
            state.buffers[kind] = value
        else:
            state.buffers.pop(kind, None)

    return property(read, write, write)
