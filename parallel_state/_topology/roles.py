"""The table of groups: each role's name, members and lane. Needs no torch.

A role is a kind of group, such as "tp". Its name is the one that `ParallelContext.group` takes.
"""

import itertools
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from enum import Enum
from functools import partial

from .._errors import LayoutError
from .layout import Layout
from .options import (
    DYNAMIC_AXES,
    Options,
    RankChooser,
    default_embedding_ranks,
    default_position_embedding_ranks,
    get_valid_dynamic_context_parallel_group_sizes,
)

Ranks = tuple[int, ...]


class Lane(Enum):
    """The kind of traffic that a group carries. Roles share a communicator only within a lane.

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

# Under GTP, Megatron's model-parallel groups gain its axis, and its data-parallel groups have
# variants without it. With no GTP, each is only another name for the role that it is listed under.
_GTP_VARIANTS = {
    "dp_cp": Role("dp_cp_no_gtp", _GRADIENTS, ("dp_no_gtp", "cp_no_gtp"), "dp_cp"),
    "dp": Role("dp_no_gtp", _GRADIENTS, ("dp_no_gtp",), "dp"),
    "tp_pp": Role("mp", _MODEL, ("tp", "gtp", "pp"), "mp"),
}
_EXPERT_GTP_VARIANTS = {
    "edp": Role("edp_no_gtp", _GRADIENTS, ("edp_no_gtp",), "ep_dp"),
    "etp_ep_pp": Role("etp_ep_egtp_pp", _MODEL, ("etp", "ep", "egtp", "pp"), "tp_ep_gtp_remat_pp"),
}
# Such a variant takes over its role's name in the NCCL file, and the role itself gets these.
_KEYS_UNDER_GTP = {"dp_cp": "gtp_remat_dp_cp", "dp": "gtp_remat_dp", "edp": "ep_gtp_remat_dp"}

_DENSE_WITH_GLOO = ("dp_cp", "dp", "intra_dp_cp")
_WITH_GLOO = (*_DENSE_WITH_GLOO, "edp", "intra_edp")
#: The option that builds each optional role.
BUILT_BY = {
    "dp_cp_all_gather": "create_all_gather_group=True",
    "param_all_gather": "create_separate_param_all_gather_groups=True",
    "expert_param_all_gather": "create_separate_param_all_gather_groups=True, and ep > 1",
    "inter_dp_cp": "num_distributed_optimizer_instances > 1",
    "inter_edp": "num_distributed_optimizer_instances > 1",
    "hcp_0": "hierarchical_context_parallel_sizes=[...]",
    "encoder_relative_position_embedding": "compat.apex.initialize_model_parallel()",
    "decoder_relative_position_embedding": "compat.apex.initialize_model_parallel()",
    **{f"{name}_gloo": "create_gloo_process_groups=True, and no GTP" for name in _WITH_GLOO},
}


class RoleTable:
    """The roles, or kinds of group, that a layout and its options call for.

    Attributes:
        members: Maps the layout's ranks to global ones, in ascending order.
        roles: By name, in the order in which their groups are built.
        aliases: Further names for those roles.
    """

    def __init__(self, layout: Layout, options: Options, members: Sequence[int]) -> None:
        self.layout = layout
        self.members = members
        self.roles = dict(PLAIN_ROLES)
        self.aliases = {"amax": "tp_dp_cp"}
        self._add_gtp("gtp", "gtp_remat", _GTP_VARIANTS)
        self._add_gtp("egtp", "expt_gtp_remat", _EXPERT_GTP_VARIANTS)
        self._add(*_embedding_roles(options), *_hierarchical_cp_roles(options))
        self._add_dynamic(options)
        self._add_instances(options.num_distributed_optimizer_instances, options.expert_instances)
        if options.create_all_gather_group:
            self._add_all_gather("dp_cp_all_gather", like="dp_cp_no_gtp", key="dp_cp")
        if options.create_separate_param_all_gather_groups:
            self.add_param_all_gather(with_experts=True)
        if options.create_gloo_process_groups and layout.gtp == 1:
            self._add_gloo_roles()

    def resolve(self, name: str) -> str:
        """The name of the role that `name` means."""
        return self.aliases.get(name, name)

    def add_param_all_gather(self, *, with_experts: bool) -> None:
        """Add second groups over the ranks that shard the parameters, for all-gathering those."""
        self._add_all_gather("param_all_gather", like="intra_dp_cp_no_gtp", key="dp_cp")
        if with_experts and self.layout.ep > 1:
            self._add_all_gather("expert_param_all_gather", like="intra_edp_no_gtp", key="ep_dp")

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

    def _add(self, *roles: Role) -> None:
        self.roles.update({role.name: role for role in roles})

    def _alias(self, alias: str, name: str) -> None:
        self.aliases[alias] = self.resolve(name)

    def _add_gtp(self, axis: str, megatron_name: str, variants: dict[str, Role]) -> None:
        self._add(Role(axis, _MODEL, (axis,), megatron_name))
        for name, variant in variants.items():
            if self.layout.size(axis) == 1:
                self._alias(variant.name, name)
                continue
            self._add(variant)
            if name in _KEYS_UNDER_GTP:
                self._add(replace(self.roles[name], megatron_name=_KEYS_UNDER_GTP[name]))

    def _add_dynamic(self, options: Options) -> None:
        total = self.layout.size(*DYNAMIC_AXES)
        sizes: list[int] = []
        if options.hybrid_context_parallel:
            sizes = [2**exponent for exponent in range(1, total.bit_length() - 1)]
            self.aliases.update({f"hybrid_{size}": f"dynamic_{size}" for size in sizes})
        if options.dynamic_context_parallel:
            valid = get_valid_dynamic_context_parallel_group_sizes(total)
            sizes = [size for size in valid if size >= options.min_dynamic_context_parallel_size]
        for size in sizes:
            name = f"dynamic_{size}"
            if size == total:
                self._alias(name, "dp_cp_no_gtp")
            else:
                runs = partial(_strided_groups, 1, size)
                self._add(Role(name, _MODEL, DYNAMIC_AXES, "dp_cp", runs))
            if self.layout.tp == 1:
                self._alias(f"tp_{name}", name)
            elif options.dynamic_context_parallel:
                split = partial(_with_tp_peers, self.layout, size)
                self._add(Role(f"tp_{name}", _MODEL, ("tp", *DYNAMIC_AXES), "tp_cp", split))

    def _add_instances(self, dense: int, expert: int) -> None:
        dense_copies = self.layout.dp * self.layout.cp // dense
        expert_copies = self.layout.edp // expert
        for name, key, instances, copies in (
            ("dp_cp", "intra_dp_cp", dense, dense_copies),
            ("edp", "intra_ep_dp", expert, expert_copies),
        ):
            if instances == 1:  # it spans the whole group
                self._alias(f"intra_{name}", name)
                self._alias(f"intra_{name}_no_gtp", f"{name}_no_gtp")
            else:
                runs = partial(_strided_groups, 1, copies)
                self._add(Role(f"intra_{name}", _GRADIENTS, self.roles[name].axes, key, runs))
                self._alias(f"intra_{name}_no_gtp", f"intra_{name}")

        if expert > 1:
            one_of_each = partial(_strided_groups, expert_copies, expert)
            self._add(Role("inter_edp", _GRADIENTS, ("edp",), "inter_ep_dp", one_of_each))
        if dense == expert > 1:  # Megatron then has one group for both
            self._alias("inter_dp_cp", "inter_edp")
        elif dense > 1:
            one_of_each = partial(_strided_groups, dense_copies, dense)
            self._add(Role("inter_dp_cp", _GRADIENTS, ("dp", "cp"), "inter_ep_dp", one_of_each))

        world = ("etp", "ep", "edp", "pp")
        split = partial(self._by_instance, expert_copies) if expert > 1 else None
        self._add(Role("optimizer_instance", _GRADIENTS, world, "intra_dist_opt_instance", split))

    def _by_instance(self, copies_each: int, _world: Ranks) -> list[Ranks]:
        copies = list(self.layout.groups("etp", "ep", "pp"))
        groups = []
        for first in range(0, len(copies), copies_each):
            ranks = itertools.chain.from_iterable(copies[first : first + copies_each])
            groups.append(tuple(sorted(self.members[rank] for rank in ranks)))
        return groups

    def _add_all_gather(self, name: str, like: str, key: str) -> None:
        role = self.roles[self.resolve(like)]
        self._add(replace(role, name=name, lane=Lane.ALL_GATHER, megatron_name=key))

    def _add_gloo_roles(self) -> None:
        for name in _WITH_GLOO if self.layout.egtp == 1 else _DENSE_WITH_GLOO:
            if name in self.aliases:
                self._alias(f"{name}_gloo", f"{self.aliases[name]}_gloo")
            else:
                role = self.roles[name]
                self._add(replace(role, name=f"{name}_gloo", lane=Lane.GLOO, megatron_name=None))


def _strided_groups(step: int, size: int, ranks: Ranks) -> list[Ranks]:
    """Groups of `size` ranks that lie `step` apart in `ranks`."""
    block = step * size
    return [
        ranks[start + offset : start + block : step]
        for start in range(0, len(ranks), block)
        for offset in range(step)
    ]


def _with_tp_peers(layout: Layout, size: int, ranks: Ranks) -> list[Ranks]:
    """Each dynamic group of `size` ranks, joined with those of its tensor-parallel peers."""
    groups = defaultdict(list)
    for rank, alike in zip(ranks, layout.ranks(0, "tp", *DYNAMIC_AXES), strict=True):
        groups[layout.index(alike, *DYNAMIC_AXES) // size].append(rank)
    return list(map(tuple, groups.values()))


def _hierarchical_cp_roles(options: Options) -> Iterator[Role]:
    step = 1
    for level, size in enumerate(options.hierarchical_context_parallel_sizes or ()):
        yield Role(f"hcp_{level}", _MODEL, ("cp",), "hcp", partial(_strided_groups, step, size))
        step *= size


def _embedding_roles(options: Options) -> Iterator[Role]:
    split = options.pipeline_model_parallel_split_rank

    def role(name: str, megatron_name: str, default: RankChooser) -> Role:
        option = f"get_{name}_ranks"
        given = getattr(options, option)
        decoder_stage = None if given else split  # a user's function has the last word
        choose = partial(_chosen_stages, option, given or default, decoder_stage)
        return Role(name, Lane.PIPELINE, ("pp",), megatron_name, choose)

    yield role("embedding", "embd", default_embedding_ranks)
    yield role("position_embedding", "pos_embd", default_position_embedding_ranks)
    if options._relative_position_groups:
        halves = {"encoder": slice(split), "decoder": slice(split, None)}
        if split is None:
            halves = dict.fromkeys(halves, slice(1))
        for side, stages in halves.items():
            name = f"{side}_relative_position_embedding"
            yield Role(name, Lane.PIPELINE, ("pp",), split=partial(_slice_of_stages, stages))


def _slice_of_stages(stages: slice, pipeline: Ranks) -> list[Ranks]:
    chosen = pipeline if len(pipeline) == 1 else pipeline[stages]
    return [chosen] if chosen else []


def _chosen_stages(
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
