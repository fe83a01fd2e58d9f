"""Finding parameters whose copies have drifted apart."""

import hashlib
from collections import defaultdict

import torch

from parallel_state._dtensor import localize
from parallel_state._errors import AgreementError
from parallel_state._text import name_ranks

from .inventory import Model, at_rest

_MOST_LINES = 20


def check_replicas(model: Model) -> None:
    """Raise on every rank unless all copies of each parameter are equal to the bit.

    Copies are those over DP, CP and TP, replicated KV heads and weights tied across stages. Every
    rank of the context calls this. It reads all parameters on the host, so it is for occasional
    use.
    """
    inventory = at_rest(model)
    inventory.require_layout("check_replicas()")
    stage, mine = inventory.placement.ranks["pp"], []
    for entry in inventory.parameters():
        held, spec = localize(entry.tensor, entry.spec)
        # Other stages may use the same path for something else.
        scope = -1 if entry.is_named else stage
        mine += [
            (entry.name, scope, str((p.offsets, p.sizes)), _digest(held[p.in_local]))
            for p in spec.pieces
        ]

    copies: dict[tuple[str, int, str], dict[str, list[int]]] = defaultdict(
        lambda: defaultdict(list)
    )
    for rank, pieces in enumerate(inventory.gather(mine)):
        for name, scope, box, digest in pieces:
            copies[name, scope, box][digest].append(
                rank if inventory.context is None else inventory.context._table.members[rank]
            )
    drifted = [
        f"  {name}: "
        f"{' against '.join(name_ranks(ranks) for ranks in sorted(versions.values(), key=len))}"
        for (name, _, _), versions in copies.items()
        if len({tuple(ranks) for ranks in versions.values()}) > 1
    ]
    if lines := list(dict.fromkeys(drifted)):
        more = [f"  and {len(lines) - _MOST_LINES} more"] if len(lines) > _MOST_LINES else []
        advice = (
            "Copies must start equal and get equal gradients: check the seed, and each gradient's "
            "reduction."
        )
        raise AgreementError(
            "\n".join(["Copies of these parameters differ:", *lines[:_MOST_LINES], *more, advice])
        )


def _digest(tensor: torch.Tensor) -> str:
    # A copy, because memory that NumPy has seen can no longer be freed by FSDP2.
    data = tensor.to("cpu", copy=True).contiguous().view(-1).view(torch.uint8)
    return hashlib.blake2b(data.numpy().data, digest_size=8).hexdigest()
