"""Rotary position embeddings, and their scaling to a longer context than the original one.

Each kind of scaling divides a pair's frequency by `factor`, leaves it alone, or blends the two. Its
fields are the keys of Hugging Face's `rope_parameters`.
"""

import math
from collections.abc import Mapping
from dataclasses import MISSING, dataclass, fields
from typing import Any

import torch
from torch import nn

from parallel_state import ArgumentError
from parallel_state._validation import one_of, suggest, whole_number


class RotaryPositionEmbedding(nn.Module):
    """Rotary position embeddings (RoPE): the angles that attention takes as `rotary_pos_emb`.

    Example:
        angles = layers.RotaryPositionEmbedding(head_size)(sequence_length)
        y = layer(x, rotary_pos_emb=angles)

    Args:
        dim: The size of an attention head.
        rotary_percent: The fraction of each head that is rotated.
        rotary_base: Of `n` rotated values, pair `i` turns by `rotary_base ** (-2 * i / n)` from one
            position to the next.
        interleaved: A pair is two neighbours, and not values `n / 2` apart. The layer must have
            `rotary_pos_interleaved` too.
        scaling: Lowers the frequencies, for a longer context. It is a Hugging Face configuration's
            `rope_parameters`, with a "rope_type" of "linear", "llama3" or "yarn". All need
            "factor", and the last two "original_max_position_embeddings". "llama3" also needs
            "low_freq_factor" and "high_freq_factor". "yarn" may have "beta_fast", "beta_slow",
            "truncate", "attention_factor", "mscale" and "mscale_all_dim".
        seq_len_interpolation_factor, pretrained_max_position_embeddings: Transformer Engine's
            linear scaling. Positions are divided by the factor, or by more if they would still
            exceed the pretrained length.
    """

    def __init__(
        self,
        dim: int,
        rotary_percent: float = 1.0,
        seq_len_interpolation_factor: float | None = None,
        pretrained_max_position_embeddings: int | None = None,
        rotary_base: float = 10000.0,
        interleaved: bool = False,
        *,
        scaling: Mapping[str, object] | None = None,
    ) -> None:
        super().__init__()
        self.dim = int(whole_number("dim", dim) * rotary_percent)
        self.rotary_base = rotary_base
        self.interleaved = interleaved
        self.seq_len_interpolation_factor = seq_len_interpolation_factor
        self.pretrained_max_position_embeddings = pretrained_max_position_embeddings
        if self.dim % 2 or not 0 < self.dim <= dim:
            raise ArgumentError(
                f"dim={dim} and rotary_percent={rotary_percent} rotate {self.dim} values, but they "
                f"are rotated in pairs. Make it an even number from 2 to {dim}."
            )
        self._scaling = _scaling_of(scaling or {}, rotary_base, rotary_percent)
        is_unusable = self._scaling is not None or pretrained_max_position_embeddings is None
        if seq_len_interpolation_factor is not None and is_unusable:
            raise ArgumentError(
                f"seq_len_interpolation_factor={seq_len_interpolation_factor} needs "
                "pretrained_max_position_embeddings, without which Transformer Engine ignores it, "
                "and no scaling=. Pass both, or only scaling={'rope_type': 'linear', 'factor': "
                f"{seq_len_interpolation_factor}}}."
            )

    def forward(
        self, max_seq_len: int, offset: int = 0, *, device: torch.device | None = None
    ) -> torch.Tensor:
        """Compute the angles of consecutive positions.

        Args:
            max_seq_len: The length of the whole sequence, also under context parallelism.
            offset: The first position.
            device: Where to make the result; by default torch's default device.

        Returns:
            Float32 angles, [max_seq_len, 1, 1, rotated values]. If YaRN also lengthens the vectors,
                the third dimension has two entries: the angles, and that factor. The layers refuse
                angles in 16 bits: bfloat16 is off by a quarter of a radian at position 100.
        """
        # Computed in each call: `.bfloat16()` would round a buffer, and `to_empty()` would lose it.
        exponents = torch.arange(0, self.dim, 2, dtype=torch.float32, device=device) / self.dim
        rates = 1 / self.rotary_base**exponents
        scaling = self._scaling
        if scaling is not None:
            rates = scaling.scaled(rates, self.rotary_base)
        places = torch.arange(offset, offset + max_seq_len, dtype=torch.float32, device=device)
        if self.seq_len_interpolation_factor and self.pretrained_max_position_embeddings:
            stretch = max_seq_len / self.pretrained_max_position_embeddings
            places = places * (1 / max(stretch, self.seq_len_interpolation_factor))
        angles = places[:, None] * rates
        angles = angles.repeat_interleave(2, 1) if self.interleaved else angles.repeat(1, 2)
        if scaling is None or scaling.magnitude == 1:
            return angles[:, None, None]
        return torch.stack([angles, torch.full_like(angles, scaling.magnitude)], 1)[:, None]


