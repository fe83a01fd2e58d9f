"""Turning TE's `core_attention_bias` arguments into a `ScoreBias` for this rank's heads."""

from typing import NamedTuple

import torch
import torch.distributed as dist

from parallel_state import ArgumentError
from parallel_state._validation import one_of

from ..._ops import ScoreBias, copy_to_tensor_model_parallel_region, is_among
from .heads import Heads
from .masks import ScoresShape

_ADDED_KINDS = ("post_scale_bias", "pre_scale_bias")


class BiasArguments(NamedTuple):
    """A call's `core_attention_bias_type`, `core_attention_bias` and `alibi_slopes`."""

    kind: str
    values: torch.Tensor | None
    slopes: torch.Tensor | None

    def for_own_heads(
        self, scores: ScoresShape, heads: Heads, group: dist.ProcessGroup | None
    ) -> ScoreBias:
        """Check arguments that ask for a bias. `group` splits the `heads`, or is None."""
        one_of("core_attention_bias_type", self.kind, ("no_bias", *_ADDED_KINDS, "alibi"))
        if (self.values is not None) != (self.kind in _ADDED_KINDS):
            raise ArgumentError(
                f"core_attention_bias_type={self.kind!r}, but core_attention_bias goes with "
                "'post_scale_bias' or 'pre_scale_bias', and with no other. Pass both or neither."
            )
        if self.slopes is not None and self.kind != "alibi":
            raise ArgumentError(
                f"core_attention_bias_type={self.kind!r} does not use alibi_slopes. Pass 'alibi'."
            )
        if self.values is None:
            return ScoreBias(slopes=_own_slopes(self.slopes, scores, heads))
        values = _own_values(self.values, scores, heads, group)
        return ScoreBias(values, is_scaled=self.kind == "pre_scale_bias")


def _own_values(
    bias: torch.Tensor, scores: ScoresShape, heads: Heads, group: dist.ProcessGroup | None
) -> torch.Tensor:
    batch, own_heads, queries, keys, device = scores
    allowed = (1, batch), (1, own_heads, heads.queries), (1, queries), (keys,)
    _check("core_attention_bias", bias, allowed, device)
    if bias.shape[1] == own_heads:
        return bias
    if group is not None:  # all ranks have this tensor, and each computes a term of its gradient
        bias = copy_to_tensor_model_parallel_region(bias, group)
    return bias if bias.shape[1] == 1 else bias.narrow(1, heads.rank * own_heads, own_heads)


def _own_slopes(slopes: torch.Tensor | None, scores: ScoresShape, heads: Heads) -> torch.Tensor:
    """ALiBi's slopes as [batch or 1, this rank's heads]."""
    if slopes is None:
        slopes = _published_slopes(heads.queries, scores.device)
    if isinstance(slopes, torch.Tensor) and slopes.dim() == 1:
        slopes = slopes[None]
    allowed = (1, scores.batch), (scores.heads, heads.queries)
    _check("alibi_slopes", slopes, allowed, scores.device)
    if slopes.requires_grad and torch.is_grad_enabled():
        raise ArgumentError(
            "alibi_slopes requires a gradient, but they are constants here. To learn them, compute "
            "the bias yourself, and pass it as core_attention_bias."
        )
    if slopes.shape[1] == scores.heads:
        return slopes
    return slopes.narrow(1, heads.rank * scores.heads, scores.heads)


def _published_slopes(heads: int, device: torch.device) -> torch.Tensor:
    """The slopes of "Train Short, Test Long" (Press et al., 2022).

    A power of two of heads have a geometric series down to 2**-8. Further heads lie between those.
    """
    count = 1 << heads.bit_length() - 1
    index = torch.arange(heads, dtype=torch.float64, device=device)
    return torch.exp2(torch.where(index < count, index + 1, index - count + 0.5) * (-8 / count))


def _check(
    argument: str, given: object, allowed: tuple[tuple[int, ...], ...], device: torch.device
) -> None:
    """Require a floating tensor on `device`, each of whose sizes is among those `allowed`."""
    if not isinstance(given, torch.Tensor):
        found = f"a {type(given).__name__}"
    elif (
        given.dim() != len(allowed)
        or not all(is_among(size, *sizes) for size, sizes in zip(given.shape, allowed, strict=True))
        or not given.is_floating_point()
        or given.device != device
    ):
        found = f"{given.dtype} of shape {tuple(given.shape)} on {given.device}"
    else:
        return
    shape = ", ".join(" or ".join(map(str, dict.fromkeys(sizes))) for sizes in allowed)
    raise ArgumentError(
        f"{argument} is {found}. Pass a floating tensor of shape [{shape}] on {device}. Lengths "
        "are those of the whole sequence, also under context parallelism."
    )
