"""The table of groups: each role's name, members and lane. Needs no torch."""

import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from enum import Enum
from functools import partial

from .._errors import LayoutError
from .layout import Layout
from .options import Options, RankChooser, default_embedding_ranks, default_position_embedding_ranks

Ranks = tuple[int, ...]


class Lane(Enum):
    """Roles share a communicator only within a lane.

    Two lanes run in no fixed order relative to each other (DDP's buckets against a layer's
    backward, say). On one communicator, ranks could then pair up the wrong collectives and swap
    data without an error.
    """

    MODEL = "model"
    GRADIENTS = "gradients"
    ALL_GATHER = "all-gather"  # asked for in order to overlap with the gradients
    PIPELINE = "pipeline"
    AMAX = "amax"
    GLOO = "gloo"


@dataclass(frozen=True)
class Role:
    """One kind of group: the ranks that differ only along `axes`, further divided by `split`."""

    name: str
    lane: Lane
    axes: tuple[str, ...]
    megatron_name: str | None = None  # its key in Megatron's NCCL configuration file
    split: Callable[[Ranks], list[Ranks]] | None = None  # takes and gives global ranks


_MODEL = Lane.MODEL
_GRADIENTS = Lane.GRADIENTS
_AMAX = Lane.AMAX
PLAIN_ROLES = {
    role.name: role
    for role in (
        # First, as switches have few SHARP slots and hand them to the earliest communicators.
        Role("dp_cp", _GRADIENTS, ("dp", "cp"), "dp_cp"),
        Role("dp", _GRADIENTS, ("dp",), "dp"),
        Role("edp", _GRADIENTS, ("edp",), "ep_dp"),
        Role("tp", _MODEL, ("tp",), "tp"),
        Role("cp", _MODEL, ("cp",), "cp"),
        Role("tp_cp", _MODEL, ("tp", "cp"), "tp_cp"),
        Role("tp_pp", _MODEL, ("tp", "pp"), "mp"),
        Role("ep", _MODEL, ("ep",), "ep"),
        Role("etp", _MODEL, ("etp",), "ep_tp"),
        Role("etp_ep", _MODEL, ("etp", "ep"), "tp_ep_mp"),
        Role("etp_ep_pp", _MODEL, ("etp", "ep", "pp"), "tp_ep_pp"),
        Role("pp", Lane.PIPELINE, ("pp",), "pp"),
        Role("tp_dp_cp", _AMAX, ("tp", "dp", "cp"), "tp_dp_cp"),
        Role("tp_dp", _AMAX, ("tp", "dp"), "tp_dp"),
        Role("amax_tp", _AMAX, ("tp",), "tp"),
        Role("amax_tp_cp", _AMAX, ("tp", "cp"), "tp_cp"),
    )
}

_GLOO_OPTION = "create_gloo_process_groups=True"
#: The option that builds each optional role.
BUILT_BY = {
    "dp_cp_all_gather": "create_all_gather_group=True",
    "inter_edp": "num_distributed_optimizer_instances > 1",
    "hcp_0": "hierarchical_context_parallel_sizes=[...]",
    "encoder_relative_position_embedding": "compat.apex.initialize_model_parallel()",
    "decoder_relative_position_embedding": "compat.apex.initialize_model_parallel()",
    **{f"{name}_gloo": _GLOO_OPTION for name in ("dp", "dp_cp", "edp", "intra_dp_cp", "intra_edp")},
}


