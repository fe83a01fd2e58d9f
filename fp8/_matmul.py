"""The product of two FP8 matrices: on tensor cores where torch has them, and emulated elsewhere."""

import torch
import torch.nn.functional as F

from parallel_state import _torch_private
from parallel_state._errors import ArgumentError

from ._cast import Quantized, dequantize

ALIGNMENT = 16


def has_fp8_cores(device: torch.device) -> bool:
    """Whether `device` multiplies E4M3 and E5M2 matrices natively. AMD's FP8 types are different ones."""
    if device.type != "cuda" or torch.version.hip is not None or _torch_private.scaled_mm() is None:
        return False
    properties = torch.cuda.get_device_properties(device)
    return (properties.major, properties.minor) >= (8, 9)


def matmul(a: Quantized, b: Quantized, dtype: torch.dtype, bias: torch.Tensor | None = None) -> torch.Tensor:
    """`a @ b + bias`, summed in float32 and rounded to `dtype`."""
    if a.block is None and b.block is None and a.data.numel() and has_fp8_cores(a.data.device):
        return native_matmul(a, b, dtype, bias)
    left, right = dequantize(a), dequantize(b)
    return (left @ right if bias is None else torch.addmm(bias.float(), left, right)).to(dtype)


def native_matmul(a: Quantized, b: Quantized, dtype: torch.dtype, bias: torch.Tensor | None) -> torch.Tensor:
    """`matmul` through `torch._scaled_mm`. The operands are padded after their cast, so amaxes never see it."""
    rows, columns = a.shape[0], b.shape[1]
    left, right = aligned(a.data), aligned(b.data.t()).t()
    check_cuda_rules(left, right)
    fuse_bias = bias is not None and dtype.itemsize == 2 and right.shape[1] == columns
    product = _torch_private.scaled_mm()(  # type: ignore[misc]
        left,
        right,
        a.scale_inv,
        b.scale_inv,
        bias=bias if fuse_bias else None,
        out_dtype=dtype if dtype.itemsize <= 4 else torch.float32,
    )[:rows, :columns]
    return (product if fuse_bias or bias is None else product + bias).to(dtype).contiguous()


def aligned(data: torch.Tensor) -> torch.Tensor:
    """An FP8 matrix in row-major order, padded with zeros to multiples of 16."""
    raw = data.view(torch.uint8)
    if raw.shape[0] % ALIGNMENT or raw.shape[1] % ALIGNMENT:
        raw = F.pad(raw, (0, -raw.shape[1] % ALIGNMENT, 0, -raw.shape[0] % ALIGNMENT))
    return raw.contiguous().view(data.dtype)


def check_cuda_rules(left: torch.Tensor, right: torch.Tensor) -> None:
    """What cuBLASLt demands. Torch's CPU kernel demands none of it, so tests there need these to fail."""
    rules = {
        "the left operand must be row-major": left.is_contiguous(),
        "the right operand must be column-major": right.t().is_contiguous(),
        f"the right operand's sizes must be multiples of {ALIGNMENT}": not any(n % ALIGNMENT for n in right.shape),
        "at most one operand may be E5M2": not left.dtype == right.dtype == torch.float8_e5m2,
    }
    for rule, holds in rules.items():
        if not holds:
            raise ArgumentError(f"Cannot multiply FP8 {tuple(left.shape)} by {tuple(right.shape)}: {rule}.")
