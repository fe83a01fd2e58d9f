"""Matrix products that run beside their tensor-parallel collective, a rank's tokens at a time.

Each chunk goes straight to the rank that needs it, in one step for each other rank. So no transfer
waits for an earlier one's result, and the terms of a sum are rounded only once.
"""

from collections.abc import Callable
from typing import NamedTuple

import torch
import torch.distributed as dist

from .._backends import Operand, data_of, with_data
from .collectives import exchange, part_size


class ChunkProduct(NamedTuple):
    """A product with one weight. `multiply(rows, out)` writes `width` columns of `dtype`."""

    multiply: Callable[[Operand, torch.Tensor], object]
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
    chunks, outs = whole.split(rows), result.split(rows)
    sources = [(rank - distance) % ranks for distance in range(1, ranks)]
    # All start now: a transfer would wait for any product that was launched before it.
    arrivals = [
        exchange(data, chunks[source], group, distance)
        for distance, source in enumerate(sources, 1)
    ]
    product.multiply(with_data(own, chunks[rank].copy_(data)), outs[rank])
    for source, arrival in zip(sources, arrivals, strict=True):
        product.multiply(with_data(own, arrival.wait()), outs[source])
    return with_data(own, whole), result


def multiply_and_reduce_scatter(
    x: Operand, product: ChunkProduct, group: dist.ProcessGroup
) -> torch.Tensor:
    """This rank's rows of the sum of all ranks' products."""
    ranks, rank = group.size(), group.rank()
    data = data_of(x)
    rows = part_size(data, 0, ranks)
    terms = data.new_empty(ranks, rows, product.width, dtype=product.dtype)
    own, *received = terms.unbind()
    arrivals = []
    for distance, term in enumerate(received, 1):
        start = (rank + distance) % ranks * rows
        outgoing = torch.empty_like(term)
        product.multiply(x[start : start + rows], outgoing)
        arrivals.append(exchange(outgoing, term, group, distance))
    product.multiply(x[rank * rows : (rank + 1) * rows], own)  # last, as it goes nowhere
    for arrival in arrivals:
        arrival.wait()
    return terms.sum(0)
