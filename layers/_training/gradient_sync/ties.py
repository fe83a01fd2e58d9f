"""Tied weights, which several pipeline stages hold: making the copies equal, and their bucket.

A layer that is tied as a whole also has one router bias and one delayed FP8 state.
"""

from collections import Counter
from typing import NamedTuple

import torch

from fp8._delayed import Fp8Meta
from parallel_state import ArgumentError, ParallelContext
from parallel_state._encoding import dtype_name, dtype_named
from parallel_state._groups import role_table_of
from parallel_state._sharding import is_dtensor, local

from ..._index import Entry, ModelIndex, Tie, different_tensors
from ..._modules import MoE
from .buckets import Bucket, BucketMember, reduce_dtype


class _TiedCopy(NamedTuple):
    """One copy of a tied weight. All start with the values of the copy that sorts first."""

    lacks_init: bool
    chunk: int
    pipeline_rank: int
    tie: str
    dtype: str
    elements: int  # of the local tensor
    description: str  # of all that the copies must have in common

    @classmethod
    def of(cls, entry: Entry, tie: str, rank: int) -> "_TiedCopy":
        held = local(entry.tensor)
        dtype = dtype_name(held.dtype)
        shapes = f"{tuple(held.shape)} out of {tuple(entry.spec.global_shape)}"
        offsets = [list(piece.offsets) for piece in entry.spec.pieces]
        description = f"{dtype} of shape {shapes} at {offsets}"
        return cls(not entry.has_init, entry.chunk, rank, tie, dtype, held.numel(), description)


@torch.no_grad()
def tied_bucket(index: ModelIndex) -> Bucket | None:
    """Make the copies of each tied weight equal. Returns their bucket, if this stage takes part."""
    ties = index.ties()
    context = index.context
    if context is None or not ties:
        return None
    _refuse_ambiguous(ties)
    index.require_unique_names()
    sources = _source_copies(index, ties)
    fp8_layers = _tie_fp8_layers(index)
    _copy_router_biases(index, sources)
    group = _group_for(ties, context)
    if group not in context.roles:
        return None
    mine = {e.tie: BucketMember(e, e.tensor) for e in index.parameters if e.tie in ties}
    bucket = Bucket(
        context,
        group,
        members=[mine.get(label) for label in ties],
        sizes=[sources[label].elements for label in ties],
        dtype=reduce_dtype(dtype_named(source.dtype) for source in sources.values()),
        fp8_layers=fp8_layers,
    )

    # Only the source of each tie sends its values, so the all-reduce acts as a broadcast.
    rank = index.coordinates.ranks["pp"]
    sent = [local(mine[tie].tensor) if sources[tie].pipeline_rank == rank else None for tie in ties]
    values, _ = bucket.all_reduce(sent)
    for member, value in zip(bucket.members, values, strict=True):
        if member is not None:
            held = local(member.tensor)
            held.copy_(value.view(held.shape))
    return bucket


def refuse_one_tie_in_two_chunks(index: ModelIndex) -> None:
    named = [entry for entry in index.entries if entry.is_parameter and entry.is_named]
    for first, second in different_tensors(named, key=lambda entry: entry.name):
        if first.chunk != second.chunk:
            raise ArgumentError(
                f"Chunks {first.chunk} and {second.chunk} of this rank both have {first.name!r}, "
                "but a name ties only layers on different ranks. Put one module in both chunks, "
                "or give the layers different names."
            )
    for first, second in different_tensors(index.parameters, key=lambda entry: entry.tie):
        if first.chunk != second.chunk and is_dtensor(first.tensor):
            raise ArgumentError(
                f"Chunks {first.chunk} and {second.chunk} of this rank both have the tie "
                f"{first.tie!r}, but FSDP2 has given each a tensor of its own. Use fsdp=False, or "
                "put the two ends on different pipeline ranks."
            )


def _source_copies(index: ModelIndex, ties: dict[str, Tie]) -> dict[str, _TiedCopy]:
    """Check that all copies of each tie are alike, and return the one whose values all take."""
    mine = [
        _TiedCopy.of(entry, entry.tie, index.coordinates.ranks["pp"])
        for entry in index.entries
        if entry.is_parameter and entry.tie is not None and entry.tie in ties
    ]
    sources: dict[str, _TiedCopy] = {}
    settings = []
    for theirs in index.stages.all_gather(mine):
        copies = [_TiedCopy(*fields) for fields in theirs]
        settings.append({f"the tied weight {copy.tie!r}": copy.description for copy in copies})
        for copy in copies:
            sources[copy.tie] = min(copy, sources.get(copy.tie, copy))
    advice = "One name ties them. Build them alike, or give them different names."
    index.stages.require_equal("GradientSync()", settings, advice)
    return sources


def _tie_fp8_layers(index: ModelIndex) -> list[tuple[int, Fp8Meta | None]]:
    """Mark the FP8 layers that another stage has under the same name, and list all tied ones."""
    mine = {name: layer.fp8_meta for name, layer in index.fp8_layers() if layer._config.is_named}
    sizes = [(name, meta.products) for name, meta in mine.items()]
    by_stage = index.stages.all_gather(sizes)
    stages = Counter((name, products) for theirs in by_stage for name, products in theirs)
    for name, meta in mine.items():
        meta.is_tied = stages[name, meta.products] > 1
    return [
        (products, mine[name] if (name, products) in sizes else None)
        for (name, products), count in stages.items()
        if count > 1
    ]


def _copy_router_biases(index: ModelIndex, sources: dict[str, _TiedCopy]) -> None:
    """Copy each tied router's bias from the source of its weight. `Balancer` keeps them equal."""
    biases = {
        entry.tie: entry.module.router_bias
        for entry in index.parameters
        if entry.tie in sources
        and entry.key == "router_weight"
        and isinstance(entry.module, MoE)
        and entry.module.router_bias is not None
    }
    mine = {tie: bias.tolist() for tie, bias in biases.items()}
    by_stage = index.stages.all_gather(mine)
    for tie, bias in biases.items():
        if (values := by_stage[sources[tie].pipeline_rank].get(tie)) is not None:
            bias.copy_(torch.tensor(values))


def _group_for(ties: dict[str, Tie], context: ParallelContext) -> str:
    """The embedding group if it has every stage with a tie, and otherwise the whole pipeline."""
    table = role_table_of(context)
    embedding_groups = table.divide(
        table.roles["embedding"], context.layout.ranks(context.rank, "pp")
    )
    in_embedding = {rank for ranks in embedding_groups for rank in ranks}
    tied = {context.members("pp")[stage] for tie in ties.values() for stage in tie.stages}
    return "embedding" if tied <= in_embedding else "pp"


def _refuse_ambiguous(ties: dict[str, Tie]) -> None:
    for label, tie in ties.items():
        if tie.is_ambiguous:
            raise ArgumentError(
                f"Stages {tie.stages} have the name or tie {label!r}, but on one of them it means "
                "two tensors. Assign one Parameter to both there, or give them different names."
            )
