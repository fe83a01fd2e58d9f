"""What each collective sends where, for NCCL and Gloo alike.

A rank that does not run is taken to hold what the group's first running rank holds, so that all
that run get one result.
"""

import itertools
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch

from parallel_state._validation import name_ranks

from .._user_script import current_line
from .client import Client
from .messages import Channel, Incoming, RankOperation
from .recording import Membership

FROM_ROOT = ("broadcast", "scatter")
TO_ROOT = ("reduce", "gather")
TRANSFERS = ("send", "recv")
_POISON = 0xFF  # a NaN in every floating-point format, and -1 as an integer
# In the order of NCCL's ncclRedOp_t.
REDUCTIONS: dict[str, Callable[[torch.Tensor, int], torch.Tensor]] = {
    "sum": torch.sum,
    "product": torch.prod,
    "max": torch.amax,
    "min": torch.amin,
    "avg": torch.sum,
}


class Communicator(NamedTuple):
    """A set of ranks whose operations pair up by their order.

    Attributes:
        name: A name that all members agree on. Disjoint groups may share one.
        role: The group's description, such as "tp".
        members: Global ranks.
    """

    name: str
    role: str
    members: tuple[int, ...]

    def __str__(self) -> str:
        return f"the {self.role!r} group of {name_ranks(self.members)}"


@dataclass
class Collective:
    """One rank's part in a collective, a send or a receive.

    Attributes:
        size: Its count and dtype, in words, if all members must agree on them.
        sources: One CPU tensor for all receivers or one for each. Empty if it is not computed.
        targets: One CPU tensor for each sender, or one for a reduction. Empty likewise.
        peer: The global rank of the root, or of the other end.
        tag: The tag of a send or a receive on Gloo. NCCL has none.
        own_part: The bytes that stand for a sender's, if no sender runs.
    """

    client: Client
    communicator: Communicator
    kind: str
    size: str = ""
    sources: Sequence[torch.Tensor] = ()
    targets: Sequence[torch.Tensor] = ()
    reduction: str | None = None
    peer: int | None = None
    tag: int = 0

    def __post_init__(self) -> None:
        rank = self.client.rank
        peer: tuple[int, ...] = () if self.peer is None else (self.peer,)
        everyone = (rank,) if self.kind in TRANSFERS else self.communicator.members
        self._senders = peer if self.kind in (*FROM_ROOT, "recv") else everyone
        self._receivers = peer if self.kind in (*TO_ROOT, "send") else everyone
        if rank not in self._senders:
            self.sources = ()
        if rank not in self._receivers:
            self.targets = ()
        # NCCL's caller may change its input once its stream has waited, before the result is read.
        sent = [_as_bytes(source) for source in self.sources]
        self._outgoing = dict(zip(self._receivers, itertools.cycle(sent)))
        self.own_part = self._outgoing.get(rank, sent[0] if sent else None)

    @property
    def direct_peers(self) -> set[int]:
        """The ranks that NCCL sends to or receives from one by one. Empty if it uses a ring."""
        if self.kind in (*TRANSFERS, "gather", "scatter") and self.peer != self.client.rank:
            return {self.peer or 0}
        is_to_all = self.kind in ("all_to_all", "gather", "scatter")
        return set(self.communicator.members if is_to_all else ())

    def operation(self) -> RankOperation:
        """Count this call on its channel, and describe it for the matcher."""
        name, role, members = self.communicator
        self.client.used_groups.add(Membership(role, members))
        if self.kind in TRANSFERS:
            parties = (*self._senders, *self._receivers)
            channel = Channel(name, hash(parties), self.tag)
            signature = "a send from rank {} to rank {}".format(*parties)
        else:
            parties = members
            channel = Channel(name, hash(members))
            root = None if self.peer is None else f"root {self.peer}"
            details = ", ".join(filter(None, [self.reduction, root]))
            signature = f"{self.kind}({details})" if details else self.kind
        running = self.client.running
        return RankOperation(
            key=(channel, self.client.next_number(channel, is_receive=self.kind == "recv")),
            parties=tuple(rank for rank in parties if rank in running),
            signature=f"{signature} of {self.size}" if self.size else signature,
            group=str(self.communicator),
            source_line=str(current_line()),
            outgoing={rank: data for rank, data in self._outgoing.items() if rank in running},
            is_receive=self.kind == "recv",
        )

    def begin(self, *, poison: bool) -> None:
        """Remember the targets' bytes. `poison` fills them with NaN first, to show early reads."""
        if poison:
            all_from_others = self.reduction is not None or self.kind == "recv"
            for sender, target in zip(self._senders, self.targets, strict=False):
                if all_from_others or sender != self.client.rank:
                    target.view(torch.uint8).fill_(_POISON)
        self._at_start = list(map(_as_bytes, self.targets))

    def was_overwritten(self) -> bool:
        """Whether the targets have changed since `begin`, as when freed memory is used again."""
        return list(map(_as_bytes, self.targets)) != self._at_start

    def complete(self, incoming: Incoming) -> None:
        """Write the result into the targets, from the bytes that each sender has sent."""
        if not self.targets:
            return
        stand_in = incoming[min(incoming)] if incoming else self.own_part
        parts = [incoming.get(sender, stand_in) for sender in self._senders]
        if self.reduction is None:
            for sender, target, part in zip(self._senders, self.targets, parts, strict=True):
                if part is not None and len(part) == target.nbytes:
                    target.copy_(_like(target, part))
                elif sender in incoming:
                    raise RuntimeError(
                        f"In {self.kind} on {self.communicator}, rank {self.client.rank} expects "
                        f"{target.nbytes} bytes of rank {sender}, which sends "
                        f"{len(incoming[sender])}."
                    )
            return
        (target,) = self.targets
        terms = torch.stack([_like(target, part or b"") for part in parts])
        total = REDUCTIONS[self.reduction](terms, 0)
        target.copy_(total / len(terms) if self.reduction == "avg" else total)


def note_absent_roots(batch: Sequence[Collective], client: Client) -> None:
    """Note the ranks that do not run, and whose broadcasts or scatters a launch is to receive.

    Torch may build an all-gather from a broadcast by each member. That needs no rank in particular.
    """
    roots: dict[Communicator, set[int]] = defaultdict(set)
    for one in batch:
        if one.kind in FROM_ROOT and one.peer is not None:
            roots[one.communicator].add(one.peer)
    for communicator, ranks in roots.items():
        if len(ranks) < len(communicator.members):
            for root in ranks.difference(client.running):
                client.absent_roots.setdefault(root, str(current_line()))


def size_of(count: int, dtype: torch.dtype) -> str:
    return f"{count:,} {str(dtype).removeprefix('torch.')}"


def _as_bytes(tensor: torch.Tensor) -> bytes:
    flat = tensor.contiguous().as_strided((tensor.numel(),), (1,))  # one element has any stride
    return flat.view(torch.uint8).numpy().tobytes()


def _like(tensor: torch.Tensor, data: bytes) -> torch.Tensor:
    if not data:
        return torch.empty_like(tensor)
    return torch.frombuffer(bytearray(data), dtype=tensor.dtype).view(tensor.shape)
