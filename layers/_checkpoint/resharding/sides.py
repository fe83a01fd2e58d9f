"""The two sides of a reshard on one rank: the source's `Sender`, and the target's `Receiver`."""

import copy
import json
import zlib
from collections import defaultdict
from dataclasses import dataclass, field, replace
from typing import NamedTuple, TypedDict

import torch

from parallel_state import ArgumentError
from parallel_state._encoding import dtype_name, dtype_named
from parallel_state._peers import Peers
from parallel_state._sharding import Box
from parallel_state._validation import name_ranks

from ..._index import Model, ModelIndex, Optimizers
from ..._ops import BoxExchange
from ..catalog import (
    Catalog,
    LocalShards,
    StateLoader,
    gather_fp8_state,
    local_fp8_state,
    summarize,
)
from ..objects import find_unequal, replicated_buffers


class SideInfo(TypedDict):
    """What a rank tells the others of the source or the target that it has passed."""

    context: str  # the same on all its ranks; empty for a model that is whole here
    has_optimizer: bool
    has_fp8_state: bool
    has_buffers: bool


class BoxRequest(NamedTuple):
    """A request for the elements `within` a box that is `held` by the rank that is asked."""

    section: str
    name: str
    held: Box
    within: Box
    dtype: str  # on the wire: the narrower of the source's and the target's


SideInfos = list[SideInfo | None]  # by rank
Requests = dict[int, list[BoxRequest]]  # by the rank at the other end
Holders = list[tuple[int, ...]]  # the ranks of each of the catalog's places


@dataclass
class TransferPlan:
    """What the ranks have agreed on, and keep between calls. It holds no tensor."""

    sources: SideInfos
    targets: SideInfos
    catalog: Catalog
    holders: Holders
    warnings: list[str]  # not yet given
    # These follow from the targets' receivers, which are made from the fields above.
    generators_alike: bool = field(init=False)
    requests_to_answer: Requests = field(init=False)
    fingerprint: list[str | None] = field(init=False)  # this rank's


class ReshardSide:
    """The model and the optimiser that this rank has passed as the "source" or the "target"."""

    def __init__(self, name: str, model: Model, optimizer: Optimizers | None) -> None:
        self.name = name
        self.index = index = ModelIndex(model)
        self.optimizer = optimizer
        self.peers = index.whole_model_peers() if name == "source" else index.loading_peers()
        self.info = SideInfo(
            context=self.peers.scope if self.peers.size > 1 else "",
            has_optimizer=optimizer is not None,
            has_fp8_state=bool(local_fp8_state(index)),
            has_buffers=bool(replicated_buffers(index)),
        )

    def require_whole_context(self, callers: Peers, infos: SideInfos) -> None:
        """Refuse a model that a rank of its context has not passed. Its other ranks all raise."""
        context = self.info["context"]
        pairs = zip(callers.members, infos, strict=True)
        present = {member for member, info in pairs if info and info["context"] == context}
        if context and (absent := [one for one in self.peers.members if one not in present]):
            raise ArgumentError(
                f"The {self.name}'s context includes {name_ranks(absent)}, from which "
                f"reshard() got no {self.name} of that context. All its ranks must pass it, "
                "and be in the group. For a module that is one rank's alone, call in use(None)."
            )