@dataclass(frozen=True)
class RopeScaling:
    """Linear scaling, which divides every frequency, and the base class of the other kinds."""

    factor: float

    @property
    def magnitude(self) -> float:
        """The factor on the rotated values of queries and keys."""
        return 1.0

    def scaled(self, rates: torch.Tensor, base: float) -> torch.Tensor:
        """The scaled frequencies. `rates` has each pair's unscaled angle per position."""
        return torch.lerp(rates / self.factor, rates, self._unscaled_share(rates, base).clamp(0, 1))

    def _unscaled_share(self, rates: torch.Tensor, base: float) -> torch.Tensor:
        """Each pair's blend: 1 or more keeps its frequency, and 0 or less scales it fully."""
        return torch.zeros_like(rates)


@dataclass(frozen=True)
class Llama3Scaling(RopeScaling):
    """Llama 3's scaling, which blends by the turns that a pair made over the original context."""

    original_max_position_embeddings: int
    low_freq_factor: float
    high_freq_factor: float

    def __post_init__(self) -> None:
        if self.high_freq_factor <= self.low_freq_factor:
            raise ArgumentError(
                f"scaling has high_freq_factor={self.high_freq_factor}, which must be above "
                f"low_freq_factor={self.low_freq_factor}. Llama 3.1 has 4 and 1."
            )

    def _unscaled_share(self, rates: torch.Tensor, base: float) -> torch.Tensor:
        turns = rates * self.original_max_position_embeddings / (2 * math.pi)
        return (turns - self.low_freq_factor) / (self.high_freq_factor - self.low_freq_factor)


@dataclass(frozen=True)
class YarnScaling(RopeScaling):
    """YaRN, which blends by index between the pairs that made `beta_fast` and `beta_slow` turns."""

    original_max_position_embeddings: int
    beta_fast: float = 32.0
    beta_slow: float = 1.0
    truncate: bool = True  # the two indices are rounded outwards
    attention_factor: float | None = None
    mscale: float | None = None
    mscale_all_dim: float | None = None

    @property
    def magnitude(self) -> float:
        if self.attention_factor is not None:
            return self.attention_factor
        growth = 0.1 * math.log(max(1.0, self.factor))
        if self.mscale and self.mscale_all_dim:
            return (1 + growth * self.mscale) / (1 + growth * self.mscale_all_dim)
        return 1 + growth

    def _unscaled_share(self, rates: torch.Tensor, base: float) -> torch.Tensor:
        pairs = len(rates)
        fastest_turns = self.original_max_position_embeddings / (2 * math.pi)
        first = pairs * math.log(fastest_turns / self.beta_fast) / math.log(base)
        last = pairs * math.log(fastest_turns / self.beta_slow) / math.log(base)
        if self.truncate:
            first = math.floor(first)
            last = math.ceil(last)
        first = max(first, 0)
        last = min(last, 2 * pairs - 1)  # as published, though there are only `pairs`
        index = torch.arange(pairs, dtype=rates.dtype, device=rates.device)
        return 1 - (index - first) / ((last - first) or 0.001)


_KINDS = {"default": None, "linear": RopeScaling, "llama3": Llama3Scaling, "yarn": YarnScaling}


def _scaling_of(parameters: Mapping[str, Any], base: float, percent: float) -> RopeScaling | None:
    """Check and parse a `scaling` argument, which must agree with the `base` and the `percent`."""
    given = {key: value for key, value in parameters.items() if value is not None}
    _require_equal(given.pop("rope_theta", base), base, "rope_theta", "rotary_base")
    rotated = given.pop("partial_rotary_factor", percent)
    _require_equal(rotated, percent, "partial_rotary_factor", "rotary_percent")
    older_name = given.pop("type", "default")
    name = one_of("scaling['rope_type']", given.pop("rope_type", older_name), _KINDS)
    kind = _KINDS[name]
    defaults = {} if kind is None else {field.name: field.default for field in fields(kind)}
    for key, value in given.items():
        if key not in defaults:
            raise ArgumentError(
                f"scaling has {key!r}, which rope_type {name!r} does not take. Leave it out, or "
                f"name the type. {suggest(key, defaults)}"
            )
        may_be_zero = key in ("truncate", "mscale", "mscale_all_dim") and value == 0
        if not (may_be_zero or (isinstance(value, int | float) and 0 < value < math.inf)):
            raise ArgumentError(f"scaling has {key}={value!r}. Pass a positive number.")
    if missing := [key for key in defaults if defaults[key] is MISSING and key not in given]:
        raise ArgumentError(f"scaling of rope_type {name!r} lacks {missing}. Add them.")
    return None if kind is None else kind(**given)


def _require_equal(found: float, expected: float, key: str, argument: str) -> None:
    if found != expected:
        raise ArgumentError(
            f"scaling has {key}={found}, but {argument}={expected}. Pass {argument}={found}."
        )
