"""RoPE scaling, which stretches rotary positions over a longer context than the original one.

Each kind divides a pair's frequency by `factor`, leaves it alone, or blends the two. The fields are
the keys of Hugging Face's `rope_parameters`.
"""

import math
from collections.abc import Mapping
from dataclasses import MISSING, dataclass, fields
from typing import Any

import torch

from parallel_state import ArgumentError
from parallel_state._validation import one_of, suggest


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


def scaling_of(parameters: Mapping[str, Any], base: float, percent: float) -> RopeScaling | None:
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
