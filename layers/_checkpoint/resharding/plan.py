"""`reshard`: ranks agree on who holds what, ask the holders, and only then move anything."""

import json
import warnings
from collections import defaultdict
from functools import partial
from typing import Any

import torch
import torch.distributed as dist

from parallel_state import ArgumentError
from parallel_state._encoding import as_bytes, from_json_bytes
from parallel_state._peers import Peers, world_group
from parallel_state._sharding import Box
from parallel_state._validation import whole_number

from ..._index import Model, Optimizers, as_chunks
from ..._ops import BoxExchange
from ..catalog import Catalog, Holdings, StoredBox, left_over
from .agreement import Agreement
from .sides import Request, Role, Roles, Source, Target, misfit

_BUCKET_BYTES = 16 << 20


def reshard(
    source: Model | None,
    target: Model | None,
    *,
    source_optimizer: Optimizers | None = None,
    target_optimizer: Optimizers | None = None,
    group: dist.ProcessGroup | None = None,
    bucket_bytes: int = _BUCKET_BYTES,
) -> "ReshardPlan":
    """Give `target` the state of `source`, as a save and a load would, from memory to memory.

    The two may have any layouts, on the same, overlapping or separate ranks. Each rank receives
    only what it holds, straight from a rank that has it. If they do not fit, every rank raises
    before anything is written.

    Example:
        refresh = layers.reshard(policy, generator)
        for step in range(steps):
            ...
            refresh()

    Args:
        source, target: Each a module, a list of pipeline chunks, or their DDP or FSDP2 wrappers.
            None on a rank that is not in that model's context.
        source_optimizer, target_optimizer: With both, the optimiser's state and settings move too,
            and so does the random state. Each may be a list.
        group: Every rank of it calls this. It includes both contexts, and is by default the world.
        bucket_bytes: The most that a rank sends at once, and the most that it receives.

    Returns:
        The plan. When every rank calls it, it checks the models afresh and moves their state again.
    """
    plan = ReshardPlan((source, source_optimizer), (target, target_optimizer), group, bucket_bytes)
    plan._run()
    return plan


class ReshardPlan:
    """It holds the models and optimisers, and none of their tensors.

    Attributes:
        bytes_sent, bytes_received: To and from other ranks, in the last call.
    """

    def __init__(
        self,
        source: tuple[Model | None, Optimizers | None],
        target: tuple[Model | None, Optimizers | None],
        group: dist.ProcessGroup | None,
        bucket_bytes: int,
    ) -> None:
        if group is not None and not isinstance(group, dist.ProcessGroup):
            raise ArgumentError(
                f"group={group!r} is not valid. Pass a process group that this rank is in."
            )
        self._arguments = {
            side: (None if model is None else as_chunks(model), optimizer)
            for side, (model, optimizer) in (("source", source), ("target", target))
        }
        self._group = group
        self._bucket_bytes = bucket_bytes
        self._roles = Agreement()
        self._holdings = Agreement()
        self._needs = Agreement()
        self._asked: dict[int, list[Request]] = {}  # of this rank, by the rank that asks
        self.bytes_sent = self.bytes_received = 0

    def __call__(self) -> None:
        """Move the state again. Ranks plan anew only if the old plan no longer holds."""
        self._run()

    def _run(self) -> None:
        peers = Peers.of(self._current_group())
        with peers.agreeing("reshard()", {"bucket_bytes": self._bucket_bytes}):
            whole_number("bucket_bytes", self._bucket_bytes)
            source = self._side("source", Source)
            target = self._side("target", Target)
        with torch.no_grad():
            sources, targets = self._agree_on_roles(peers, source, target)
            with_optimizer = any(role.has_optimizer for role in targets if role)
            self._agree_on_holdings(peers, source, sources, with_optimizer)
            self._agree_on_needs(peers, source, target, targets)
            self._move(peers, source, target)
            finish = partial(target.restore.finish, self._needs.answer) if target else lambda: None
            if (
                with_optimizer or self._catalog.objects
            ):  # the user's code takes those, and may raise
                peers.run(finish)
            else:
                finish()
        for warning in self._holdings.answer.pop("warnings", ()):
            warnings.warn(warning, stacklevel=3)
        if target is not None:
            target.restore.warn(stacklevel=3)

    def _current_group(self) -> dist.ProcessGroup | None:
        return self._group or (world_group() if dist.is_initialized() else None)

    def _side(self, name: str, kind: type[Source | Target]) -> Any:
        model, optimizer = self._arguments[name]
        if model is None and optimizer is not None:
            raise ArgumentError(f"reshard() got a {name}_optimizer but no {name}. Pass both.")
        return None if model is None else kind(model, optimizer)

    def _agree_on_roles(
        self, peers: Peers, source: Source | None, target: Target | None
    ) -> tuple[Roles, Roles]:
        def roles() -> list[Role | None]:
            return [side.role() if side else None for side in (source, target)]

        if self._roles.renew(peers, roles, partial(_checked_roles, peers)):
            self._holdings.forget()
        sources, targets = ([one and Role(*one) for one in side] for side in self._roles.answer)
        return sources, targets

    def _agree_on_holdings(
        self, peers: Peers, source: Source | None, roles: Roles, with_optimizer: bool
    ) -> None:
        def look() -> dict[str, Any] | None:
            return source.describe(peers, roles, with_optimizer=with_optimizer) if source else None

        def with_samples(offer: dict[str, Any]) -> dict[str, Any] | None:
            return {**offer, "samples": source.offer.samples()} if source else None

        renew = partial(
            self._holdings.renew, peers, look, partial(_catalog_of, peers), with_samples
        )
        if not renew():
            if self._are_replicas_alike(peers, source):
                return
            self._holdings.forget()
            renew()
        self._catalog = Catalog.from_json(self._holdings.answer.pop("catalog"))
        self._needs.forget()

    def _are_replicas_alike(self, peers: Peers, source: Source | None) -> bool:
        """Those that were when the plan was made, and of which it therefore takes any."""
        holders = self._holdings.answer["holders"]
        if all(len(replicas) == 1 for replicas in holders):
            return True
        term = source.checksum_term(peers.rank, self._catalog, holders) if source else 0
        return not peers.all_reduce(torch.tensor(term, device="cpu"))

    def _agree_on_needs(
        self, peers: Peers, source: Source | None, target: Target | None, roles: Roles
    ) -> None:
        def look() -> tuple[Any, Any]:
            if target is None:
                return None, {}
            holders = self._holdings.answer["holders"]
            share = target.describe(peers, roles, self._catalog, holders)
            if source is not None:
                source.refuse_to_be_overwritten(target)
            return share, target.requests

        def decide(shares: list[Any]) -> bool:
            """Whether torch's generators are alike on all of the target's ranks."""
            names: dict[str, list[str]] = defaultdict(list)
            for role, share in zip(roles, shares, strict=True):
                if role is not None and role.context:
                    names[role.context] += share["names"]
            for of_one_model in names.values():
                if problems := left_over(self._catalog, of_one_model):
                    raise misfit(problems)
            return len({share["generators"] for share in shares if share}) == 1

        if self._needs.renew(peers, look, decide, share=lambda facts: facts[0]):
            self._asked = _exchange_requests(peers, target.requests if target else {})

    def _move(self, peers: Peers, source: Source | None, target: Target | None) -> None:
        exchange = BoxExchange(next(iter(peers.groups()), None))
        if source is not None:
            source.add_sends(exchange, self._asked)
        if target is not None:
            target.add_receives(exchange)
        with torch.inference_mode():  # a model for generation may have been built in it
            exchange.run_in_buckets(self._bucket_bytes)
        self.bytes_sent, self.bytes_received = exchange.traffic()


