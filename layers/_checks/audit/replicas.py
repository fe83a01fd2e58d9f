"""`check_replicas`: the exact comparison of all copies of each parameter."""

import zlib
from collections import defaultdict
from typing import cast

import torch
import torch.distributed as dist

from parallel_state import AgreementError
from parallel_state._groups import agreeing_after_audit, audit_channel_of
from parallel_state._peers import AuditChannel, Peers

from ..._index import Entry, Model, ModelIndex
from ..._ops import checksum
from .digest import Digest, Scopes, exchange_digests, label_of, read_pieces

_CALL = "check_replicas()"
_MOST_LINES = 20
_FLAGS = 2**16  # a parameter whose copies differ sets the flag that its label's checksum picks

# The parameter's name, what tells it from other stages' tensors of that path, and the box.
_PieceName = tuple[str, str | None, str]


def check_replicas(model: Model) -> None:
    """Raise on every rank unless all copies of each parameter are equal to the bit.

    Copies are those over DP, CP and TP, replicated KV heads and weights tied across stages. Every
    rank of the context calls this. It reads all parameters on the host, so it is for occasional
    use. A rank's work does not grow with the number of replicas.

    Args:
        model: A module, a list of pipeline chunks, or their DDP or FSDP2 wrappers.

    Raises:
        AgreementError: It names the parameters and the ranks.
    """
    index = ModelIndex(model)
    index.require_layout(_CALL)
    peers = index.whole_model_peers()
    with agreeing_after_audit(index.context, _CALL):
        entries = {label_of(entry): entry for entry in index.parameters}
        checksums = {label: read_pieces(e.tensor, e, checksum) for label, e in entries.items()}

    flags = torch.zeros(_FLAGS, dtype=torch.uint8, device="cpu")
    for peer in _digests_of_peers(index, checksums):
        for label in checksums.keys() & peer.checksums.keys():
            theirs = peer.checksums[label]
            if any(theirs.get(box, own) != own for box, own in checksums[label].items()):
                flags[_flag_of(label)] = 1
    raised = peers.all_reduce(flags, dist.ReduceOp.MAX).nonzero().flatten().tolist()
    if not raised:
        return

    # Only now, and only of the parameters that will be named, does one rank hear from all.
    shown = set(raised[:_MOST_LINES])
    suspects = [
        (_piece_name(entry, box, index), own)
        for label, entry in entries.items()
        if _flag_of(label) in shown
        for box, own in checksums[label].items()
    ]
    lines = peers.run(lambda: suspects, lambda by_rank: _disagreements(by_rank, peers))
    if len(raised) > len(shown):
        lines.append(f"  and {len(raised) - len(shown)} more")
    advice = (
        "Copies must start equal and get equal gradients: check the seed, and each gradient's "
        "reduction."
    )
    raise AgreementError("\n".join(["Copies of these parameters differ:", *lines, advice]))


def _digests_of_peers(index: ModelIndex, checksums: dict[str, dict[str, str]]) -> list[Digest]:
    """Exchange checksums. Of any two neighbours with copies, at least one gets the other's."""
    context = index.context
    if context is None or index.peers().is_alone:
        return []
    channel = cast(AuditChannel, audit_channel_of(context))
    mine = Digest(context.rank, channel.calls, channel.calls, checksums=checksums)
    digests = exchange_digests(channel, context, index, mine, Scopes(_CALL, _CALL))
    if not channel.has_peers:
        raise AgreementError("check_replicas() has lost the store, through which ranks compare.")
    return digests


def _flag_of(label: str) -> int:
    return zlib.crc32(label.encode()) % _FLAGS


def _piece_name(entry: Entry, box: str, index: ModelIndex) -> _PieceName:
    if entry.tie is not None:
        return entry.tie, None, box
    return entry.name, f"{index.coordinates.ranks['pp']}:{entry.chunk}", box


def _disagreements(by_rank: list[list[tuple[_PieceName, str]]], peers: Peers) -> list[str]:
    """A line for each parameter, with the ranks that hold each version of a piece."""
    versions: dict[_PieceName, dict[str, list[int]]] = defaultdict(lambda: defaultdict(list))
    for rank, pieces in enumerate(by_rank):
        for (name, stage, box), version in pieces:
            versions[name, stage, box][version].append(rank)
    lines = []
    for (name, _, _), holders in versions.items():
        if len(holders) > 1:
            sides = [peers.name(side) for side in sorted(holders.values(), key=len)]
            lines.append(f"  {name}: {' against '.join(sides)}")
    return list(dict.fromkeys(lines))
