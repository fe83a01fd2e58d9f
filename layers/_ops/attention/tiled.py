"""Attention tile by tile, as keys come from this rank or from others.

`tiles.py` turns windows, documents and a rank's positions into rectangles of the score matrix, and
`kernels.py` turns those into kernel calls. A `KeyValueExchange` brings the keys: this rank's, all
gathered, or a ring's. The tiles' outputs are merged by their log-sum-exp, which has no gradient in
torch's kernels. So the backward pass goes over the tiles again, with the merged results.

A sink is merged last, as one more key whose value is zero. The backward kernels need not know of
it, since they take their weights from the merged log-sum-exp.

Both passes are custom operators. Their loops depend on the documents' boundaries, which a compiler
must not see, and a selective checkpoint must keep their result whole or not at all.
"""

import functools
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch

from parallel_state._torch_private import AutogradContext, group_named
from parallel_state.rng._internal import Mask

from ..checks import refuse_second_derivative
from ..context_parallel import AllGather, KeyValueExchange, Ring, TokenRun, runs_of
from .kernel_call import KernelCall, ScoreBias, ScoreSettings
from .kernels import calls_for
from .tiles import Document, Tile, joined, tiles_of


class TiledSettings(NamedTuple):
    """The settings of tiled attention. The operators take the integers as one list, `flags`."""

    scale: float
    softcap: float  # or 0 for none
    dropout: float
    group: str  # the name of the group that shares the sequence, or ""
    window_left: int
    window_right: int
    is_ring: int  # if there is a group; otherwise its keys are gathered
    cuts_each_document: int
    uses_flash: int  # decided once, since torch's switches may change before the backward pass
    first_head: int
    total_heads: int
    is_bias_scaled: int
    is_bias_trained: int


