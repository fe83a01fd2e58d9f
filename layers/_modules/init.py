"""Initial values: each rank fills its shard with its part of what one process would draw."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from numbers import Real

import torch
from torch import nn

from parallel_state import ArgumentError, ParallelContext, ShardSpec
from parallel_state._sharding import localize
from parallel_state.rng._internal import fill_normal, initial_key

InitMethod = Callable[[torch.Tensor], object]


@dataclass(frozen=True)
class Normal:
    """An `init_method` for normal values. It is the only one that is drawn shard by shard."""

    std: float

    def __call__(self, weight: torch.Tensor) -> None:
        nn.init.normal_(weight, std=self.std)


DEFAULT_INIT = Normal(0.023)  # Transformer Engine's default


def normal_init(std: float) -> InitMethod:
    """An `init_method` for normal values around zero, of which each rank draws only its shard.

    Any other `init_method` is given the whole tensor, on every rank's CPU, with torch's generator
    seeded by the layer's name.

    Example:
        layers.Linear(4096, 16384, parallel_mode="column", init_method=layers.normal_init(0.02))

    Args:
        std: The standard deviation.
    """
    return Normal(non_negative("std", std, "a standard deviation of 0 or more"))


def non_negative(argument: str, value: object, wanted: str = "a number of at least 0") -> float:
    """Return `value` as a float, or refuse it if it is not a finite number of at least 0."""
    if isinstance(value, bool) or not isinstance(value, Real) or not 0 <= float(value) < math.inf:
        raise ArgumentError(f"{argument}={value!r} is not valid. Pass {wanted}.")
    return float(value)


def for_each_expert(method: InitMethod | None) -> InitMethod | None:
    """Apply `method` to each expert of a stack. On the whole stack its fan-in would be wrong."""
    return method if method is None or isinstance(method, Normal) else partial(_fill_each, method)


def _fill_each(method: InitMethod, stack: torch.Tensor) -> None:
    for matrix in stack:
        method(matrix)


@dataclass(frozen=True)
class Initializer:
    """How one parameter gets its initial values.

    Attributes:
        method: A constant, or a function that fills the unsharded tensor.
        name: Together with the seed, the key of the random values.
        generator: If given, the source of the random values in place of that key.
    """

    method: InitMethod | float
    name: str
    generator: torch.Generator | None = None

    @torch.no_grad()
    def fill(
        self, parameter: torch.Tensor, spec: ShardSpec, context: ParallelContext | None
    ) -> None:
        held, spec = localize(parameter, spec)
        key = initial_key(context, self.name)
        if isinstance(self.method, float):
            held.fill_(self.method)
        elif isinstance(self.method, Normal):
            fill_normal(held, spec, 0.0, self.method.std, self.generator or key)
        elif self.generator is not None:
            raise ArgumentError(
                "An init_method cannot be made to draw from generator=. Pass one of the two."
            )
        elif not held.is_meta:
            full = self._draw_whole(self.method, spec.global_shape, held.dtype, key)
            held.zero_()
            for piece in spec.pieces:
                held[piece.in_local].copy_(full[piece.in_whole])

    def _draw_whole(
        self, method: InitMethod, shape: tuple[int, ...], dtype: torch.dtype, key: int
    ) -> torch.Tensor:
        """Fill the unsharded tensor, so that neither fan-in nor values depend on the layout."""
        unset = torch.nan if dtype.is_floating_point or dtype.is_complex else 0
        full = torch.full(shape, unset, dtype=dtype, device="cpu")
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(key)
            method(full)
        if full.isnan().any():
            raise ArgumentError(
                f"The init_method of {self.name} left some of its values unset. Fill it in place."
            )
        return full
