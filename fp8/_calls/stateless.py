"""`Fp8Call`: the casts of one forward and backward pass, and those of the stateless recipes."""

from __future__ import annotations

from collections.abc import Callable, Hashable

import torch

from parallel_state import _torch_private

from .._casts import CastConfig, Quantized, Quantizer, Stack, as_stack
from .._delayed import Fp8Meta, Group
from .._monitor import measured
from .._recipes import (
    AnyRecipe,
    Float8BlockScaling,
    Float8CurrentScaling,
    MXFP8BlockScaling,
    gradient_dtype,
)

FORWARD_DTYPE = torch.float8_e4m3fn

Source = Callable[[], torch.Tensor | Stack]


class Fp8Call:
    """The casts of one call of a layer. `product` counts the layer's matrix products from 0.

    For each operand the layer asks for a `CastConfig`, has a kernel cast with it, and hands the
    result to `finish`.
    """

    casts = True

    def __init__(self, meta: Fp8Meta, recipe: AnyRecipe) -> None:
        self.recipe = recipe
        self._meta = meta
        self.is_monitored = meta.monitor is not None

    def input(self, product: int, group: Group) -> CastConfig:
        """How to cast the input. The ranks of `group` gather their shards, so need one scale."""
        return self._stateless("x", FORWARD_DTYPE, group)

    def weight(self, product: int) -> CastConfig:
        return self._stateless("w", FORWARD_DTYPE, None)

    def gradient(
        self, product: int, values: Callable[[], torch.Tensor], group: Group
    ) -> CastConfig:
        """How to cast the output's gradient. `values` gives it, and may have to compute it."""
        return self._stateless("grad", gradient_dtype(self.recipe), group)

    def gradient_format(self) -> CastConfig:
        """The gradients' type and blocks, without any scale."""
        block = self.block_of("grad")
        microscaling = isinstance(self.recipe, MXFP8BlockScaling)
        return CastConfig(gradient_dtype(self.recipe), block=block, microscaling=microscaling)

    def block_of(self, role: str) -> tuple[int, int] | None:
        """The values of "x", "w" or "grad" that share a scale, or None if all of them do."""
        recipe = self.recipe
        if isinstance(recipe, Float8BlockScaling):
            return 128 if getattr(recipe, f"{role}_block_scaling_dim") == 2 else 1, 128
        if isinstance(recipe, MXFP8BlockScaling):
            return 32 if role == "w" and recipe.enable_2d_quantization else 1, 32
        return None

    def finish(
        self, product: int, operand: str, cast: CastConfig, result: Quantized, source: Source
    ) -> Quantized:
        """Take a kernel's cast of the "input", "weight" or "gradient", and return the operand.

        Args:
            source: Gives the values before the cast. Only a monitor asks, as a fused kernel never
                stored them.
        """
        if not self.is_monitored:
            return result
        return measured(self._meta, product, operand, as_stack(source()), cast, result)

    def cast_weight(
        self, product: int, weight: Stack, columnwise: bool, quantize: Quantizer
    ) -> Quantized:
        """The weight in FP8, from the layer's cache or else from `quantize`."""
        cast = self.weight(product)
        cast.columnwise = columnwise
        # A compiled graph would own the cached memory, and a selective checkpoint needs its first
        # run and its recomputation to run the same operations.
        bypass = torch.compiler.is_compiling() or _torch_private.in_selective_checkpoint()
        cache = None if bypass else self._meta.weight_cache
        if cache is None or (scales := self._weight_scales()) is None:
            result = quantize(weight, cast)
        else:
            result = cache.cast(product, weight, cast, scales, quantize)
        return self.finish(product, "weight", cast, result, lambda: weight)

    def observe(self, product: int, x: torch.Tensor, weight: Stack) -> None:
        """Record the amaxes of operands that are not cast, as in calibration."""

    def replayed(self) -> Fp8Call:
        """The casts for an activation recomputation of this call, which record nothing again."""
        return self

    def _weight_scales(self) -> Hashable | None:
        """A cache key that changes with the weights' scales, or None if every call has its own."""
        return self.recipe

    def _stateless(self, role: str, dtype: torch.dtype, group: Group) -> CastConfig:
        recipe = self.recipe
        if isinstance(recipe, Float8CurrentScaling):
            return CastConfig(dtype, None, None, group, None, recipe.use_power_2_scales)
        is_mx = isinstance(recipe, MXFP8BlockScaling)
        power_of_two = isinstance(recipe, Float8BlockScaling) and not recipe.use_f32_scales
        return CastConfig(dtype, None, None, None, self.block_of(role), power_of_two, is_mx)
