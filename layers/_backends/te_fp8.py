"""Our FP8 matrices and casts in Transformer Engine's terms. Its objects live for one kernel call."""

import math
from typing import Any

import torch
import torch.distributed as dist
import transformer_engine_torch as tex
from transformer_engine.pytorch import Float8Quantizer, Float8TensorStorage
from transformer_engine.pytorch.constants import TE_DType

from fp8._cast import Quantized, Quantizer, amax_of, scale_for
from fp8._matmul import ALIGNMENT, aligned

from .vendor import dense

_LARGEST_FINITE_BYTE = {torch.float8_e4m3fn: 0x7E, torch.float8_e5m2: 0x7B}
_SIGN_BIT = 0x80


class DelayedCast:
    """One cast with a known scale. Give `quantizer` to a kernel, and the kernel's result to `finish`."""

    def __init__(self, cast: Quantizer) -> None:
        self._cast, self.quantizer = cast, _quantizer(cast.scale, cast.dtype)

    def finish(self, result: Any) -> Quantized:
        """Record the amax, and spoil the scale if the values were not finite.

        TE saturates an infinity but counts it in the amax. It keeps a NaN but leaves it out of the amax.
        """
        cast, data = self._cast, result._data
        largest = _LARGEST_FINITE_BYTE[cast.dtype]
        has_nan = (data.view(torch.int8).amax() > largest) | (data.amax() > largest + _SIGN_BIT)
        amax = self.quantizer.amax.view(()).masked_fill_(has_nan, math.inf)
        if cast.amax is not None:
            cast.amax.clamp_(min=amax)
        return Quantized(data.view(cast.dtype), result._scale_inv.view(()) + amax * 0)


def cast_with_own_scale(x: torch.Tensor, cast: Quantizer) -> Quantized:
    """Current scaling. TE's quantiser for it keeps its amax to itself, so an infinity would saturate unseen."""
    amax = amax_of(x)
    if cast.group is not None:
        dist.all_reduce(amax, dist.ReduceOp.MAX, cast.group)
    result = tex.quantize(x, _quantizer(scale_for(amax, cast), cast.dtype))
    return Quantized(result._data.view(cast.dtype), result._scale_inv.view(()) + amax * 0)


def operand(x: Quantized, dtype: torch.dtype, by_rows: bool) -> Any:
    """`x`, padded with zeros, for a product that sums along each of its rows or else each of its columns."""
    storage = Float8TensorStorage(
        data=dense(aligned(x.data).view(torch.uint8)),
        fp8_scale_inv=dense(x.scale_inv.view(1)),
        fp8_dtype=TE_DType[x.data.dtype],
        fake_dtype=dtype,
    )
    if not by_rows:
        storage.update_usage(columnwise_usage=True)  # transposes it, on the GPUs that need that
    return storage


def is_padded(*sizes: int) -> bool:
    """Whether `operand` enlarges any of these."""
    return any(size % ALIGNMENT for size in sizes)


def _quantizer(scale: Any, dtype: torch.dtype) -> Any:
    # The amax is this cast's alone: the layer's slot may hold an earlier microbatch's overflow.
    quantizer = Float8Quantizer(scale.view(1), scale.new_zeros(1), TE_DType[dtype], columnwise=False)
    quantizer.internal = True  # bare storage, not a tensor subclass
    return quantizer
