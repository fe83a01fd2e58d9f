"""Planning a reshard: which rank sends which box to which.

Rank 0 merges the source's shards into a catalog. Each rank of the target works out from that which
boxes it needs, and asks their holders. A plan serves again while each rank's fingerprint of it is
unchanged, and the replicas between which it has chosen are still equal.
"""

import json
from collections import defaultdict
from contextlib import suppress
from dataclasses import dataclass
from functools import partial

import torch

from parallel_state import ArgumentError
from parallel_state._encoding import as_bytes, from_json_bytes
from parallel_state._peers import Peers
from parallel_state._sharding import Box

from ..._ops import BoxExchange
from ..catalog import Catalog, GlobalShards, LoaderReport, ShardList, StoredBox, unexpected_tensors
from .sides import (
    BoxRequest,
    Holders,
    Receiver,
    Requests,
    ReshardSide,
    Sender,
    SideInfos,
    TransferPlan,
    mismatch_error,
)

BUCKET_BYTES = 16 << 20


@dataclass
class TransferPlanner:
    """One rank's part in the planning of one call. If any rank fails, all raise.

    Attributes:
        sender, receiver: After `plan`, the live tensors of this rank's source and target, if any.
    """

    peers: Peers
    source: ReshardSide | None
    target: ReshardSide | None
    sender: Sender | None = None
    receiver: Receiver | None = None

    def plan(self, last: TransferPlan | None) -> TransferPlan:
        """Return the `last` plan if it still holds, which takes two all-reduces, or a new one."""
        # The sides are settled first, as they say which collectives the source's ranks make next.
        own = [side.info if side else None for side in (self.source, self.target)]
        rank = self.peers.rank
        is_new = last is None or [last.sources[rank], last.targets[rank]] != own
        if self.peers.any(is_new) or last is None:
            last = None
            sources, targets = self.peers.run(lambda: own, self._check_sides)
        else:
            sources, targets = last.sources, last.targets
        failure = None
        try:
            if self.source is not None:
                with_optimizer = any(one["has_optimizer"] for one in targets if one)
                self.sender = Sender(
                    self.source, self.peers, sources, with_optimizer=with_optimizer
                )
        except Exception as error:  # the other ranks must hear of it
            failure = error
        if last is not None and self._still_holds(last):
            return last
        return self._new_plan(sources, targets, failure)

    def _fingerprint(self) -> list[str | None]:
        """What a plan depends on here: names, shapes, dtypes and settings, but not the weights."""
        return [one.fingerprint if one else None for one in (self.sender, self.receiver)]

    def _make_receiver(self, plan: TransferPlan) -> LoaderReport | None:
        if self.target is None:
            return None
        self.receiver = None  # its buffers may be as large as the optimiser's state
        self.receiver = Receiver(self.target, self.peers, plan)
        if self.sender is not None:
            self.sender.refuse_to_be_overwritten(self.receiver)
        return self.receiver.loader.report

    def _still_holds(self, plan: TransferPlan) -> bool:
        """Whether no rank's fingerprint has changed, and all replicas are still equal."""
        has_changed, term = True, 0
        # The target's needs are worth working out only if the source is as it was.
        if self._fingerprint()[0] == plan.fingerprint[0]:
            with suppress(Exception):  # if the new plan meets it too, all ranks raise it then
                self._make_receiver(plan)
                if self.sender is not None:
                    term = self.sender.checksum_term(plan)
                has_changed = self._fingerprint() != plan.fingerprint
        terms = torch.tensor([int(has_changed), term], device="cpu")
        return not self.peers.all_reduce(terms).any()

    def _new_plan(
        self, sources: SideInfos, targets: SideInfos, failure: Exception | None
    ) -> TransferPlan:
        def list_shards() -> ShardList | None:
            if failure is not None:
                raise failure
            return self.sender.shards.describe(with_samples=True) if self.sender else None

        fields, holders, warnings = self.peers.run(list_shards, self._merge)
        plan = TransferPlan(sources, targets, Catalog.from_json(fields), holders, warnings)
        make_receiver = partial(self._make_receiver, plan)
        plan.generators_alike = self.peers.run(make_receiver, partial(_check_targets, plan))
        requests = self.receiver.requests if self.receiver else {}
        plan.requests_to_answer = _exchange_requests(self.peers, requests)
        plan.fingerprint = self._fingerprint()
        return plan

    def _check_sides(self, pairs: list[SideInfos]) -> list[SideInfos]:
        """On rank 0: refuse arguments that do not go together. Returns them by side and rank."""
        sides = [list(infos) for infos in zip(*pairs, strict=True)]
        has_optimizer = []
        for name, infos in zip(("source", "target"), sides, strict=True):
            if not any(infos):
                raise ArgumentError(
                    f"No rank passed a {name} to reshard(). Pass it on all its ranks."
                )
            without = [rank for rank, one in enumerate(infos) if one and not one["has_optimizer"]]
            has_optimizer.append(any(one["has_optimizer"] for one in infos if one))
            if has_optimizer[-1] and without:
                raise ArgumentError(
                    f"Some ranks passed a {name}_optimizer, but not {self.peers.name(without)}. "
                    f"Pass it on all that have a {name}."
                )
        if has_optimizer == [False, True]:
            raise ArgumentError(
                "reshard() got a target_optimizer but no source_optimizer. Pass both, or neither."
            )
        return sides

    def _merge(self, lists: list[ShardList | None]) -> tuple[dict[str, object], Holders, list[str]]:
        """On rank 0: the catalog, its places and warnings. Any rank of a place may be asked."""
        given = {rank: one for rank, one in enumerate(lists) if one is not None}
        merged = GlobalShards(given, self.peers.name)
        warnings = merged.check("the target")
        places: dict[tuple[int, ...], int] = {}
        for (section, name, box), copies in merged.copies.items():
            # A buffer's copies may diverge later, unseen. A save would then take the first.
            is_buffer = section == "model" and (section, name) not in merged.parameters
            holders = tuple(one.rank for one in (copies[:1] if is_buffer else copies))
            place = places.setdefault(holders, len(places))
            stored = StoredBox(place, list(box.offsets), list(box.sizes))
            merged.catalog.tensors[section][name].boxes.append(stored)
        return merged.catalog.to_json(), list(places), warnings