class TiledAttention(torch.autograd.Function):
    """Attention on this rank's rows of [sequence, batch, heads, head size].

    The `masks` are a table on the CPU with a `Document` in each row, `Visibility.hidden`, the
    dropout key from `Mask.as_tensor`, and a `ScoreBias`'s slopes and values. All but the first may
    be None. `sinks` is [heads], or None.
    """

    @staticmethod
    def forward(
        ctx: AutogradContext,
        q: torch.Tensor,
        k: torch.Tensor,
        v: torch.Tensor,
        sinks: torch.Tensor | None,
        settings: TiledSettings,
        *masks: torch.Tensor | None,
    ) -> torch.Tensor:
        scale, softcap, dropout, group, *flags = settings
        ctx.arguments = flags, scale, softcap, dropout, group
        out, lse = _forward([q, k, v], sinks, list(masks), *ctx.arguments)
        ctx.save_for_backward(q, k, v, sinks, out, lse, *masks)
        return out

    @staticmethod
    def backward(ctx: AutogradContext, grad: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        refuse_second_derivative()
        q, k, v, sinks, out, lse, *masks = ctx.saved_tensors
        grads = _backward([grad, q, k, v, out, lse], masks, *ctx.arguments)
        grad_sinks = None if sinks is None else _sinks_gradient(grad, sinks, out, lse)
        grad_bias = grads[3] if len(grads) > 3 else None
        return *grads[:3], grad_sinks, None, *(None for _ in masks[:-1]), grad_bias


def _sinks_gradient(
    grad: torch.Tensor, sinks: torch.Tensor, out: torch.Tensor, lse: torch.Tensor
) -> torch.Tensor:
    """The softmax's gradient for a key whose value is zero, summed over this rank's queries."""
    # Where a query saw no key, `out` and `lse` are 0. The clamp keeps that weight finite.
    weights = (sinks.to(lse.dtype) - lse).clamp(max=0).exp()
    expected = (grad.to(lse.dtype) * out).sum(-1)
    return -(weights * expected).sum((0, 1)).to(sinks.dtype)


@torch.library.custom_op(
    "parallel_state::attention", mutates_args=(), tags=[torch.Tag.cudagraph_unsafe]
)
def _forward(
    tensors: list[torch.Tensor],
    sinks: torch.Tensor | None,
    masks: list[torch.Tensor | None],
    flags: list[int],
    scale: float,
    softcap: float,
    dropout: float,
    group: str,
) -> tuple[torch.Tensor, torch.Tensor]:
    q, k, v = map(_with_dense_heads, tensors)
    tile_pass = _TilePass((q, k, v), masks, TiledSettings(scale, softcap, dropout, group, *flags))
    wide = _wide(q.dtype)
    # The start is finite, so that a tile that a query does not see gets weight zero, not NaN.
    lowest = torch.finfo(wide).min
    out = q.new_zeros(*q.shape[:3], v.shape[3], dtype=wide)
    lse = q.new_full(q.shape[:3], lowest, dtype=wide)
    untouched = 0  # no call has written to this row, or to any after it
    with torch.autocast(q.device.type, enabled=False):
        for call, keys, values in tile_pass.calls(is_backward=False):
            rows = call.queries
            part, part_lse = call.forward((q[rows], keys, values))
            if call.rows.start >= untouched:
                out[rows] = part.to(wide)
                lse[rows] = part_lse.clamp_(min=lowest)
            else:
                weight = torch.sigmoid(part_lse - lse[rows])
                out[rows] = out[rows].lerp_(part.to(wide), weight[..., None])
                lse[rows] = torch.logaddexp(lse[rows], part_lse)
            untouched = max(untouched, call.rows.stop)
    saw_no_key = lse == lowest
    if sinks is not None:
        sinks = sinks.to(wide)
        out.mul_(torch.sigmoid(lse - sinks)[..., None])
        lse = torch.logaddexp(lse, sinks)
    # The backward kernels would overflow on `lowest`.
    return out.to(q.dtype), lse.masked_fill_(saw_no_key, 0)


@_forward.register_fake
def _(tensors: list[torch.Tensor], *_: object) -> tuple[torch.Tensor, torch.Tensor]:
    q, _k, v = tensors
    return q.new_empty(*q.shape[:3], v.shape[3]), q.new_empty(q.shape[:3], dtype=_wide(q.dtype))


@torch.library.custom_op(
    "parallel_state::attention_backward", mutates_args=(), tags=[torch.Tag.cudagraph_unsafe]
)
def _backward(
    tensors: list[torch.Tensor],
    masks: list[torch.Tensor | None],
    flags: list[int],
    scale: float,
    softcap: float,
    dropout: float,
    group: str,
) -> list[torch.Tensor]:
    grad, q, k, v, out, lse = map(_with_dense_heads, tensors)
    settings = TiledSettings(scale, softcap, dropout, group, *flags)
    bias = masks[-1] if settings.is_bias_trained else None
    grad_bias = None if bias is None else bias.new_zeros(bias.shape, dtype=_wide(bias.dtype))
    tile_pass = _TilePass((q, k, v), masks, settings, grad_bias)
    grad_q = q.new_zeros(q.shape, dtype=_wide(q.dtype))
    with torch.autocast(q.device.type, enabled=False):
        for call, keys, values in tile_pass.calls(is_backward=True):
            rows = call.queries
            of_q, of_k, of_v = call.backward(
                (grad[rows], q[rows], keys, values, out[rows], lse[rows])
            )
            grad_q[rows] += of_q
            grad_k, grad_v = tile_pass.exchange.gradients()
            grad_k[call.keys] += of_k
            grad_v[call.keys] += of_v
            del of_q, of_k, of_v, grad_k, grad_v  # before the next tile's are made
    grads = [x.to(q.dtype) for x in (grad_q, *tile_pass.exchange.own_gradients())]
    return grads if grad_bias is None else [*grads, grad_bias]


@_backward.register_fake
def _(
    tensors: list[torch.Tensor], masks: list[Any], flags: list[int], *_: object
) -> list[torch.Tensor]:
    grads = [x.new_empty(x.shape) for x in tensors[1:4]]
    if TiledSettings(0, 0, 0, "", *flags).is_bias_trained:
        grads.append(masks[-1].new_empty(masks[-1].shape, dtype=_wide(masks[-1].dtype)))
    return grads


class _TilePass:
    """One forward or backward pass over the tiles of this rank's queries."""

    def __init__(
        self,
        tensors: Sequence[torch.Tensor],
        masks: Sequence[Any],
        settings: TiledSettings,
        grad_bias: torch.Tensor | None = None,
    ) -> None:
        q, k, v = tensors
        documents, hidden, dropout_key, slopes, bias = masks
        group = group_named(settings.group) if settings.group else None
        self._q = q
        self._window = settings.window_left, settings.window_right
        self._documents = tuple(Document(*row) for row in documents.tolist())
        ranks = 1 if group is None else group.size()
        queries = len(q) * ranks
        keys = len(k) * ranks

        query_cuts = [0, queries]
        key_cuts = [0, keys]
        if settings.cuts_each_document:
            query_cuts = [*(document.query_start for document in self._documents), queries]
            key_cuts = [*(document.key_start for document in self._documents), keys]
        self._query_runs = tuple(runs_of(query_cuts, ranks, group.rank() if group else 0))
        self.exchange = KeyValueExchange(k, v)
        if group is not None:
            self.exchange = (Ring if settings.is_ring else AllGather)(k, v, group, key_cuts)

        dropout = None
        if dropout_key is not None:
            key, first_sample = dropout_key.tolist()
            dropout = Mask(settings.dropout, key, first_sample, in_batch=True)
        self._scoring = ScoreSettings(
            scale=settings.scale,
            softcap=settings.softcap,
            bias=ScoreBias(bias, bool(settings.is_bias_scaled), slopes),
            grad_bias=grad_bias,
            hidden=hidden,
            dropout=dropout,
            uses_flash=bool(settings.uses_flash),
            first_head=settings.first_head,
            whole_shape=(settings.total_heads, queries, keys),
        )

    def calls(self, is_backward: bool) -> Iterator[tuple[KernelCall, torch.Tensor, torch.Tensor]]:
        """Yield each kernel call, with its keys and values."""
        for k, v, key_runs in self.exchange.blocks(is_backward):
            if not self._q.numel():
                continue
            # Dropout's mask and a bias depend on positions, which joined tiles do not keep.
            may_join = self._scoring.dropout is None and self._scoring.bias.is_zero
            runs = self._query_runs, tuple(key_runs)
            tiles = _all_tiles(self._documents, *runs, self._window, may_join)
            for call in calls_for(tiles, self._q, k, v, self._scoring):
                yield call, k[call.keys], v[call.keys]


@functools.lru_cache(maxsize=256)  # every layer needs the same tiles, in both passes
def _all_tiles(
    documents: tuple[Document, ...],
    query_runs: tuple[TokenRun, ...],
    key_runs: tuple[TokenRun, ...],
    window: tuple[int, int],
    may_join: bool,
) -> tuple[Tile, ...]:
    found: list[Tile] = []
    for document in documents:
        tiles = tiles_of(document, query_runs, key_runs, window)
        found += joined(tiles) if may_join and len(tiles) > 1 else tiles
    return tuple(found)


def _with_dense_heads(x: torch.Tensor) -> torch.Tensor:
    """`x` with a last dimension of stride 1. The CPU's kernel silently misreads any other."""
    return x if x.stride(-1) == 1 else x.contiguous()


def _wide(dtype: torch.dtype) -> torch.dtype:
    return torch.promote_types(dtype, torch.float32)
