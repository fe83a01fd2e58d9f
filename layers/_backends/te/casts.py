"""Our FP8 matrices and casts as Transformer Engine's objects, which live for one kernel call."""

import math
from collections.abc import Sequence

import torch
import transformer_engine_torch as tex
from transformer_engine.pytorch import Float8Quantizer, Float8TensorStorage
from transformer_engine.pytorch.constants import TE_DType

from fp8._casts import (
    ALIGNMENT,
    CastConfig,
    Quantized,
    Stack,
    aligned,
    amax_of_stack,
    nan_unless_finite,
    scale_for,
)
from parallel_state._waits import all_reduce_max_

from ..vendor import dense

_LARGEST_FINITE_BYTE = {torch.float8_e4m3fn: 0x7E, torch.float8_e5m2: 0x7B}
_SIGN_BIT = 0x80


class DelayedCast:
    """One delayed-scaling cast. Give `quantizer` to a TE kernel, and its results to `finish`."""

    def __init__(self, cast: CastConfig, scale: torch.Tensor) -> None:
        self._cast = cast
        self.quantizer = _quantizer(scale, cast.dtype)

    def finish(self, *results: Float8TensorStorage) -> Quantized:
        """Join the cast parts and record their amax. The scale is NaN if a value was not finite.

        TE saturates an infinity but counts it in the amax. It keeps a NaN but leaves it out of the
        amax.
        """
        cast = self._cast
        data = _joined(results)
        largest = _LARGEST_FINITE_BYTE[cast.dtype]
        has_nan = (data.view(torch.int8).amax() > largest) | (data.amax() > largest + _SIGN_BIT)
        amax = self.quantizer.amax.view(()).masked_fill_(has_nan, math.inf)
        if cast.amax is not None:
            cast.amax.clamp_(min=amax)
        return Quantized(
            data.view(cast.dtype), nan_unless_finite(results[0]._scale_inv.view(()), amax)
        )


def cast_with_own_scale(parts: Stack, cast: CastConfig) -> Quantized:
    """Cast under current scaling. TE's own quantizer would hide the amax, and so an infinity."""
    amax = amax_of_stack(parts)
    if cast.amax is not None:
        cast.amax.clamp_(min=amax)
    all_reduce_max_(amax, cast.group)
    quantizer = _quantizer(scale_for(amax, cast), cast.dtype)
    results = [tex.quantize(dense(part), quantizer) for part in parts]
    return Quantized(
        _joined(results).view(cast.dtype), nan_unless_finite(results[0]._scale_inv.view(()), amax)
    )


def operand(x: Quantized, dtype: torch.dtype, by_rows: bool) -> Float8TensorStorage:
    """`x` as TE's operand, padded with zeros, for a product that sums along rows or columns."""
    data = x.data
    has_transpose = not by_rows and data.stride(0) == 1
    data = dense(aligned((data.t() if has_transpose else data).view(torch.uint8)))
    storage = Float8TensorStorage(
        data=None if has_transpose else data,
        data_transpose=data if has_transpose else None,
        fp8_scale_inv=dense(x.scale_inv.unsqueeze(0)),
        fp8_dtype=TE_DType[x.data.dtype],
        fake_dtype=dtype,
    )
    if not by_rows and not has_transpose:
        storage.update_usage(columnwise_usage=True)  # transposes it, on the GPUs that need that
    return storage


def is_padded(*sizes: int) -> bool:
    """Whether `operand` pads a dimension of any of these sizes."""
    return any(size % ALIGNMENT for size in sizes)


def _joined(results: Sequence[Float8TensorStorage]) -> torch.Tensor:
    """The bytes of a matrix that was cast part by part."""
    parts = [result._data for result in results]
    return parts[0] if len(parts) == 1 else torch.cat(parts)


def _quantizer(scale: torch.Tensor, dtype: torch.dtype) -> Float8Quantizer:
    # The amax is this cast's alone: the layer's slot may hold an earlier microbatch's overflow.
    quantizer = Float8Quantizer(
        scale.view(1), scale.new_zeros(1), TE_DType[dtype], columnwise=False
    )
    quantizer.internal = True  # bare storage, not a tensor subclass
    return quantizer
