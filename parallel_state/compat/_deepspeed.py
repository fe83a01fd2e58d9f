"""DeepSpeed's `mpu` under context parallelism."""

from typing import Any

from torch.distributed import ProcessGroup

from .. import _api
from .._accessors import gradient_group


class _Mpu:
    """`parallel_state`, but with DP x CP as the group that DeepSpeed shards and averages over.

    The data-parallel size and rank still leave CP out, since DeepSpeed counts and deals samples by
    them.
    """

    def get_data_parallel_group(self) -> ProcessGroup:
        return gradient_group(shards_over_cp=True)

    get_sequence_data_parallel_group = get_data_parallel_group

    def get_sequence_data_parallel_world_size(self) -> int:
        return _api.get_data_parallel_world_size(with_context_parallel=True)

    def __getattr__(self, name: str) -> Any:
        return getattr(_api, name)

    def __repr__(self) -> str:
        return "parallel_state.compat.deepspeed_mpu"


deepspeed_mpu = _Mpu()
"""The `mpu` to give DeepSpeed under context parallelism.

ZeRO-3 reduces over `get_data_parallel_group()`, which in Megatron's meaning leaves CP out. This
object returns DP x CP from that call, and is otherwise the `parallel_state` module.
"""
