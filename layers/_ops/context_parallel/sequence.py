"""Which positions of a sequence each context-parallel rank holds.

The sequence is cut into 2 x CP chunks, and rank r takes the r-th from the front and the r-th from
the back, as in Megatron. Under a causal mask every rank then has the same number of keys to attend
to.
"""

import torch

from parallel_state import ArgumentError, ParallelContext, current


def split_sequence(
    x: torch.Tensor, dim: int = 0, *, context: ParallelContext | None = None
) -> torch.Tensor:
    """This context-parallel rank's part of whole sequences: one chunk from each end.

    Example:
        inputs, targets = layers.split_sequence(tokens[:-1]), layers.split_sequence(tokens[1:])

    Args:
        x: Tokens, targets or activations. Their length must be a multiple of `2 * cp`.
        dim: The dimension of the sequence.
        context: By default the current one.
    """
    context = context or current()
    if context is None or context.layout.cp == 1:
        return x
    parts = spans(x.shape[dim], context.layout.cp, context.layout.index(context.rank, "cp"))
    return torch.cat([x.narrow(dim, start, stop - start) for start, stop in parts], dim)


def spans(length: int, ranks: int, rank: int) -> list[tuple[int, int]]:
    """The (start, stop) of each run of positions that `rank` holds, out of `length` in all."""
    if ranks == 1:
        return [(0, length)]
    if length % (2 * ranks):
        raise ArgumentError(
            f"A sequence of {length} tokens cannot be balanced over cp={ranks}, which needs two "
            f"equal chunks for each rank. Pad it to a multiple of {2 * ranks}."
        )
    size = length // (2 * ranks)
    return [(chunk * size, (chunk + 1) * size) for chunk in (rank, 2 * ranks - 1 - rank)]


def positions(length: int, ranks: int, rank: int, device: torch.device) -> torch.Tensor:
    """The position in the whole sequence of each of `rank`'s tokens."""
    runs = [torch.arange(start, stop, device=device) for start, stop in spans(length, ranks, rank)]
    return runs[0] if len(runs) == 1 else torch.cat(runs)


def in_order(gathered: torch.Tensor, ranks: int) -> torch.Tensor:
    """The whole sequence, from all ranks' parts joined along the first dimension."""
    chunks = gathered.chunk(2 * ranks)
    return torch.cat([*chunks[::2], *reversed(chunks[1::2])])
