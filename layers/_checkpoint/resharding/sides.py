"""A rank's two parts in a reshard: it may hold some of the source, and some of the target."""

import copy
import zlib
from collections import defaultdict
from dataclasses import replace
from typing import Any, NamedTuple

import torch

from parallel_state import ArgumentError
from parallel_state._encoding import dtype_name, dtype_named
from parallel_state._peers import Peers
from parallel_state._sharding import Box
from parallel_state._validation import name_ranks

from ..._index import Model, ModelIndex, Optimizers
from ..._ops import BoxExchange
from ..catalog import Catalog, Offer, Read, Restore
from ..full_state import gather_fp8_state, local_fp8_state, some_of
from ..objects import find_unequal, replicated_buffers


class Role(NamedTuple):
    """What a rank tells the others of a model that it has passed."""

    context: str  # the same on all its ranks; empty for a model that is whole here
    has_optimizer: bool
    has_fp8_state: bool
    has_buffers: bool


class Request(NamedTuple):
    """For a box within a box that another rank holds."""

    section: str
    name: str
    held: Box
    within: Box
    dtype: str  # on the wire


Roles = list[Role | None]  # by rank


class _Side:
    _argument: str
    _peers: Peers

    def __init__(self, model: Model, optimizer: Optimizers | None) -> None:
        self.index = ModelIndex(model)
        self._optimizer = optimizer

    def role(self) -> Role:
        channel = self._peers.scope if self._peers.size > 1 else ""
        return Role(
            channel,
            has_optimizer=self._optimizer is not None,
            has_fp8_state=bool(local_fp8_state(self.index)),
            has_buffers=bool(replicated_buffers(self.index)),
        )

    def _require_peers(self, peers: Peers, roles: Roles) -> None:
        """All ranks of the model's context that are here raise, or none."""
        context = self.role().context
        pairs = zip(peers.members, roles, strict=True)
        present = {member for member, role in pairs if role and role.context == context}
        if context and (absent := [one for one in self._peers.members if one not in present]):
            raise ArgumentError(
                f"The {self._argument}'s context includes {name_ranks(absent)}, from which "
                f"reshard() got no {self._argument} of that context. All its ranks must pass it, "
                "and be in the group. For a module that is one rank's alone, call in use(None)."
            )


class Source(_Side):
    _argument = "source"

    def __init__(self, model: Model, optimizer: Optimizers | None) -> None:
        super().__init__(model, optimizer)
        self._peers = self.index.whole_model_peers()

    def describe(self, peers: Peers, roles: Roles, *, with_optimizer: bool) -> dict[str, Any]:
        """Every rank of its context calls this."""
        self._require_peers(peers, roles)
        self._refuse_other_sources(peers, roles)
        self.offer = offer = Offer(self.index)
        has_fp8_state = any(role.has_fp8_state for role in roles if role)
        fp8_state = gather_fp8_state(self.index) if has_fp8_state else {}
        has_buffers = any(role.has_buffers for role in roles if role)
        unequal = find_unequal(self.index) if has_buffers else []
        offer.add_fp8_state(fp8_state)
        offer.add_model(self._optimizer if with_optimizer else None, "reshard()")
        offer.add_own_buffers(unequal)
        if with_optimizer:
            offer.add_random_state()
        return offer.describe()

    def checksum_term(self, rank: int, catalog: Catalog, holders: list[list[int]]) -> int:
        """All ranks' terms add up to zero as long as the holders of each box have equal samples.

        The first holder adds its checksum once for each of the others, which subtract theirs.
        """
        term = 0
        for part, sample in zip(self.offer.parts, self.offer.samples(), strict=True):
            checksum = zlib.crc32(repr(sample).encode())
            boxes = catalog.tensors[part.section][part.name].boxes
            first, *others = next(holders[one.place] for one in boxes if one.box == part.box)
            if rank in others:
                term -= checksum
            elif rank == first and others:
                term += len(others) * checksum
        return term

    def refuse_to_be_overwritten(self, target: "Target") -> None:
        """The two may share memory where it holds the same elements in both."""
        starts = defaultdict(list)  # what begins at each address
        for section, name, box, view in self.offer.parts:
            starts[view.data_ptr()].append((section, name, box.offsets))
        for reads in target.restore.reads.by_place.values():
            for section, name, stored, in_stored, room in reads:
                held = starts.get(room.data_ptr())
                if held and (section, name, in_stored.shifted(stored.offsets).offsets) not in held:
                    raise ArgumentError(
                        f"The target's {name} lies in the memory of other elements, of the "
                        f"source's {held[0][1]}, and would overwrite them. Give it a tensor of its "
                        "own."
                    )

    def add_sends(self, exchange: BoxExchange, requests: dict[int, list[Request]]) -> None:
        views = {(section, name, box): view for section, name, box, view in self.offer.parts}
        for peer, theirs in requests.items():
            for section, name, held, within, dtype in theirs:
                exchange.send(within.of(views[section, name, held]), peer, dtype_named(dtype))

    def _refuse_other_sources(self, peers: Peers, roles: Roles) -> None:
        """Shards are not compared, so those of two models would be mixed in silence."""
        if self._peers.size == 1:
            return
        passed = {member for member, role in zip(peers.members, roles, strict=True) if role}
        if others := sorted(passed.difference(self._peers.members)):
            raise ArgumentError(
                f"The source's context is {name_ranks(self._peers.members)}, but reshard() got "
                f"another source from {name_ranks(others)}. Pass None there, or give each source "
                "and its target a group= of their own."
            )


class Target(_Side):
    _argument = "target"

    def __init__(self, model: Model, optimizer: Optimizers | None) -> None:
        super().__init__(model, optimizer)
        self._peers = self.index.loading_peers()
        self.requests: dict[int, list[Request]] = defaultdict(list)  # by the rank to answer
        self._rooms: dict[int, list[torch.Tensor]] = defaultdict(list)  # for the answers

    def describe(
        self, peers: Peers, roles: Roles, catalog: Catalog, holders: list[list[int]]
    ) -> dict[str, Any]:
        """Work out what this rank needs, and from whom. It changes nothing.

        Args:
            holders: The ranks of each of the catalog's places.
        """
        self._require_peers(peers, roles)
        # The optimiser keeps what it is given, and the catalog may serve again.
        catalog = replace(catalog, optimizer=copy.deepcopy(catalog.optimizer))
        self.restore = Restore(self.index, self._optimizer, catalog, misfit)
        generators = None if self._optimizer is None else self.restore.want_random_state()
        for place, reads in self.restore.reads.by_place.items():
            replicas = holders[place]
            peer = peers.rank if peers.rank in replicas else replicas[peers.rank % len(replicas)]
            self.requests[peer] += [_request(read, catalog) for read in reads]
            self._rooms[peer] += [read.target for read in reads]
        return {"names": self.restore.names, "generators": generators}

    def add_receives(self, exchange: BoxExchange) -> None:
        for peer, requests in self.requests.items():
            for request, room in zip(requests, self._rooms[peer], strict=True):
                exchange.receive(room, peer, dtype_named(request.dtype))


def misfit(problems: list[str]) -> ArgumentError:
    return ArgumentError(
        f"The source does not fit the target model: {some_of(problems)}. Build both with the same "
        "sizes and names."
    )


def _request(read: Read, catalog: Catalog) -> Request:
    """A dtype is narrowed before it travels, and widened after."""
    dtypes = catalog.tensors[read.section][read.name].dtype, read.target.dtype
    narrower = min(dtypes, key=lambda dtype: dtype.itemsize)
    return Request(read.section, read.name, read.stored.box, read.in_stored, dtype_name(narrower))
