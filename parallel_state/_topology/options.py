"""`Options`: the settings beyond the layout that decide which groups are built, and how."""

import math
import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from datetime import timedelta
from numbers import Real

from .._errors import ArgumentError, LayoutError
from .._validation import one_of, whole_number
from .layout import Layout
from .nccl_config import GROUPS, no_such_group

RankChooser = Callable[..., Sequence[int]]
DYNAMIC_AXES = ("dp_no_gtp", "cp")  # which dynamic context parallelism divides among sequences


def default_embedding_ranks(pp_ranks: Sequence[int]) -> list[int]:
    """The stages that hold the word embedding: the first and the last.

    Args:
        pp_ranks: The global ranks of one pipeline, in order.
    """
    return sorted({pp_ranks[0], pp_ranks[-1]})


def default_position_embedding_ranks(pp_ranks: Sequence[int]) -> list[int]:
    """The stages that hold the position embedding: the first.

    Args:
        pp_ranks: The global ranks of one pipeline, in order.
    """
    return [pp_ranks[0]]


def get_valid_dynamic_context_parallel_group_sizes(total_size: int) -> list[int]:
    """The sizes of dynamic context-parallel groups: all ranks, and powers of two that divide them.

    Args:
        total_size: The size of DP x CP.
    """
    total = whole_number("total_size", total_size)
    powers = (2**exponent for exponent in range(total.bit_length()))
    return sorted({total, *(size for size in powers if total % size == 0)})


