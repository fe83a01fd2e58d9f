"""The arguments with which a context is asked for, and the text by which ranks compare them."""

import dataclasses
import hashlib
import os
from collections.abc import Mapping, Sequence
from typing import Any

import torch.distributed as dist

from .._errors import LayoutError
from .._topology import DEFAULT_ORDER, Layout, Options
from .._validation import one_of, ranges, whole_number
from .build_groups import can_build_alone

OPTIONS = [field.name for field in dataclasses.fields(Options) if not field.name.startswith("_")]
LAYOUT_ARGUMENTS = {
    "tp": "tensor_model_parallel_size",
    "pp": "pipeline_model_parallel_size",
    "vpp": "virtual_pipeline_model_parallel_size",
    "cp": "context_parallel_size",
    "ep": "expert_model_parallel_size",
    "etp": "expert_tensor_parallel_size",
    "order": "order",
    "gtp": "gtp_remat_size",
    "egtp": "expert_gtp_remat_size",
    "gtp_sequence_shards": "gtp_remat_num_sequence_shards",
}
DEFAULT_SIZES = {
    "tp": 1,
    "pp": 1,
    "vpp": None,
    "cp": 1,
    "ep": 1,
    "etp": None,
    "order": DEFAULT_ORDER,
    "gtp": 1,
    "egtp": 1,
    "gtp_sequence_shards": 1,
}
# Options that may differ between ranks, or whose effect is compared instead of their value.
_NOT_COMPARED = {
    "use_fp8",
    "nccl_communicator_config_path",
    "get_embedding_ranks",
    "get_position_embedding_ranks",
}
# Options that are valid only for some layouts, and so go when model parallelism is taken out.
_LAYOUT_DEPENDENT_OPTIONS = (
    "hierarchical_context_parallel_sizes",
    "hybrid_context_parallel",
    "min_dynamic_context_parallel_size",
    "num_distributed_optimizer_instances",
    "expert_num_distributed_optimizer_instances",
    "pipeline_model_parallel_split_rank",
    "get_embedding_ranks",
    "get_position_embedding_ranks",
    "sharp_enabled_group",
)


def keeps_only_replicas() -> bool:
    """Whether this is the run with which `parallel-state verify SCRIPT` compares a layout."""
    return os.environ.get("PARALLEL_STATE_REPLICAS_ONLY") == "1"


@dataclasses.dataclass(frozen=True)
class ContextArguments:
    """What a user has asked for, unchecked: a rank with a bad value must still reach the roll call.

    Attributes:
        call: The public function that was called, for messages.
        sizes: Keywords of `Layout`.
        keywords: Keywords of `Options`.
        ranks: The layout's global ranks. None is all.
        members_only: Only the `ranks`, which are consecutive, make the call.
    """

    call: str
    sizes: Mapping[str, Any]
    keywords: Mapping[str, Any]
    ranks: Sequence[int] | None = None
    members_only: bool = False

    def without_model_parallelism(self) -> "ContextArguments":
        kept = {k: v for k, v in self.keywords.items() if k not in _LAYOUT_DEPENDENT_OPTIONS}
        return ContextArguments(self.call, DEFAULT_SIZES, kept)

    def options(self) -> Options:
        for name in self.keywords.keys() - vars(Options()).keys():
            one_of("option", name, OPTIONS)
        return Options(**self.keywords)

    def layout(self) -> Layout:
        return Layout(**self._sizes_with_world())

    def members(self, layout: Layout) -> Sequence[int]:
        """The global ranks of `layout`."""
        world_size = dist.get_world_size()
        members: Sequence[int] = range(world_size)
        if self.ranks is not None:
            members = tuple(whole_number("ranks", rank, 0, LayoutError) for rank in self.ranks)
            if list(members) != sorted(set(members)) or any(rank >= world_size for rank in members):
                raise LayoutError(
                    f"ranks={self.ranks} is not valid. List distinct ranks below {world_size}, "
                    "ascending."
                )
        if len(members) != layout.world_size:
            raise LayoutError(
                f"The layout has world_size={layout.world_size}, but it was given {len(members)} "
                f"ranks. Pass ranks= with exactly {layout.world_size} of them, or change the "
                "layout."
            )
        return members

    def settings(self) -> dict[str, str]:
        """What all ranks must have in common, as text. This cannot fail, whatever the values."""
        sizes = self._sizes_with_world()
        if sizes["etp"] == sizes["tp"]:
            sizes["etp"] = None  # the default, so that a wrong tp is reported once
        named = {_label(field): value for field, value in sizes.items()}
        options = {**vars(Options()), **self.keywords}
        named |= {name: value for name, value in options.items() if name not in _NOT_COMPARED}
        settings = {name.lstrip("_"): _text(value) for name, value in named.items()}
        settings["ranks"] = "all" if self.ranks is None else _describe_ranks(self.ranks)
        settings["builds only its own groups (see TORCH_DIST_INIT_BARRIER)"] = str(
            can_build_alone()
        )
        return settings

    def _sizes_with_world(self) -> dict[str, Any]:
        return {"world_size": dist.get_world_size(), **self.sizes}


def _label(field: str) -> str:
    argument = LAYOUT_ARGUMENTS.get(field, field)
    return field if argument == field else f"{argument} ({field})"


def _text(value: object) -> str:
    """Equal text for values that mean the same, such as 30 and 30.0, or a list and a tuple."""
    if isinstance(value, set | frozenset):  # their order differs between processes
        return _text(sorted(value, key=str))
    if isinstance(value, list | tuple):
        return f"[{', '.join(map(_text, value))}]"
    if isinstance(value, float) and value.is_integer():
        return str(int(value))
    return str(value)


def _describe_ranks(ranks: Sequence[int]) -> str:
    if ranks == range(dist.get_world_size()) or ranks == list(range(dist.get_world_size())):
        return "all"
    text = ranges(ranks) if all(isinstance(rank, int) for rank in ranks) else str(ranks)
    # A long list is cut short, so a digest stands for the rest.
    if "more" not in text:
        return text
    digest = hashlib.blake2b(str(ranks).encode(), digest_size=4).hexdigest()
    return f"{text} (#{digest})"
