"""Which positions of a sequence each context-parallel rank holds.

The sequence is cut into 2 x CP chunks, and rank r takes the r-th from the front and the r-th from
the back, as in Megatron. Under a causal mask every rank then has the same number of keys to attend
to. Transformer Engine cuts each packed document in that way, and not the whole.
"""

from __future__ import annotations

from collections.abc import Sequence
from itertools import pairwise
from typing import NamedTuple

import torch
import torch.distributed as dist

from parallel_state import ArgumentError, ParallelContext, current
from parallel_state._groups import groups_of

from ..checks import require_all, require_indices
from ..shared_inputs import shared_input
from .cuts import Cut


class TokenRun(NamedTuple):
    """Consecutive positions of the whole sequence, in consecutive rows of a rank's tensor."""

    row: int
    position: int
    length: int

    @property
    def rows(self) -> slice:
        return slice(self.row, self.row + self.length)

    @property
    def positions(self) -> slice:
        return slice(self.position, self.position + self.length)

    def part(self, start: int, stop: int) -> TokenRun:
        return TokenRun(self.row + start, self.position + start, stop - start)


def split_sequence(
    x: torch.Tensor,
    dim: int = 0,
    *,
    cu_seqlens_q: torch.Tensor | None = None,
    context: ParallelContext | None = None,
    cp_group: dist.ProcessGroup | None = None,
) -> torch.Tensor:
    """This context-parallel rank's part of whole sequences: one chunk from each end.

    Example:
        inputs, targets = layers.split_sequence(tokens[:-1]), layers.split_sequence(tokens[1:])

    Args:
        x: Tokens, targets or activations. Their length must be a multiple of `2 * cp`.
        dim: The dimension of the sequence.
        cu_seqlens_q: Cut each document between these boundaries on its own, for layers that get
            Transformer Engine's argument of this name. Each must be a multiple of `2 * cp` long:
            pass the padded boundaries, if there are any.
        context: By default the current one.
        cp_group: In its place, for layers that have no context and were given this group.
    """
    context = context or current()
    if cp_group is not None:
        ranks, rank = cp_group.size(), cp_group.rank()
    elif context is not None:
        ranks, rank = context.layout.cp, context.layout.index(context.rank, "cp")
    else:
        return x
    if ranks == 1:
        return x
    if cp_group is None:
        cp_group = groups_of(context).get("cp")  # an offline context has none
    x = shared_input(x, cp_group, "sequences", "The input of split_sequence()")
    length = x.shape[dim]
    if cu_seqlens_q is None:
        part = torch.cat([x.narrow(dim, *chunk) for chunk in _chunks(length, ranks, rank)], dim)
        return Cut(length, ranks, None).record(part)
    require_even_chunks(length, ranks)
    cuts = checked_boundaries("cu_seqlens_q", cu_seqlens_q, length, x.device, ranks)
    part = x.index_select(dim, positions(length, ranks, rank, x.device, cuts))
    return Cut(length, ranks, cuts).record(part)


def require_even_chunks(length: int, ranks: int) -> None:
    if ranks > 1 and length % (2 * ranks):
        raise ArgumentError(
            f"A sequence of {length} tokens cannot be balanced over cp={ranks}, which needs two "
            f"equal chunks for each rank. Pad it to a multiple of {2 * ranks}."
        )


def checked_boundaries(
    argument: str, given: torch.Tensor, length: int, device: torch.device, ranks: int = 1
) -> torch.Tensor:
    """Check `cu_seqlens`-style boundaries, and return them as int64 with `length` appended.

    Each piece must split evenly over `ranks`. They may be on the CPU, where reading needs no wait.
    """
    if not isinstance(given, torch.Tensor) or given.dim() != 1 or given.shape[0] < 2:
        found = f"has shape {tuple(given.shape)}" if torch.is_tensor(given) else f"is {given!r}"
        raise ArgumentError(f"{argument} {found}. Pass a tensor of boundaries such as [0, 5, 12].")
    require_indices(argument, given, given.device if given.is_cpu else device)
    bounds = given.long()
    rises = torch.cat([bounds[:1] == 0, bounds.diff() >= 0])
    # A length in the text would tie a compiled graph to it.
    limit = "the length" if torch.compiler.is_compiling() else length
    rule = f"is not valid. They must rise from 0 to at most {limit}."
    require_all(rises & (bounds <= length), bounds, f"{argument} entry", rule)
    if ranks > 1:
        rule = (
            f"is not a multiple of {2 * ranks}, as Transformer Engine's cut of each document over "
            f"cp={ranks} needs. Pad the documents, or use split_sequence() and cu_seqlens=."
        )
        require_all(bounds % (2 * ranks) == 0, bounds, f"{argument} entry", rule)
    return torch.cat([bounds, bounds.new_full((1,), length)])


def runs_of(cuts: Sequence[int], ranks: int, rank: int) -> list[TokenRun]:
    """The runs that `rank` holds, in order, if each piece between `cuts` is split separately."""
    runs: list[TokenRun] = []
    for start, stop in pairwise(cuts):
        for offset, length in _chunks(stop - start, ranks, rank):
            last = runs[-1] if runs else TokenRun(0, -1, 0)
            if last.positions.stop == start + offset:
                runs[-1] = last._replace(length=last.length + length)
            elif length:
                runs.append(TokenRun(last.rows.stop, start + offset, length))
    return runs


def positions(
    length: int, ranks: int, rank: int, device: torch.device, cuts: torch.Tensor | None = None
) -> torch.Tensor:
    """The position in the whole sequence of each of `rank`'s tokens.

    `cuts` are those of `runs_of`, and the host does not read them. None is one piece.
    """
    if cuts is None or ranks == 1:
        chunks = _chunks(length, ranks, rank)
        runs = [torch.arange(start, start + size, device=device) for start, size in chunks]
        return runs[0] if len(runs) == 1 else torch.cat(runs)
    cuts = cuts.to(device, non_blocking=True)
    rows = torch.arange(length // ranks, device=device)
    piece = torch.searchsorted(cuts // ranks, rows, right=True) - 1
    start = cuts[piece]
    chunk_size = (cuts[piece + 1] - start) // (2 * ranks)
    offset = rows - start // ranks
    chunks_skipped = torch.where(offset < chunk_size, rank, 2 * ranks - 2 - rank)
    return start + chunks_skipped * chunk_size + offset


def _chunks(length: int, ranks: int, rank: int) -> list[tuple[int, int]]:
    """The start and the size of each chunk that `rank` holds."""
    if ranks == 1:
        return [(0, length)]
    require_even_chunks(length, ranks)
    size = length // (2 * ranks)
    return [(chunk * size, size) for chunk in (rank, 2 * ranks - 1 - rank)]
