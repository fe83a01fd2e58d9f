"""FlashAttention and the memory-efficient kernel, computed on the CPU by the dense formulas.

The functions take the arguments of torch's operators. Like the kernels, a backward pass goes by the
output and the log-sum-exp that it is given, which may be those of more keys than it sees.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import pairwise

import torch
import torch.nn.functional as F
from torch import Tensor

from .randomness import Philox

_LSE_ALIGNMENT = 32  # of the memory-efficient kernel
_CAUSAL_FROM_TOP_LEFT = 1  # its `custom_mask_type`; 2 is from the bottom right


@dataclass
class _DenseAttention:
    """One call's attention, computed with the whole matrix of scores.

    Tensors are [..., tokens, heads, head size], and a log-sum-exp is [..., heads, tokens].

    Attributes:
        window: How many keys a query sees before and after its own. Negative is no limit.
        from_top_left: Whether the first query is aligned with the first key, or else the last ones.
    """

    scale: float | None
    dropout: float
    generator: torch.Generator
    window: tuple[int, int]
    from_top_left: bool = False
    bias: Tensor | None = None

    def forward(self, q: Tensor, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
        """The output and log-sum-exp. A query that sees no key gets zeros and infinity."""
        q, k, v = _by_head(q, k, v)
        scores = self._scores(q, k)
        lse = scores.logsumexp(-1)
        lse = lse.masked_fill(lse == -torch.inf, torch.inf)
        weights = (scores - lse[..., None]).exp() * self._kept(scores)
        return (weights @ v).transpose(-2, -3), lse

    def backward(
        self, grad: Tensor, q: Tensor, k: Tensor, v: Tensor, out: Tensor, lse: Tensor
    ) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """The gradients of q, k, v and the scores."""
        groups = k.shape[-2]
        q, k, v, grad, out = _by_head(q, k, v, grad, out)
        weights = (self._scores(q, k) - lse[..., None]).exp()
        kept = self._kept(weights)
        of_scores = weights * (grad @ v.mT * kept - (grad * out).sum(-1, keepdim=True))
        of_q = of_scores @ k * self._scale(q)
        of_k = of_scores.mT @ q * self._scale(q)
        of_v = (weights * kept).mT @ grad
        of_k, of_v = (x.unflatten(-3, (groups, -1)).sum(-3) for x in (of_k, of_v))
        return of_q.transpose(-2, -3), of_k.transpose(-2, -3), of_v.transpose(-2, -3), of_scores

    def _scale(self, q: Tensor) -> float:
        return q.shape[-1] ** -0.5 if self.scale is None else self.scale

    def _scores(self, q: Tensor, k: Tensor) -> Tensor:
        scores = q @ k.mT * self._scale(q)
        if self.bias is not None:
            scores += self.bias
        queries, keys = scores.shape[-2:]
        own = torch.arange(queries)[:, None] + (0 if self.from_top_left else keys - queries)
        ahead = torch.arange(keys) - own
        left, right = self.window
        is_hidden = ((ahead < -left) & (left >= 0)) | ((ahead > right) & (right >= 0))
        return scores.masked_fill(is_hidden, -torch.inf)

    def _kept(self, like: Tensor) -> Tensor | float:
        if not self.dropout:
            return 1.0
        draws = torch.rand(like.shape, dtype=torch.float32, generator=self.generator)
        return (draws >= self.dropout) / (1 - self.dropout)


def _by_head(q: Tensor, *others: Tensor) -> list[Tensor]:
    """The tensors as [..., heads, tokens, head size] in float32, with as many heads as q has."""
    repeated = (x.repeat_interleave(q.shape[-2] // x.shape[-2], -2) for x in (q, *others))
    return [x.transpose(-2, -3).float() for x in repeated]


def _refuse_options(kernel: str, options: dict[str, object]) -> None:
    if given := [name for name, value in options.items() if value is not None]:
        raise NotImplementedError(
            f"The null GPU cannot compute {kernel} with {given[0]}. Use --values small."
        )


def _flash_window(
    left: int | None, right: int | None, is_causal: bool, keys: int
) -> tuple[int, int]:
    """The window as FlashAttention reads it: a side as long as all `keys` means no limit."""
    left, right = (-1 if side is None or side >= keys else side for side in (left, right))
    return left, 0 if is_causal else right


def _sequences(
    cu_q: Tensor | None, cu_k: Tensor | None, max_q: int, max_k: int
) -> Iterator[tuple[slice, slice]]:
    """The slices of each sequence's queries and keys. A batch without boundaries is one slice."""
    if cu_q is None or cu_k is None:
        yield slice(None), slice(None)
        return
    for rows, columns in zip(pairwise(cu_q.tolist()), pairwise(cu_k.tolist()), strict=True):
        queries, keys = rows[1] - rows[0], columns[1] - columns[0]
        if queries > max_q or keys > max_k:
            raise RuntimeError(
                f"FlashAttention was told of at most {max_q} queries and {max_k} keys, but a "
                f"sequence has {queries} and {keys}. On a GPU its result would be wrong."
            )
        yield slice(*rows), slice(*columns)