def _checked_roles(peers: Peers, pairs: list[Any]) -> list[Roles]:
    sides = [[pair[side] and Role(*pair[side]) for pair in pairs] for side in range(2)]
    has_optimizer = []
    for name, roles in zip(("source", "target"), sides, strict=True):
        if not any(roles):
            raise ArgumentError(f"No rank passed a {name} to reshard(). Pass it on all its ranks.")
        without = [rank for rank, role in enumerate(roles) if role and not role.has_optimizer]
        has_optimizer.append(any(role.has_optimizer for role in roles if role))
        if has_optimizer[-1] and without:
            raise ArgumentError(
                f"Some ranks passed a {name}_optimizer, but not {peers.name(without)}. Pass it on "
                f"all that have a {name}."
            )
    if has_optimizer == [False, True]:
        raise ArgumentError(
            "reshard() got a target_optimizer but no source_optimizer. Pass both, or neither."
        )
    return sides


def _catalog_of(peers: Peers, offers: list[Any]) -> dict[str, Any]:
    """Its places are sets of ranks, any of which may be asked."""
    given = {rank: offer for rank, offer in enumerate(offers) if offer is not None}
    holdings = Holdings(given, peers.name, "the target")
    places: dict[tuple[int, ...], int] = {}
    for (section, name, box), copies in holdings.copies.items():
        # A buffer's copies may part later, unseen. A save would then take the first.
        is_buffer = section == "model" and not holdings.is_parameter(section, name)
        holders = tuple(one.rank for one in (copies[:1] if is_buffer else copies))
        place = places.setdefault(holders, len(places))
        stored = StoredBox(place, list(box.offsets), list(box.sizes))
        holdings.catalog.tensors[section][name].boxes.append(stored)
    catalog = holdings.catalog.to_json()
    return {"catalog": catalog, "holders": list(places), "warnings": holdings.warnings}


def _exchange_requests(
    peers: Peers, requests: dict[int, list[Request]]
) -> dict[int, list[Request]]:
    """From those that this rank makes to those that it is to answer, each by the other rank."""
    texts = {peer: as_bytes(json.dumps(some).encode()) for peer, some in requests.items()}
    exchange = BoxExchange(next(iter(peers.groups()), None))
    for peer, text in texts.items():
        exchange.send(text, peer, text.dtype)
    rooms = {}
    for peer, lengths in enumerate(peers.all_gather([(to, len(x)) for to, x in texts.items()])):
        if length := dict(lengths).get(peers.rank):
            rooms[peer] = torch.empty(length, dtype=torch.uint8, device="cpu")
            exchange.receive(rooms[peer], peer, torch.uint8)
    exchange.run_in_buckets(_BUCKET_BYTES)
    return {
        peer: [
            Request(section, name, Box(*map(tuple, held)), Box(*map(tuple, within)), dtype)
            for section, name, held, within, dtype in from_json_bytes(room)
        ]
        for peer, room in rooms.items()
    }
