"""The product of two FP8 matrices: on tensor cores where torch has them, and emulated elsewhere."""

import torch

from parallel_state import _torch_private
from parallel_state._log import log_once

from . import block_products
from .cast import Quantized, emulated_matmul
from .layouts import padded, padded_operands

ALIGNMENT = 16


def has_fp8_cores(device: torch.device) -> bool:
    """Whether `device` multiplies E4M3 and E5M2 matrices natively."""
    return _torch_private.scaled_mm() is not None and block_products.capability(device) >= (8, 9)


def matmul(
    a: Quantized,
    b: Quantized,
    dtype: torch.dtype,
    bias: torch.Tensor | None = None,
    *,
    fast_accum: bool = False,
    out: torch.Tensor | None = None,
) -> torch.Tensor:
    """`a @ b + bias`, summed in float32 and rounded to `dtype`.

    Args:
        fast_accum: Let tensor cores keep the whole sum in their own, narrower accumulators.
        out: A contiguous matrix to write the result into.
    """
    is_empty = not (a.data.numel() and b.data.numel())
    if not is_empty and a.block is None and _is_native(a.data.device):
        product = _per_tensor_matmul(a, b, dtype, bias, fast_accum, out)
    elif not is_empty and a.block is not None and block_products.can_multiply(a, b, dtype):
        product = block_products.block_matmul(a, b, dtype)
        product = product if bias is None else product.add_(bias)
    else:
        product = emulated_matmul(a, b, dtype, bias)
    return product if out is None or out is product else out.copy_(product)


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def _is_native(device: torch.device) -> bool:
    """`has_fp8_cores`, with the fallback logged. The compiler calls it and does not trace it."""
    if not (has_cores := has_fp8_cores(device)):
        log_once(f"FP8 products are emulated on {device}: they need an NVIDIA GPU with FP8 cores.")
    return has_cores


def _per_tensor_matmul(
    a: Quantized,
    b: Quantized,
    dtype: torch.dtype,
    bias: torch.Tensor | None,
    fast_accum: bool,
    out: torch.Tensor | None,
) -> torch.Tensor:
    """`matmul` through `torch._scaled_mm`. Operands are padded after the cast and its amax."""
    left, right = padded_operands(a.data, b.data, ALIGNMENT)
    rows, columns = a.data.shape[0], b.data.shape[1]
    fuses_bias = bias is None or (dtype.itemsize == 2 and not columns % ALIGNMENT)
    is_final = fuses_bias and dtype.itemsize <= 4 and not (rows % ALIGNMENT or columns % ALIGNMENT)
    product = _torch_private.scaled_mm()(  # type: ignore[misc]
        left,
        right,
        a.scale_inv,
        b.scale_inv,
        bias=bias if fuses_bias else None,
        out_dtype=dtype if dtype.itemsize <= 4 else torch.float32,
        use_fast_accum=fast_accum,
        out=out if is_final else None,
    )
    if is_final:
        return product
    product = product[:rows, :columns]
    if bias is not None and not fuses_bias:
        product = product + bias
    return product.to(dtype).contiguous()


def aligned(data: torch.Tensor) -> torch.Tensor:
    """An FP8 matrix in row-major order, padded with zeros to multiples of 16."""
    return padded(data, ALIGNMENT, ALIGNMENT)
