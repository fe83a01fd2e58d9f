"""Conversions between floating-point formats that give torch's bits on every device.

Triton's interpreter rounds wrongly to bfloat16 and FP8. Before Hopper, a GPU has no FP8 conversion,
or one that rounds twice. There these functions use integer arithmetic.
"""

import torch
import triton
import triton.language as tl

from .launching import IS_INTERPRETED

TYPES = {torch.float32: tl.float32, torch.float16: tl.float16, torch.bfloat16: tl.bfloat16}

INFINITY_BITS = tl.constexpr(0x7F800000)
_HAS_BFLOAT16 = tl.constexpr(not IS_INTERPRETED)

# A GPU converts values in pairs. If a pair both joins another in a word and is used by itself, as
# when a tile is stored in two layouts, ptxas 12.8 and 12.9 may read it before it is written
# (triton-lang/triton#11111). Here, unlike with `x.to`, a pair has no use but to go into a word.
_FOUR_TO_FP8 = """{
    .reg .b16 low, high;
    .reg .b32 wide_low, wide_high;
    cvt.rn.satfinite.FORMATx2.f32 low, $2, $1;
    cvt.rn.satfinite.FORMATx2.f32 high, $4, $3;
    cvt.u32.u16 wide_low, low;
    cvt.u32.u16 wide_high, high;
    prmt.b32 $0, wide_low, wide_high, 0x5410;
}"""
_FOUR_TO_E4M3 = tl.constexpr(_FOUR_TO_FP8.replace("FORMAT", "e4m3"))
_FOUR_TO_E5M2 = tl.constexpr(_FOUR_TO_FP8.replace("FORMAT", "e5m2"))


@triton.jit
def widen(x):
    """`x` as float32."""
    if x.dtype == tl.bfloat16:
        return (x.to(tl.uint16, bitcast=True).to(tl.uint32) << 16).to(tl.float32, bitcast=True)
    else:
        return x.to(tl.float32)


@triton.jit
def narrow(x, DTYPE: tl.constexpr):
    """The float32 `x` as `DTYPE`, rounded to nearest even."""
    if DTYPE == tl.bfloat16 and not _HAS_BFLOAT16:  # noqa: SIM300
        bits = _round_off(x.to(tl.uint32, bitcast=True), 16)
        return tl.where(x != x, 0x7FC0, bits).to(tl.uint16).to(tl.bfloat16, bitcast=True)
    else:
        return x.to(DTYPE)


@triton.jit
def rounded(x, DTYPE: tl.constexpr):
    """The float32 `x`, as it would be after a trip through memory in `DTYPE`."""
    return widen(narrow(x, DTYPE))


@triton.jit
def load(pointers, mask):
    """Load values as float32, with zeros outside the mask."""
    return widen(tl.load(pointers, mask, other=0.0))


@triton.jit
def per_row(vector, row, rows):
    """`vector[row]` for a column of row numbers. The load is flat, so each value is read once."""
    flat = tl.reshape(row, (row.shape[0],))
    return tl.load(vector + flat, flat < rows, other=0)[:, None]


@triton.jit
def store(pointers, x, mask):
    tl.store(pointers, narrow(x, pointers.dtype.element_ty), mask)


@triton.jit
def magnitude_bits(x):
    """The magnitudes as integers of the same order, NaN highest. A float maximum drops a NaN."""
    return x.to(tl.int32, bitcast=True) & 0x7FFFFFFF


@triton.jit
def to_fp8(x, E5M2: tl.constexpr, NATIVE: tl.constexpr):
    """The bytes of the float32 `x` in E4M3 or E5M2. An infinity saturates, and a NaN stays one."""
    if NATIVE:
        ASSEMBLY: tl.constexpr = _FOUR_TO_E5M2 if E5M2 else _FOUR_TO_E4M3
        return tl.inline_asm_elementwise(ASSEMBLY, "=r,r,r,r,r", [x], tl.uint8, True, pack=4)
    elif E5M2:
        return _fp8_bytes(x, MANTISSA=2, BIAS=15, LARGEST=57344.0)
    else:
        return _fp8_bytes(x, MANTISSA=3, BIAS=7, LARGEST=448.0)


@triton.jit
def _fp8_bytes(x, MANTISSA: tl.constexpr, BIAS: tl.constexpr, LARGEST: tl.constexpr):
    DROPPED: tl.constexpr = 23 - MANTISSA
    size = tl.minimum(tl.abs(x), LARGEST)
    normal = _round_off(size.to(tl.uint32, bitcast=True), DROPPED) - ((127 - BIAS) << MANTISSA)
    # In a sum this large, float32's last bit is worth the smallest subnormal, so the addition does
    # the rounding.
    subnormal = (size + 2.0 ** (DROPPED + 1 - BIAS)).to(tl.uint32, bitcast=True) & 0xFF
    code = tl.where(size < 2.0 ** (1 - BIAS), subnormal, normal)
    sign = (x.to(tl.uint32, bitcast=True) >> 24) & 0x80
    return (tl.where(x != x, 0x7F, code) | sign).to(tl.uint8)


@triton.jit
def _round_off(bits, COUNT: tl.constexpr):
    """Drop the last `COUNT` bits, rounding to nearest even."""
    return (bits + ((1 << (COUNT - 1)) - 1) + ((bits >> COUNT) & 1)) >> COUNT
