"""Matrix products that run beside their tensor-parallel collective, some ranks' tokens at a time.

Each chunk goes straight to the rank that needs it. So no transfer waits for an earlier one's
result, and the terms of a sum are rounded only once. A step serves several ranks, as a step for
each would take the host longer to launch than the GPU to run.
"""

from collections.abc import Callable
from typing import NamedTuple

import torch
import torch.distributed as dist

from .._backends import Operand, data_of, with_data
from .collectives import all_gather_from, all_to_all_with, part_size


class ChunkProduct(NamedTuple):
    """A product with one weight. `multiply(rows, out)` writes `width` columns of `dtype`."""

    multiply: Callable[[Operand, torch.Tensor], None]
    width: int
    dtype: torch.dtype


def all_gather_and_multiply(
    own: Operand, product: ChunkProduct, group: dist.ProcessGroup
) -> tuple[Operand, torch.Tensor]:
    """All ranks' rows, and their product. In FP8, they must have one scale."""
    ranks, rank = group.size(), group.rank()
    data = data_of(own).contiguous()
    rows, columns = data.shape
    whole = data.new_empty(ranks * rows, columns)
    result = data.new_empty(ranks * rows, product.width, dtype=product.dtype)
    # All start now: a transfer would wait for any product that was launched before it.
    arrivals = [
        (peers, all_gather_from(peers, data, whole[_rows_of(peers, rows)], group))
        for peers in peers_by_step(rank, ranks)
    ]
    own_rows = slice(rank * rows, (rank + 1) * rows)
    product.multiply(with_data(own, whole[own_rows].copy_(data)), result[own_rows])
    for peers, arrival in arrivals:
        received = arrival.wait()
        if peers:
            product.multiply(with_data(own, received), result[_rows_of(peers, rows)])
    return with_data(own, whole), result


def multiply_and_reduce_scatter(
    x: Operand, product: ChunkProduct, group: dist.ProcessGroup
) -> torch.Tensor:
    """This rank's rows of the sum of all ranks' products."""
    ranks, rank = group.size(), group.rank()
    data = data_of(x)
    rows = part_size(data, 0, ranks)
    terms = data.new_empty(ranks * rows, product.width, dtype=product.dtype)
    arrivals = []
    # The largest transfer goes first, while there are still products to hide it.
    for peers in reversed(peers_by_step(rank, ranks)):
        theirs = _rows_of(peers, rows)
        received = terms[theirs]
        outgoing = torch.empty_like(received)
        if peers:
            product.multiply(x[theirs], outgoing)
        arrivals.append(all_to_all_with(peers, outgoing, received, group))
    own_rows = slice(rank * rows, (rank + 1) * rows)
    product.multiply(x[own_rows], terms[own_rows])
    for arrival in arrivals:
        arrival.wait()
    return terms.view(ranks, rows, product.width).sum(0)


def peers_by_step(rank: int, ranks: int) -> list[range]:
    """The ranks that `rank` exchanges chunks with in each step: of eight, 1, 2 and then 4 of them.

    The group is halved again and again, and each half's peers are the other half. So a step's rows
    are consecutive, and take one product. Unless `ranks` is a power of two, some have none in the
    first step.
    """
    steps: list[range] = []
    own = range(ranks)
    for _ in range((ranks - 1).bit_length()):
        lower, upper = own[: len(own) // 2], own[len(own) // 2 :]
        own, peers = (lower, upper) if rank in lower else (upper, lower)
        steps.insert(0, peers)
    return steps


def _rows_of(peers: range, rows: int) -> slice:
    return slice(peers.start * rows, peers.stop * rows)