@dataclass(frozen=True)
class Options:
    """The keywords of `initialize_model_parallel` that are not sizes of the layout."""

    pipeline_model_parallel_comm_backend: str | None = None
    use_sharp: bool = False
    hierarchical_context_parallel_sizes: Sequence[int] | None = None
    hybrid_context_parallel: bool = False
    num_distributed_optimizer_instances: int = 1
    nccl_communicator_config_path: str | None = None
    distributed_timeout_minutes: float = 30
    get_embedding_ranks: RankChooser | None = None
    get_position_embedding_ranks: RankChooser | None = None
    create_gloo_process_groups: bool = True
    high_priority_stream_groups: Sequence[str] | None = None
    sharp_enabled_group: str | None = None
    create_all_gather_group: bool | None = False
    use_fp8: bool = False  # accepted from older callers: the amax groups always exist
    pipeline_model_parallel_split_rank: int | None = None
    share_communicators: bool = True
    dynamic_context_parallel: bool = False
    min_dynamic_context_parallel_size: int = 1
    expert_num_distributed_optimizer_instances: int | None = None
    create_separate_param_all_gather_groups: bool = False
    # Only Apex's initializer sets these.
    _default_backend: str | None = None
    _p2p_backend: str | None = None
    _relative_position_groups: bool = False
    _init_mpi_proc_group: bool = False

    @property
    def timeout(self) -> timedelta:
        return minutes("distributed_timeout_minutes", self.distributed_timeout_minutes)

    @property
    def expert_instances(self) -> int:
        given = self.expert_num_distributed_optimizer_instances
        return self.num_distributed_optimizer_instances if given is None else given

    def check(self, layout: Layout) -> None:
        """Refuse options that do not fit `layout`."""
        self._check_backends()
        self._check_streams_and_sharp()
        self._check_instances(layout)
        self._check_context_parallel(layout)
        self._check_split_rank(layout)

    def _check_backends(self) -> None:
        for name in ("pipeline_model_parallel_comm_backend", "_default_backend", "_p2p_backend"):
            backend = one_of(name.lstrip("_"), getattr(self, name), (None, "nccl", "ucc", "gloo"))
            if backend and not _torch_has(backend):
                raise ArgumentError(
                    f"{name.lstrip('_')}={backend!r} is not in this build of torch. "
                    "Leave it out to use the world group's back end."
                )
        has_one_connection = os.environ.get("CUDA_DEVICE_MAX_CONNECTIONS") == "1"
        if self.pipeline_model_parallel_comm_backend == "ucc" and has_one_connection:
            raise ArgumentError(
                "pipeline_model_parallel_comm_backend='ucc' cannot overlap its sends under "
                "CUDA_DEVICE_MAX_CONNECTIONS=1. Raise that variable, or leave the back end out."
            )

    def _check_instances(self, layout: Layout) -> None:
        name = "num_distributed_optimizer_instances"
        dense = whole_number(name, self.num_distributed_optimizer_instances, error=LayoutError)
        expert = whole_number(f"expert_{name}", self.expert_instances, error=LayoutError)
        copies = layout.dp * layout.cp
        if self.expert_num_distributed_optimizer_instances is None:
            if copies % dense or layout.edp % dense:
                raise LayoutError(
                    f"{name}={dense} must divide both dp x cp = {copies} and edp = {layout.edp}. "
                    f"Choose a divisor of {math.gcd(copies, layout.edp)}."
                )
        elif copies % dense or layout.edp % expert:
            raise LayoutError(
                f"{name}={dense} must divide dp x cp = {copies}, and expert_{name}={expert} must "
                f"divide edp = {layout.edp}. Choose divisors of those."
            )
        if max(dense, expert) > 1 and max(layout.gtp, layout.egtp) > 1:
            raise LayoutError(
                f"{max(dense, expert)} optimizer instances cannot be combined with GTP: Megatron "
                "defines no groups for that. Leave one of the two out."
            )

    def _check_context_parallel(self, layout: Layout) -> None:
        if levels := self.hierarchical_context_parallel_sizes:
            sizes = [
                whole_number("hierarchical_context_parallel_sizes", n, 1, LayoutError)
                for n in levels
            ]
            if math.prod(sizes) != layout.cp:
                raise LayoutError(
                    f"hierarchical_context_parallel_sizes={sizes} multiply to {math.prod(sizes)}, "
                    f"but cp={layout.cp}. Make the two equal."
                )
        total = layout.size(*DYNAMIC_AXES)
        if self.hybrid_context_parallel and self.dynamic_context_parallel:
            raise ArgumentError(
                "dynamic_context_parallel is the successor of hybrid_context_parallel. Pass only "
                "one of them."
            )
        if self.hybrid_context_parallel and total % 2:
            raise LayoutError(
                f"hybrid_context_parallel needs an even dp x cp, but it is {total}. "
                "Change the layout, or leave the option out."
            )
        valid = get_valid_dynamic_context_parallel_group_sizes(total)
        if self.dynamic_context_parallel and self.min_dynamic_context_parallel_size not in valid:
            raise LayoutError(
                f"min_dynamic_context_parallel_size={self.min_dynamic_context_parallel_size!r} is "
                f"not the size of a group within dp x cp = {total}. Use one of {valid}."
            )

    def _check_split_rank(self, layout: Layout) -> None:
        split = self.pipeline_model_parallel_split_rank
        if split is None:
            return
        if whole_number("pipeline_model_parallel_split_rank", split, least=0) >= layout.pp:
            raise LayoutError(
                f"pipeline_model_parallel_split_rank={split} is not a stage of pp={layout.pp}. "
                f"Use 0 to {layout.pp - 1}."
            )

    def _check_streams_and_sharp(self) -> None:
        names = self.high_priority_stream_groups
        if isinstance(names, str):
            raise ArgumentError(
                f"high_priority_stream_groups={names!r} is not a list. Pass [{names!r}]."
            )
        for group in names or ():
            if group not in GROUPS:
                raise ArgumentError(f"high_priority_stream_groups: {no_such_group(str(group))}")
        sharp = one_of("sharp_enabled_group", self.sharp_enabled_group, (None, "dp", "dp_replica"))
        if sharp and not self.use_sharp:
            raise ArgumentError(
                f"sharp_enabled_group={sharp!r} needs use_sharp=True. Pass both, or neither."
            )
        if sharp == "dp_replica" and self.expert_instances == 1:
            raise LayoutError(
                "sharp_enabled_group='dp_replica' is the group between optimizer instances, but "
                "there is only one. Raise num_distributed_optimizer_instances, or use 'dp'."
            )


def minutes(name: str, value: object) -> timedelta:
    """`value` minutes as a timeout. If that is not valid, the error names the argument `name`."""
    if not isinstance(value, Real) or not 0 < float(value) < math.inf:
        raise ArgumentError(f"{name}={value!r} is not valid: pass a finite number above 0.")
    return timedelta(minutes=float(value))


def _torch_has(backend: str) -> bool:
    import torch.distributed as dist  # not at the top: planning a layout needs no torch

    return dist.is_backend_available(backend)
