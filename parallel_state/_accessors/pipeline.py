"""Accessors and setters for pipeline stages, their chunks and their neighbours."""

import warnings

from .._errors import StateError
from .._groups import state
from .lookup import is_member, lone_value, override


def get_pipeline_model_parallel_world_size() -> int:
    """The number of pipeline ranks."""
    try:
        return state.sizes["pp"]
    except KeyError:
        return lone_value(1, "pipeline size")


def get_pipeline_model_parallel_rank() -> int:
    """This rank's position among the pipeline ranks."""
    try:
        return state.ranks["pp"]
    except KeyError:
        return lone_value(0, "pipeline rank")


def set_pipeline_model_parallel_world_size(world_size: int | None) -> None:
    """Override the pipeline size.

    Args:
        world_size: What to report. None brings back the real size.
    """
    override("sizes", world_size, "pp")


def set_pipeline_model_parallel_rank(rank: int | None) -> None:
    """Override the pipeline rank.

    Args:
        rank: What to report. None brings back the real rank.
    """
    override("ranks", rank, "pp")


def get_virtual_pipeline_model_parallel_world_size() -> int | None:
    """The number of model chunks on each pipeline rank, or None without interleaving."""
    return state.sizes.get("vpp")


def get_virtual_pipeline_model_parallel_rank() -> int | None:
    """The chunk last named by the setter: 0 at first, or None without interleaving."""
    return state.ranks.get("vpp")


def set_virtual_pipeline_model_parallel_world_size(world_size: int | None) -> None:
    """Set the number of model chunks.

    Args:
        world_size: None turns interleaving off.
    """
    override("sizes", world_size, "vpp")


def set_virtual_pipeline_model_parallel_rank(rank: int | None) -> None:
    """Set the current model chunk. Deprecated: pass `vp_stage` to the functions that need it.

    Args:
        rank: The chunk, from 0, or None.
    """
    warnings.warn(
        "set_virtual_pipeline_model_parallel_rank() is deprecated: pass vp_stage instead.",
        DeprecationWarning,
        stacklevel=2,
    )
    override("ranks", rank, "vpp")


def is_pipeline_first_stage(ignore_virtual: bool = True, vp_stage: int | None = None) -> bool:
    """Whether this rank, or its chunk `vp_stage`, starts the model.

    Args:
        ignore_virtual: Ask about this rank, and not about one of its chunks.
        vp_stage: The chunk, which `ignore_virtual=False` needs under interleaving.
    """
    if not ignore_virtual and "vpp" in state.sizes and _chunk(vp_stage) != 0:
        return False
    return get_pipeline_model_parallel_rank() == 0


def is_pipeline_last_stage(ignore_virtual: bool = True, vp_stage: int | None = None) -> bool:
    """Whether this rank, or its chunk `vp_stage`, ends the model.

    Args:
        ignore_virtual: Ask about this rank, and not about one of its chunks.
        vp_stage: The chunk, which `ignore_virtual=False` needs under interleaving.
    """
    if not ignore_virtual and "vpp" in state.sizes and _chunk(vp_stage) != state.sizes["vpp"] - 1:
        return False
    return get_pipeline_model_parallel_rank() == get_pipeline_model_parallel_world_size() - 1


def is_rank_in_embedding_group(ignore_virtual: bool = True, vp_stage: int | None = None) -> bool:
    """Whether this rank, or its chunk `vp_stage`, holds the word embedding.

    Args:
        ignore_virtual: Ask about this rank, and not about one of its chunks.
        vp_stage: The chunk, which `ignore_virtual=False` needs under interleaving.
    """
    if not is_member("embedding"):
        return False
    if not ignore_virtual:
        if state.ranks["embedding"] == 0:
            return is_pipeline_first_stage(False, vp_stage)
        if state.ranks["embedding"] == state.sizes["embedding"] - 1:
            return is_pipeline_last_stage(False, vp_stage)
    return True


def is_rank_in_position_embedding_group() -> bool:
    """Whether this rank holds the position embedding."""
    return is_member("position_embedding")


def get_pipeline_model_parallel_first_rank() -> int:
    """The global rank of this pipeline's first stage."""
    try:
        return state.members["pp"][0]
    except KeyError:
        return lone_value(0, "first pipeline rank")


def get_pipeline_model_parallel_last_rank() -> int:
    """The global rank of this pipeline's last stage."""
    try:
        return state.members["pp"][state.sizes["pp"] - 1]
    except KeyError:
        return lone_value(0, "last pipeline rank")


def get_pipeline_model_parallel_next_rank() -> int:
    """The global rank of the next stage; the first follows the last."""
    try:
        return state.members["pp"][(state.ranks["pp"] + 1) % state.sizes["pp"]]
    except KeyError:
        return lone_value(0, "next pipeline rank")


def get_pipeline_model_parallel_prev_rank() -> int:
    """The global rank of the previous stage; the last precedes the first."""
    try:
        return state.members["pp"][(state.ranks["pp"] - 1) % state.sizes["pp"]]
    except KeyError:
        return lone_value(0, "previous pipeline rank")


def _chunk(vp_stage: int | None) -> int:
    if vp_stage is None:
        raise StateError(
            f"This rank holds {state.sizes['vpp']} model chunks, so ignore_virtual=False must be "
            "told which one is meant. Pass vp_stage."
        )
    return vp_stage