def flash_forward(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_q: Tensor | None,
    cu_k: Tensor | None,
    max_q: int,
    max_k: int,
    dropout: float,
    is_causal: bool,
    return_debug_mask: bool,
    *,
    philox: Philox,
    scale: float | None = None,
    window_size_left: int | None = None,
    window_size_right: int | None = None,
    num_splits: int | None = None,
    **others: object,
) -> tuple[Tensor | None, ...]:
    _refuse_options("FlashAttention", {"return_debug_mask": return_debug_mask or None, **others})
    window = _flash_window(window_size_left, window_size_right, is_causal, max_k)
    attention = _DenseAttention(scale, dropout, philox.generator(), window)
    # The kernel does not write rows that belong to no sequence.
    out = torch.full_like(q, torch.nan)
    lse = torch.full((*q.shape[:-3], q.shape[-2], q.shape[-3]), torch.nan, dtype=torch.float32)
    for rows, columns in _sequences(cu_q, cu_k, max_q, max_k):
        out[rows], lse[..., rows] = attention.forward(q[rows], k[columns], v[columns])
    return out, lse, torch.tensor(philox, dtype=torch.uint64), None, None


def flash_backward(
    grad: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    out: Tensor,
    lse: Tensor,
    cu_q: Tensor | None,
    cu_k: Tensor | None,
    max_q: int,
    max_k: int,
    dropout: float,
    is_causal: bool,
    rng_state: Tensor,
    _unused: Tensor,
    *,
    scale: float | None = None,
    window_size_left: int | None = None,
    window_size_right: int | None = None,
) -> tuple[Tensor, Tensor, Tensor]:
    window = _flash_window(window_size_left, window_size_right, is_causal, max_k)
    attention = _DenseAttention(scale, dropout, Philox(*rng_state.tolist()).generator(), window)
    of_q, of_k, of_v = (torch.full_like(x, torch.nan) for x in (q, k, v))
    for rows, columns in _sequences(cu_q, cu_k, max_q, max_k):
        of_q[rows], of_k[columns], of_v[columns], _ = attention.backward(
            grad[rows], q[rows], k[columns], v[columns], out[rows], lse[..., rows]
        )
    return of_q, of_k, of_v


def _efficient(
    scale: float | None, dropout: float, philox: Philox, mask_type: int, bias: Tensor | None
) -> _DenseAttention:
    window = -1, 0 if mask_type else -1
    from_top_left = mask_type == _CAUSAL_FROM_TOP_LEFT
    return _DenseAttention(scale, dropout, philox.generator(), window, from_top_left, bias)


def efficient_forward(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    bias: Tensor | None,
    cu_q: Tensor | None,
    _cu_k: Tensor | None,
    _max_q: int | None,
    _max_k: int | None,
    dropout: float,
    mask_type: int,
    _compute_lse: bool = False,
    *,
    philox: Philox,
    scale: float | None = None,
    **others: object,
) -> tuple[Tensor | None, ...]:
    """The results, with None for the generator's state, which torch's host code has written."""
    _refuse_options("memory-efficient attention", {"cu_seqlens_q": cu_q, **others})
    out, lse = _efficient(scale, dropout, philox, mask_type, bias).forward(q, k, v)
    lse = lse.masked_fill(lse == torch.inf, 0)  # this kernel's value for a query that sees no key
    return out, F.pad(lse, (0, -lse.shape[-1] % _LSE_ALIGNMENT), value=torch.inf), *[None] * 4


def efficient_backward(
    grad: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    bias: Tensor | None,
    out: Tensor,
    cu_q: Tensor | None,
    _cu_k: Tensor | None,
    _max_q: int,
    _max_k: int,
    lse: Tensor,
    dropout: float,
    seed: Tensor,
    offset: Tensor,
    mask_type: int,
    _bias_requires_grad: bool,
    *,
    scale: float | None = None,
    window_size: int | None = None,
    **_tuning: object,
) -> tuple[Tensor, ...]:
    _refuse_options(
        "memory-efficient attention", {"cu_seqlens_q": cu_q, "window_size": window_size}
    )
    philox = Philox(int(seed), int(offset)) if dropout else Philox(0, 0)
    attention = _efficient(scale, dropout, philox, mask_type, bias)
    return attention.backward(grad, q, k, v, out, lse[..., : q.shape[1]])
