"""`apex.transformer.parallel_state`, on the current context.

Where Apex and Megatron agree, these are the same functions. Sizes that do not fit the world are
refused rather than clamped, and the amax group exists whatever `use_fp8_` says. Interleaving needs
only two pipeline stages, where Apex needs three. As in Apex, `is_pipeline_first_stage` and its like
take the virtual stage into account by default.
"""

from torch.distributed import ProcessGroup

from .. import _api
from .._accessors import lookup as _lookup
from .._api import (
    ParallelContext,
    destroy_model_parallel,
    get_amax_reduction_group,
    get_data_parallel_group,
    get_data_parallel_rank,
    get_data_parallel_src_rank,
    get_data_parallel_world_size,
    get_embedding_group,
    get_model_parallel_group,
    get_pipeline_model_parallel_first_rank,
    get_pipeline_model_parallel_group,
    get_pipeline_model_parallel_last_rank,
    get_pipeline_model_parallel_next_rank,
    get_pipeline_model_parallel_prev_rank,
    get_pipeline_model_parallel_rank,
    get_pipeline_model_parallel_world_size,
    get_position_embedding_group,
    get_tensor_model_parallel_group,
    get_tensor_model_parallel_rank,
    get_tensor_model_parallel_src_rank,
    get_tensor_model_parallel_world_size,
    get_virtual_pipeline_model_parallel_rank,
    get_virtual_pipeline_model_parallel_world_size,
    is_rank_in_position_embedding_group,
    model_parallel_is_initialized,
    set_pipeline_model_parallel_rank,
    set_pipeline_model_parallel_world_size,
    set_tensor_model_parallel_rank,
    set_tensor_model_parallel_world_size,
    set_virtual_pipeline_model_parallel_world_size,
)
from .._groups import initialize_current as _initialize
from .._groups import state as _state

__all__ = [
    "destroy_model_parallel",
    "get_amax_reduction_group",
    "get_data_parallel_group",
    "get_data_parallel_rank",
    "get_data_parallel_src_rank",
    "get_data_parallel_world_size",
    "get_decoder_relative_position_embedding_group",
    "get_embedding_group",
    "get_encoder_relative_position_embedding_group",
    "get_model_parallel_group",
    "get_pipeline_model_parallel_first_rank",
    "get_pipeline_model_parallel_group",
    "get_pipeline_model_parallel_last_rank",
    "get_pipeline_model_parallel_next_rank",
    "get_pipeline_model_parallel_prev_rank",
    "get_pipeline_model_parallel_rank",
    "get_pipeline_model_parallel_split_rank",
    "get_pipeline_model_parallel_world_size",
    "get_position_embedding_group",
    "get_rank_info",
    "get_tensor_model_parallel_group",
    "get_tensor_model_parallel_rank",
    "get_tensor_model_parallel_src_rank",
    "get_tensor_model_parallel_world_size",
    "get_virtual_pipeline_model_parallel_rank",
    "get_virtual_pipeline_model_parallel_world_size",
    "initialize_model_parallel",
    "is_pipeline_first_stage",
    "is_pipeline_last_stage",
    "is_pipeline_stage_after_split",
    "is_pipeline_stage_at_split",
    "is_pipeline_stage_before_split",
    "is_rank_in_decoder_relative_position_embedding_group",
    "is_rank_in_embedding_group",
    "is_rank_in_encoder_relative_position_embedding_group",
    "is_rank_in_position_embedding_group",
    "is_unitialized",
    "model_parallel_is_initialized",
    "set_pipeline_model_parallel_rank",
    "set_pipeline_model_parallel_split_rank",
    "set_pipeline_model_parallel_world_size",
    "set_tensor_model_parallel_rank",
    "set_tensor_model_parallel_world_size",
    "set_virtual_pipeline_model_parallel_rank",
    "set_virtual_pipeline_model_parallel_world_size",
]


def initialize_model_parallel(
    tensor_model_parallel_size_: int = 1,
    pipeline_model_parallel_size_: int = 1,
    virtual_pipeline_model_parallel_size_: int | None = None,
    pipeline_model_parallel_split_rank_: int | None = None,
    use_fp8_: bool = False,
    init_mpi_proc_group: bool = False,
    *,
    default_backend: str | None = None,
    p2p_backend: str | None = None,
) -> ParallelContext:
    """Build the groups with TP varying fastest, then DP, then PP.

    Args:
        tensor_model_parallel_size_: The ranks that split each weight.
        pipeline_model_parallel_size_: The ranks that split the layers.
        virtual_pipeline_model_parallel_size_: The model chunks on each pipeline rank.
        pipeline_model_parallel_split_rank_: The first decoder stage of an encoder-decoder model.
        use_fp8_: Changes nothing, since the amax group always exists.
        init_mpi_proc_group: Start MPI, as userbuffers that were built with it need. That is by a
            group of torch's MPI back end, as in Apex, or through mpi4py where torch has none.
        default_backend: "nccl", "ucc" or "gloo", for most groups. By default the world's.
        p2p_backend: The back end of the pipeline and embedding groups.
    """
    sizes = {
        "tp": tensor_model_parallel_size_,
        "pp": pipeline_model_parallel_size_,
        "vpp": virtual_pipeline_model_parallel_size_,
    }
    options = {
        "pipeline_model_parallel_split_rank": pipeline_model_parallel_split_rank_,
        "_default_backend": default_backend,
        "_p2p_backend": p2p_backend,
        "_relative_position_groups": True,
        "_init_mpi_proc_group": bool(init_mpi_proc_group),
    }
    return _initialize(sizes, options)


