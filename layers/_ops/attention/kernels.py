"""Turning tiles of the score matrix into calls of an attention kernel.

There are three kernels. FlashAttention takes many tiles in one call, each with any band. Torch's
kernels with a bias take one tile that is full, causal or masked. Plain matrix products take the
rest. Only they can cap the scores, add a `ScoreBias`, or draw dropout from each score's index in
the whole batch.
"""

import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import nullcontext
from itertools import accumulate, pairwise
from typing import NamedTuple

import torch

from fp8._casts import capability
from parallel_state import _torch_private
from parallel_state._log import log_once

from ..._backends import at_least_float32
from ..context_parallel import TokenRun
from .kernel_call import Index, KernelCall, ScoreSettings, TileCall, samples_slice
from .tiles import ALL_SAMPLES, UNLIMITED, Tile

# A bias this low is a mask, and counts as -inf. In a row of such values, the log-sum-exp would lose
# the logarithm to rounding, and the backward pass would get other weights than the forward pass.
_MASKING_BIAS = -1e5

_BIASED_FALLBACK = (
    "Tiled attention falls back from FlashAttention to torch's kernel with a bias: FlashAttention "
    "takes no mask, or does not support this device, dtype or head size."
)
_PLAIN_FALLBACK = (
    "Tiled attention falls back to plain products: no fused kernel supports soft capping, a bias, "
    "or this dropout, dtype or head size, or the inputs are not finite."
)


class _BlockSizes(NamedTuple):
    masked_rows: int  # the most rows for which a mask is built at a time
    scores: int  # the most in a block of plain products, over all samples and heads
    smallest_side: int  # of such a block, however many samples and heads there are


# A CPU wants blocks that stay in its cache, and a GPU few launches.
_ON_A_CPU = _BlockSizes(masked_rows=256, scores=1 << 18, smallest_side=64)
_ON_A_GPU = _BlockSizes(masked_rows=2048, scores=1 << 26, smallest_side=64)