class Sender:
    """This rank's shards of the source. Every rank of the source's context makes one together."""

    def __init__(
        self, source: ReshardSide, callers: Peers, infos: SideInfos, *, with_optimizer: bool
    ) -> None:
        source.require_whole_context(callers, infos)
        _refuse_other_sources(source.peers, callers, infos)
        self._rank = callers.rank
        index = source.index
        self.shards = shards = LocalShards(index, index.stored_names())
        has_fp8_state = any(info["has_fp8_state"] for info in infos if info)
        fp8_state = gather_fp8_state(index) if has_fp8_state else {}
        has_buffers = any(info["has_buffers"] for info in infos if info)
        unequal = find_unequal(index) if has_buffers else []
        shards.add_fp8_state(fp8_state)
        shards.add_model(source.optimizer if with_optimizer else None, "reshard()")
        shards.add_own_buffers(unequal)
        if with_optimizer:
            shards.add_random_state()
        self.fingerprint = json.dumps(shards.describe())

    def checksum_term(self, plan: TransferPlan) -> int:
        """This rank's term of a sum that is zero while the holders of each box have equal samples.

        The first holder adds its checksum once for each of the others, which subtract theirs.
        """
        if all(len(replicas) == 1 for replicas in plan.holders):
            return 0
        term = 0
        for part, sample in zip(self.shards.parts, self.shards.samples(), strict=True):
            checksum = zlib.crc32(repr(sample).encode())
            boxes = plan.catalog.tensors[part.section][part.name].boxes
            first, *others = next(plan.holders[one.place] for one in boxes if one.box == part.box)
            if self._rank in others:
                term -= checksum
            elif self._rank == first:
                term += len(others) * checksum
        return term

    def refuse_to_be_overwritten(self, receiver: "Receiver") -> None:
        """Refuse a target that shares the source's memory, except for the same elements."""
        starts = defaultdict(list)  # what begins at each address
        for section, name, box, view in self.shards.parts:
            starts[view.data_ptr()].append((section, name, box.offsets))
        for reads in receiver.loader.reads.by_place.values():
            for section, name, stored, in_stored, target in reads:
                held = starts.get(target.data_ptr())
                if held and (section, name, in_stored.shifted(stored.offsets).offsets) not in held:
                    raise ArgumentError(
                        f"The target's {name} lies in the memory of other elements, of the "
                        f"source's {held[0][1]}, and would overwrite them. Give it a tensor of its "
                        "own."
                    )

    def add_sends(self, exchange: BoxExchange, requests: Requests) -> None:
        views = {(section, name, box): view for section, name, box, view in self.shards.parts}
        for peer, theirs in requests.items():
            for section, name, held, within, dtype in theirs:
                exchange.send(within.of(views[section, name, held]), peer, dtype_named(dtype))


class Receiver:
    """The boxes that this rank's target needs, and whom it asks. Making one changes nothing."""

    def __init__(self, target: ReshardSide, callers: Peers, plan: TransferPlan) -> None:
        target.require_whole_context(callers, plan.targets)
        # The optimiser keeps what it is given, and the catalog may serve again.
        catalog = replace(plan.catalog, optimizer=copy.deepcopy(plan.catalog.optimizer))
        random_state = target.optimizer is not None
        self.loader = StateLoader(
            target.index, target.optimizer, catalog, mismatch_error, random_state=random_state
        )
        self.requests: Requests = defaultdict(list)
        self._buffers: dict[int, list[torch.Tensor]] = defaultdict(list)  # one for each request
        rank = callers.rank
        for place, reads in self.loader.reads.by_place.items():
            replicas = plan.holders[place]
            peer = rank if rank in replicas else replicas[rank % len(replicas)]
            for section, name, stored, in_stored, buffer in reads:
                dtypes = catalog.tensors[section][name].dtype, buffer.dtype
                narrower = dtype_name(min(dtypes, key=lambda dtype: dtype.itemsize))
                request = BoxRequest(section, name, stored.box, in_stored, narrower)
                self.requests[peer].append(request)
                self._buffers[peer].append(buffer)
        self.fingerprint = json.dumps([self.loader.report, self.requests])

    def add_receives(self, exchange: BoxExchange) -> None:
        for peer, requests in self.requests.items():
            for request, buffer in zip(requests, self._buffers[peer], strict=True):
                exchange.receive(buffer, peer, dtype_named(request.dtype))


def mismatch_error(problems: list[str]) -> ArgumentError:
    return ArgumentError(
        f"The source does not fit the target model: {summarize(problems)}. Build both with the "
        "same sizes and names."
    )


def _refuse_other_sources(own: Peers, callers: Peers, infos: SideInfos) -> None:
    """Refuse a source from outside this one's context: their shards would be mixed in silence."""
    passed = {member for member, info in zip(callers.members, infos, strict=True) if info}
    if own.size > 1 and (others := sorted(passed.difference(own.members))):
        raise ArgumentError(
            f"The source's context is {name_ranks(own.members)}, but reshard() got "
            f"another source from {name_ranks(others)}. Pass None there, or give each source "
            "and its target a group= of their own."
        )