def is_unitialized() -> bool:
    """Whether there are no groups. Spelt as in Apex."""
    return not model_parallel_is_initialized()


def get_rank_info() -> tuple[int, int, int, int | None]:
    """The data, tensor, pipeline and virtual pipeline ranks; zeros before initialisation."""
    if is_unitialized():
        return 0, 0, 0, 0
    return (
        get_data_parallel_rank(),
        get_tensor_model_parallel_rank(),
        get_pipeline_model_parallel_rank(),
        get_virtual_pipeline_model_parallel_rank(),
    )


def get_encoder_relative_position_embedding_group() -> ProcessGroup:
    """The group of the encoder's stages, before the split. With no split, the first stage."""
    return _lookup.group("encoder_relative_position_embedding")


def get_decoder_relative_position_embedding_group() -> ProcessGroup:
    """The group of the decoder's stages, from the split on. With no split, the first stage."""
    return _lookup.group("decoder_relative_position_embedding")


def is_rank_in_encoder_relative_position_embedding_group() -> bool:
    """Whether this rank holds the encoder's relative position embedding."""
    return _lookup.is_member("encoder_relative_position_embedding")


def is_rank_in_decoder_relative_position_embedding_group() -> bool:
    """Whether this rank holds the decoder's relative position embedding."""
    return _lookup.is_member("decoder_relative_position_embedding")


def set_virtual_pipeline_model_parallel_rank(rank: int | None) -> None:
    """Say which model chunk is running. `is_pipeline_first_stage` and its like read it.

    Args:
        rank: The chunk, from 0. None goes back to having none.
    """
    _lookup.override("ranks", rank, "vpp")


def is_pipeline_first_stage(ignore_virtual: bool = False) -> bool:
    """Whether the running chunk starts the model.

    Args:
        ignore_virtual: Ask about this rank, whichever chunk is running.
    """
    return _api.is_pipeline_first_stage(ignore_virtual, get_virtual_pipeline_model_parallel_rank())


def is_pipeline_last_stage(ignore_virtual: bool = False) -> bool:
    """Whether the running chunk ends the model.

    Args:
        ignore_virtual: Ask about this rank, whichever chunk is running.
    """
    return _api.is_pipeline_last_stage(ignore_virtual, get_virtual_pipeline_model_parallel_rank())


def is_rank_in_embedding_group(ignore_virtual: bool = False) -> bool:
    """Whether the running chunk holds the word embedding.

    Args:
        ignore_virtual: Ask about this rank, whichever chunk is running.
    """
    return _api.is_rank_in_embedding_group(
        ignore_virtual, get_virtual_pipeline_model_parallel_rank()
    )


def get_pipeline_model_parallel_split_rank() -> int | None:
    """The first decoder stage of an encoder-decoder model."""
    return _state.ranks.get("split")


def set_pipeline_model_parallel_split_rank(pipeline_model_parallel_split_rank: int | None) -> None:
    """Set the first decoder stage. The embedding groups stay as they were built.

    Args:
        pipeline_model_parallel_split_rank: The first decoder stage, or None for no split.
    """
    _lookup.override("ranks", pipeline_model_parallel_split_rank, "split")


def is_pipeline_stage_before_split(rank: int | None = None) -> bool:
    """Whether a stage runs the encoder.

    Args:
        rank: The stage; by default this one.
    """
    return _side_of_split(rank) != "decoder"


def is_pipeline_stage_after_split(rank: int | None = None) -> bool:
    """Whether a stage runs the decoder.

    Args:
        rank: The stage; by default this one.
    """
    return _side_of_split(rank) != "encoder"


def is_pipeline_stage_at_split() -> bool:
    """Whether this stage runs the encoder and the next one the decoder."""
    stage = get_pipeline_model_parallel_rank()
    return is_pipeline_stage_before_split(stage) and is_pipeline_stage_after_split(stage + 1)


def _side_of_split(stage: int | None) -> str:
    split = get_pipeline_model_parallel_split_rank()
    if split is None or get_pipeline_model_parallel_world_size() == 1:
        return "both"
    if stage is None:
        stage = get_pipeline_model_parallel_rank()
    return "encoder" if stage < split else "decoder"