def _check_targets(plan: TransferPlan, reports: list[LoaderReport | None]) -> bool:
    """On rank 0: refuse tensors that a target lacks. Returns whether all generators are alike."""
    names: dict[str, list[str]] = defaultdict(list)
    for target, report in zip(plan.targets, reports, strict=True):
        if target and report and target["context"]:
            names[target["context"]] += report["names"]
    for of_one_model in names.values():
        if problems := unexpected_tensors(plan.catalog, of_one_model):
            raise mismatch_error(problems)
    return len({report["generators"] for report in reports if report}) == 1


def _exchange_requests(peers: Peers, requests: Requests) -> Requests:
    """Send this rank's requests to the holders, and return the requests that it is to answer."""
    texts = {peer: as_bytes(json.dumps(some).encode()) for peer, some in requests.items()}
    exchange = BoxExchange(next(iter(peers.groups()), None))
    for peer, text in texts.items():
        exchange.send(text, peer, text.dtype)
    buffers = {}
    for peer, lengths in enumerate(peers.all_gather([(to, len(x)) for to, x in texts.items()])):
        if length := dict(lengths).get(peers.rank):
            buffers[peer] = torch.empty(length, dtype=torch.uint8, device="cpu")
            exchange.receive(buffers[peer], peer, torch.uint8)
    exchange.run(BUCKET_BYTES)
    return {
        peer: [
            BoxRequest(section, name, Box(*map(tuple, held)), Box(*map(tuple, within)), dtype)
            for section, name, held, within, dtype in from_json_bytes(buffer)
        ]
        for peer, buffer in buffers.items()
    }
