"""Choosing the few ranks that stand for a large job, from the groups that its first rank makes."""

import re
from collections.abc import Collection, Iterable, Sequence
from typing import NamedTuple

from .._hardware import GPUS_PER_HOST
from .recording import Membership

# Ours, a device mesh's and Megatron's.
_PIPELINE_ROLE = re.compile(r"(mesh_)?(pp|pipe|pipeline\w*)", re.IGNORECASE)
_OTHER_ROLE = re.compile(r"(mesh_)?([cdest]p|context|data|expert|tensor).*", re.IGNORECASE)
_MOST_STAGES = 64  # a longer chain of sends is taken for a ring


class PipelineAxis(NamedTuple):
    """Where a job's pipelines lie, if its ranks form a grid."""

    stages: int = 1
    stride: int = 1

    def stage_of(self, rank: int) -> int:
        return rank // self.stride % self.stages

    def pipeline_of(self, rank: int) -> range:
        first = rank - self.stage_of(rank) * self.stride
        return range(first, first + self.stages * self.stride, self.stride)


def names_its_pipeline(groups: Iterable[Membership]) -> bool:
    return any(_PIPELINE_ROLE.fullmatch(group.role) for group in groups)


def pipeline_axes(groups: Collection[Membership], next_stage: int | None) -> list[PipelineAxis]:
    """The pipelines of a job's first rank, the longest first. A job may have several layouts."""
    if names_its_pipeline(groups):
        named = {group.members for group in groups if _PIPELINE_ROLE.fullmatch(group.role)}
        axes = {PipelineAxis(len(ranks), ranks[1] - ranks[0]) for ranks in named if len(ranks) > 1}
        return sorted(axes, reverse=True)
    shared = [group for group in groups if next_stage in group.members]
    if not next_stage or not shared:
        return []
    role, members = min(shared, key=lambda group: len(group.members))
    stride = next_stage - members[0]
    if stride <= 0 or _OTHER_ROLE.fullmatch(role):
        return []
    # On a wider group, such as the world, the pipeline ends where another axis starts.
    steps = [ranks[1] - ranks[0] for _, ranks in groups if len(ranks) > 1]
    span = members[-1] - members[0] + 1
    span = min([span, *(step for step in steps if step > stride and step % stride == 0)])
    stages = len(range(0, span, stride))
    return [PipelineAxis(stages, stride)] if stages <= _MOST_STAGES else []


def choose_ranks(
    groups: Collection[Membership],
    next_stage: int | None,
    roots: Iterable[int],
    world: int,
    most: int,
) -> list[int]:
    """Rank 0, a neighbour in each of its groups, and one on another host.

    A stage needs the other stages' messages, so pipelines run whole. Past `most` ranks, no more are
    added.

    Args:
        roots: The ranks whose broadcasts rank 0 needs.
    """
    axes = pipeline_axes(groups, next_stage)

    def with_pipelines(ranks: set[int]) -> set[int]:
        more = {other for axis in axes for rank in ranks for other in axis.pipeline_of(rank)}
        more = {rank for rank in more if rank < world}
        return ranks if more <= ranks else with_pipelines(ranks | more)

    wanted: list[Sequence[int]] = [[root] for root in roots]  # one rank of each
    wanted += sorted(([rank for rank in members if rank] for _, members in groups), key=len)
    wanted.append(range(GPUS_PER_HOST, world))
    chosen = with_pipelines({0, next_stage or 0})
    for ranks in wanted:
        if ranks and chosen.isdisjoint(ranks):
            extended = with_pipelines(chosen | {ranks[0]})
            chosen = extended if len(extended) <= most else chosen
    return sorted(chosen)