class RoleTable:
    """The roles of one context.

    `members` maps the layout's ranks to global ones, in ascending order.
    """

    def __init__(self, layout: Layout, options: Options, members: Sequence[int]) -> None:
        self.layout = layout
        self.members = members
        roles = [*PLAIN_ROLES.values(), *_embeddings(options), *_context_parallel(layout, options)]
        roles += self._optimizer_instances(options.num_distributed_optimizer_instances)
        if options.create_all_gather_group:
            roles.append(Role("dp_cp_all_gather", Lane.ALL_GATHER, ("dp", "cp"), "dp_cp"))
        if options.create_gloo_process_groups:
            twins = [role for role in roles if f"{role.name}_gloo" in BUILT_BY]
            roles += [
                Role(f"{role.name}_gloo", Lane.GLOO, role.axes, None, role.split) for role in twins
            ]
        self.roles = {role.name: role for role in roles}

        self.aliases = {"amax": "tp_dp_cp"}
        for name in ("dp_cp", "edp", "dp_cp_gloo", "edp_gloo"):
            if name in self.roles and f"intra_{name}" not in self.roles:
                self.aliases[f"intra_{name}"] = name  # one instance spans the whole group

    def own(self, role: Role, rank: int) -> Ranks | None:
        """The global ranks of the group that layout rank `rank` has in `role`, if it has one."""
        groups = self.divide(role, self.layout.ranks(rank, *role.axes))
        return next((group for group in groups if self.members[rank] in group), None)

    def all(self, role: Role) -> Iterator[Ranks]:
        """Every group of `role`, in global ranks."""
        for parent in self.layout.groups(*role.axes):
            yield from self.divide(role, parent)

    def divide(self, role: Role, parent: Ranks) -> list[Ranks]:
        """The groups that `role` makes of one group of layout ranks over its axes."""
        if self.members != range(self.layout.world_size):
            parent = tuple(self.members[rank] for rank in parent)
        return role.split(parent) if role.split else [parent]

    def _optimizer_instances(self, instances: int) -> list[Role]:
        layout = self.layout
        world_axes = ("etp", "ep", "edp", "pp")
        instance = Role("optimizer_instance", _GRADIENTS, world_axes, "intra_dist_opt_instance")
        if instances == 1:
            return [instance]
        dense_copies = layout.dp * layout.cp // instances
        expert_copies = layout.edp // instances

        def by_instance(_world: Ranks) -> list[Ranks]:
            copies = list(layout.groups("etp", "ep", "pp"))
            groups = []
            for first in range(0, layout.edp, expert_copies):
                ranks = itertools.chain.from_iterable(copies[first : first + expert_copies])
                groups.append(tuple(sorted(self.members[rank] for rank in ranks)))
            return groups

        dense_neighbours = partial(_level, 1, dense_copies)
        expert_neighbours = partial(_level, 1, expert_copies)
        one_of_each_instance = partial(_level, expert_copies, instances)
        return [
            Role("intra_dp_cp", _GRADIENTS, ("dp", "cp"), "intra_dp_cp", dense_neighbours),
            Role("intra_edp", _GRADIENTS, ("edp",), "intra_ep_dp", expert_neighbours),
            Role("inter_edp", _GRADIENTS, ("edp",), "inter_ep_dp", one_of_each_instance),
            replace(instance, split=by_instance),
        ]


def _level(step: int, size: int, ranks: Ranks) -> list[Ranks]:
    """Groups of `size` ranks that lie `step` apart in `ranks`."""
    block = step * size
    return [
        ranks[start + offset : start + block : step]
        for start in range(0, len(ranks), block)
        for offset in range(step)
    ]


def _context_parallel(layout: Layout, options: Options) -> Iterator[Role]:
    step = 1
    for level, size in enumerate(options.hierarchical_context_parallel_sizes or ()):
        yield Role(f"hcp_{level}", _MODEL, ("cp",), "hcp", partial(_level, step, size))
        step *= size
    if options.hybrid_context_parallel:
        size = 2
        while 2 * size <= layout.dp * layout.cp:
            yield Role(f"hybrid_{size}", _MODEL, ("dp", "cp"), "dp_cp", partial(_level, 1, size))
            size *= 2


def _embeddings(options: Options) -> Iterator[Role]:
    split = options.pipeline_model_parallel_split_rank

    def role(name: str, megatron_name: str, default: RankChooser) -> Role:
        option = f"get_{name}_ranks"
        given = getattr(options, option)
        decoder_stage = None if given else split  # a user's function has the last word
        choose = partial(_stages, option, given or default, decoder_stage)
        return Role(name, Lane.PIPELINE, ("pp",), megatron_name, choose)

    yield role("embedding", "embd", default_embedding_ranks)
    yield role("position_embedding", "pos_embd", default_position_embedding_ranks)
    if options._relative_position_groups:
        halves = {"encoder": slice(split), "decoder": slice(split, None)}
        if split is None:
            halves = dict.fromkeys(halves, slice(1))
        for side, stages in halves.items():
            name = f"{side}_relative_position_embedding"
            yield Role(name, Lane.PIPELINE, ("pp",), split=partial(_cut, stages))


def _cut(stages: slice, pipeline: Ranks) -> list[Ranks]:
    chosen = pipeline if len(pipeline) == 1 else pipeline[stages]
    return [chosen] if chosen else []


def _stages(
    option: str, choose: RankChooser, decoder_stage: int | None, pipeline: Ranks
) -> list[Ranks]:
    chosen = set(choose(list(pipeline)))
    if not chosen <= set(pipeline):
        raise LayoutError(
            f"{option} chose ranks {sorted(chosen)} from the pipeline {list(pipeline)}. "
            "It must return members of the pipeline that it is given."
        )
    if decoder_stage is not None:
        chosen.add(pipeline[decoder_stage])
    return [tuple(rank for rank in pipeline if rank in chosen)] if chosen else []