def calls_for(
    tiles: Iterable[Tile], q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, scoring: ScoreSettings
) -> Iterator[KernelCall]:
    """The kernel calls that cover `tiles`. The forward and the backward pass get the same ones."""
    needs_scores = scoring.dropout is not None or scoring.softcap > 0 or not scoring.bias.is_zero
    has_biased = _torch_private.has_biased_attention(q, v) and not needs_scores
    if has_biased and q.is_cpu:  # the CPU's kernel can turn an overflow into finite numbers
        has_biased = math.isfinite(sum(x.sum(dtype=torch.float32).item() for x in (q, k)))
    block_sizes = _ON_A_CPU if q.is_cpu else _ON_A_GPU
    for_flash = []
    for tile in tiles:
        if scoring.uses_flash and not tile.is_masked:
            for_flash.append(tile)
        elif has_biased:
            log_once(_BIASED_FALLBACK)
            for part in _full_causal_or_masked(tile, block_sizes.masked_rows):
                yield _BiasedCall(part, scoring)
        else:
            log_once(_PLAIN_FALLBACK)
            matrices = q.shape[2] * (q.shape[1] if tile.sample == ALL_SAMPLES else 1)
            side = math.isqrt(block_sizes.scores // matrices) // 8 * 8
            side = max(side, block_sizes.smallest_side)
            for part in tile.blocks(side, side):
                yield _PlainCall(part, scoring)
    for batch in _flash_batches(for_flash):
        yield _FlashCall(batch, scoring, q.device)


class _BiasedCall(TileCall):
    def forward(self, tensors: Sequence[torch.Tensor]) -> tuple[torch.Tensor, torch.Tensor]:
        bias, is_causal = self._bias(tensors[0])
        out, lse = _torch_private.biased_attention(tensors, bias, is_causal, self._scoring.scale)
        if bias is None or not self._tile.is_masked:
            return out, lse
        sees_nothing = bias.isneginf().all(-1).permute(2, 0, 1)
        return out.masked_fill(sees_nothing[..., None], 0), lse.masked_fill(sees_nothing, -math.inf)

    def backward(self, tensors: Sequence[torch.Tensor]) -> Sequence[torch.Tensor]:
        bias, is_causal = self._bias(tensors[0])
        return _torch_private.biased_attention_backward(
            tensors, bias, is_causal, self._scoring.scale
        )

    def _bias(self, like: torch.Tensor) -> tuple[torch.Tensor | None, bool]:
        """The bias to add to the scores, and whether the kernel's own causal mask replaces it."""
        tile = self._tile
        if tile.high == 0 and not (tile.hides_earlier_keys or tile.is_masked):
            return None, True
        if (hidden := self._hidden(like.device)) is None:
            return None, False
        return like.new_zeros(hidden.shape).masked_fill_(hidden, -math.inf), False


def _full_causal_or_masked(tile: Tile, masked_rows: int) -> Iterator[Tile]:
    """Split `tile` into parts that are full, causal, or masked with at most `masked_rows` rows."""
    if not (tile.hides_earlier_keys or tile.is_masked):
        if tile.hides_later_keys and tile.high > 0:
            yield from tile.columns(0, tile.high)
            yield from tile.columns(tile.high, tile.width)
        else:
            yield tile
        return
    for strip in tile.blocks(masked_rows, tile.width):
        if strip.is_masked or strip.width <= 3 * masked_rows:
            yield strip
            continue
        edge = max(0, strip.low + strip.height - 1)  # the first key that no window has passed
        yield from strip.columns(0, edge)
        for rest in strip.columns(edge, strip.width):
            yield from _full_causal_or_masked(rest, masked_rows)


class _PlainCall(TileCall):
    """One tile by matrix products, on [batch x KV heads, a group's query heads x queries, ...]."""

    def forward(self, tensors: Sequence[torch.Tensor]) -> tuple[torch.Tensor, torch.Tensor]:
        q, k, v = tensors
        scores = self._biased_and_masked(self._scores(q, k))
        # The maximum is kept finite, or a row that sees no key would be NaN.
        top = scores.amax(-1, keepdim=True).clamp_(min=torch.finfo(scores.dtype).min)
        weights = scores.sub_(top).exp_()
        total = weights.sum(-1, keepdim=True)
        if (keep := self._keep(scores)) is not None:
            weights.mul_(keep)
        out = _product(_matrices(weights, k), _by_group(v, k)).view(*top.shape[:3], -1)
        out.mul_(self._dropout_scale / total.clamp(min=1))
        return out.permute(2, 0, 1, 3), total.log_().add_(top)[..., 0].permute(2, 0, 1)

    def backward(self, tensors: Sequence[torch.Tensor]) -> Sequence[torch.Tensor]:
        grad, q, k, v, out, lse = tensors
        scores = self._scores(q, k)
        cap = self._scoring.softcap
        tanh_slope = 1 - (scores / cap).square_() if cap else None
        weights = self._biased_and_masked(scores).sub_(lse.permute(1, 2, 0)[..., None]).exp_()
        expected = (at_least_float32(grad) * out).sum(-1).permute(1, 2, 0)[..., None]
        grad = _by_group(grad, k)
        grad_weights = _product(grad, _by_group(v, k).mT).view_as(weights)
        kept = weights
        if (keep := self._keep(weights)) is not None:
            grad_weights.mul_(keep).mul_(self._dropout_scale)
            kept = weights * keep
        grad_v = _product(_matrices(kept, k).mT, grad).mul_(self._dropout_scale)
        grad_scores = grad_weights.sub_(expected).mul_(weights)
        if not self._scoring.bias.is_scaled:
            self._add_to_bias_gradient(grad_scores, 1.0)
        if tanh_slope is not None:
            grad_scores.mul_(tanh_slope)
        if self._scoring.bias.is_scaled:
            self._add_to_bias_gradient(grad_scores, self._scoring.scale)
        grad_scores = _matrices(grad_scores, k)
        grad_q = _product(grad_scores, _by_group(k, k)).mul_(self._scoring.scale)
        grad_k = _product(grad_scores.mT, _by_group(q, k)).mul_(self._scoring.scale)
        pairs = (grad_q, q), (grad_k, k), (grad_v, v)
        return [g.view(*x.shape[1:3], len(x), -1).permute(2, 0, 1, 3) for g, x in pairs]

    @property
    def _dropout_scale(self) -> float:
        dropout = self._scoring.dropout
        return 1.0 if dropout is None or dropout.p == 1 else 1 / (1 - dropout.p)

    def _scores(self, q: torch.Tensor, k: torch.Tensor) -> torch.Tensor:
        """The scaled and capped scores, as [batch, heads, queries, keys] in float32 or wider."""
        scores = _product(_by_group(q, k), _by_group(k, k).mT).view(*q.shape[1:3], len(q), len(k))
        bias = self._scoring.bias
        if bias.values is not None and bias.is_scaled:
            scores.add_(self._bias_of(bias.values))
        scores.mul_(self._scoring.scale)
        if cap := self._scoring.softcap:
            scores.div_(cap).tanh_().mul_(cap)
        return scores

    def _bias_of(self, values: torch.Tensor) -> torch.Tensor:
        return torch.threshold(at_least_float32(self._part_of(values)), _MASKING_BIAS, -math.inf)

    def _add_to_bias_gradient(self, grad_scores: torch.Tensor, factor: float) -> None:
        if self._scoring.grad_bias is not None:
            total = self._part_of(self._scoring.grad_bias)
            total.add_(grad_scores.sum_to_size(total.shape), alpha=factor)

    def _distances(self, like: torch.Tensor) -> torch.Tensor:
        """How far each key is from each query's diagonal."""
        tile = self._tile
        shift = tile.queries.position + tile.diagonal - tile.keys.position
        rows = torch.arange(shift, shift + tile.height, device=like.device)
        return (rows[:, None] - torch.arange(tile.width, device=like.device)).abs_().to(like.dtype)

    def _biased_and_masked(self, scores: torch.Tensor) -> torch.Tensor:
        """`scores`, with the bias added in place, and -inf where the key is hidden."""
        values, is_scaled, slopes = self._scoring.bias
        if values is not None and not is_scaled:
            scores.add_(self._bias_of(values))
        if slopes is not None:
            slopes = (slopes[self._samples] if len(slopes) > 1 else slopes).to(scores.dtype)
            scores.addcmul_(slopes[..., None, None], self._distances(scores), value=-1)
        hidden = self._hidden(scores.device)
        return scores if hidden is None else scores.masked_fill_(hidden, -math.inf)

    def _keep(self, scores: torch.Tensor) -> torch.Tensor | None:
        """Which scores dropout keeps, drawn from each score's index in the whole batch."""
        scoring = self._scoring
        if scoring.dropout is None:
            return None
        tile = self._tile
        origin = max(0, tile.sample), scoring.first_head, tile.queries.position, tile.keys.position
        indices = [
            torch.arange(start, start + count, device=scores.device)
            for start, count in zip(origin, scores.shape, strict=True)
        ]
        heads, queries, keys = scoring.whole_shape
        strides = heads * queries * keys, queries * keys, keys, 1
        keep = scoring.dropout.keep(indices, strides, sample_dim=0)
        return keep.to(scores.dtype) if keep.is_cpu else keep  # a CPU is slow to mix dtypes


def _by_group(x: torch.Tensor, k: torch.Tensor) -> torch.Tensor:
    return _matrices(x.permute(1, 2, 0, 3), k)


def _matrices(x: torch.Tensor, k: torch.Tensor) -> torch.Tensor:
    """[batch, heads, rows, columns] as a matrix for each KV head, in the dtype to multiply in."""
    x = at_least_float32(x) if x.is_cpu else x.to(k.dtype)
    return x.reshape(k.shape[1] * k.shape[2], -1, x.shape[3])


def _product(a: torch.Tensor, b: torch.Tensor) -> torch.Tensor:
    """The batched product `a @ b`, with a result in float32 or wider."""
    if a.dtype.itemsize == 2 and capability(a.device) >= (8, 0):
        return torch.bmm(a, b, out_dtype=torch.float32)
    return torch.bmm(at_least_float32(a), at_least_float32(b))


class _FlashCall(KernelCall):
    def __init__(self, tiles: list[Tile], scoring: ScoreSettings, device: torch.device) -> None:
        first = tiles[0]
        samples = [tile.sample for tile in tiles]
        self.queries, cu_seqlens_q = _concatenated(
            [tile.queries for tile in tiles], samples, device
        )
        self.keys, cu_seqlens_k = _concatenated([tile.keys for tile in tiles], samples, device)
        rows = [tile.queries.rows for tile in tiles]
        self.rows = slice(min(each.start for each in rows), max(each.stop for each in rows))
        self._dropout = scoring.dropout
        self._shard = scoring.first_head, first.sample, first.queries.position, first.keys.position
        self._varlen = _torch_private.Varlen(
            cu_seqlens_q,
            cu_seqlens_k,
            longest=max(max(tile.height, tile.width) for tile in tiles),
            window=_flash_window(first),
            scale=scoring.scale,
            dropout=0.0 if scoring.dropout is None else scoring.dropout.p,
        )

    def forward(self, tensors: Sequence[torch.Tensor]) -> tuple[torch.Tensor, torch.Tensor]:
        q, k, v = tensors
        dropout = self._dropout
        with nullcontext() if dropout is None else dropout.seeding_torch(q.device, *self._shard):
            return _torch_private.flash_attention(q, k, v, self._varlen)

    def backward(self, tensors: Sequence[torch.Tensor]) -> Sequence[torch.Tensor]:
        seed = 0 if self._dropout is None else self._dropout.seed_for(*self._shard)
        return _torch_private.flash_attention_backward(tensors, self._varlen, seed)


def _flash_window(tile: Tile) -> tuple[int, int]:
    """The tile's band as FlashAttention's window, round the diagonal through its last corner.

    That corner lies inside the band. A side that hides nothing gets no limit, so that tiles of
    other sizes can share the call. But tiles that end on a causal diagonal, `after == 0`, all share
    their window as it is.
    """
    diagonal = tile.width - tile.height
    before = diagonal - tile.low
    after = tile.high - diagonal
    if after != 0 and not tile.hides_later_keys:
        after = -1
    if before > UNLIMITED // 2 or (after != 0 and not tile.hides_earlier_keys):
        before = -1
    return before, after


def _flash_batches(tiles: Iterable[Tile]) -> Iterator[list[Tile]]:
    """Group the tiles into calls. A call's tiles have one window, and share no query or key."""
    by_window: dict[tuple[int, int], list[list[Tile]]] = defaultdict(list)
    for tile in tiles:
        batches = by_window[_flash_window(tile)]
        batch = next((batch for batch in batches if _lies_past(tile, batch[-1])), None)
        if batch is None:
            batches.append([tile])
        else:
            batch.append(tile)
    for batches in by_window.values():
        yield from batches


def _lies_past(tile: Tile, earlier: Tile) -> bool:
    has_later_rows = tile.queries.row >= earlier.queries.rows.stop
    has_later_columns = tile.keys.row >= earlier.keys.rows.stop
    return tile.sample > earlier.sample or (has_later_rows and has_later_columns)


def _concatenated(
    runs: list[TokenRun], samples: list[int], device: torch.device
) -> tuple[Index, torch.Tensor]:
    """The index that concatenates those runs of those samples, and the result's `cu_seqlens`."""
    if len(runs) == 1:  # with no copy from the host, so that a CUDA graph can capture it
        (run,) = runs
        bounds = torch.arange(0, run.length + 1, run.length, dtype=torch.int32, device=device)
        return (run.rows, samples_slice(samples[0])), bounds

    lengths = torch.tensor([run.length for run in runs], device="cpu")
    starts = list(accumulate((run.length for run in runs), initial=0))
    bounds = torch.tensor(starts, dtype=torch.int32, device="cpu").to(device, non_blocking=True)
    is_shared = samples[0] == ALL_SAMPLES
    if is_shared and all(a.rows.stop == b.row for a, b in pairwise(runs)):
        return (slice(runs[0].row, runs[-1].rows.stop),), bounds

    shifts = [run.row - start for run, start in zip(runs, starts, strict=False)]
    index = torch.tensor([shifts, samples], device="cpu").repeat_interleave(lengths, dim=1)
    index[0] += torch.arange(starts[-1], device="cpu")
    rows, of_sample = index.to(device, non_blocking=True)
    return (rows,) if is_shared else (rows[:, None], of_sample[:, None]), bounds
