"""From an amax to a scale, as `fp8._casts` does it. Amaxes come as the bits of a float32."""

import triton
import triton.language as tl

from .conversions import INFINITY_BITS

_FLOAT32_MAX = tl.constexpr(3.4028234663852886e38)
_NAN_BITS = tl.constexpr(0x7FC00000)
_HALF_SMALLEST_BITS = tl.constexpr(0x400000)  # 2**-127, which is subnormal
_E8M0_NAN = tl.constexpr(255)


@triton.jit
def float_scale(amax_bits, E5M2: tl.constexpr, POWER_OF_TWO: tl.constexpr):
    """The scale from the amax to the format's largest value, and its inverse, NaN on overflow."""
    if POWER_OF_TWO:  # division would take much of a block cast's time
        biased = _inverse_exponent(amax_bits, E5M2)
        scale = _power_of_two(254 - biased)
        inverse = tl.maximum(biased << 23, _HALF_SMALLEST_BITS).to(tl.float32, bitcast=True)
    else:
        LARGEST: tl.constexpr = 57344.0 if E5M2 else 448.0
        scale = tl.minimum(tl.div_rn(LARGEST, amax_bits.to(tl.float32, bitcast=True)), _FLOAT32_MAX)
        inverse = tl.div_rn(1.0, scale)
    is_finite = amax_bits < INFINITY_BITS
    scale = tl.where((amax_bits > 0) & is_finite, scale, 1.0)
    return scale, tl.where(is_finite, tl.where(amax_bits > 0, inverse, 1.0), nan())


@triton.jit
def exponent_scale(amax_bits, E5M2: tl.constexpr):
    """MXFP8's scale, and its inverse as a one-byte exponent."""
    biased = _inverse_exponent(amax_bits, E5M2)
    inverse = tl.where(amax_bits < INFINITY_BITS, biased, _E8M0_NAN).to(tl.uint8)
    return _power_of_two(254 - biased), inverse


@triton.jit
def _inverse_exponent(amax_bits, E5M2: tl.constexpr):
    """The biased exponent of the least power of two that divides the amax into the format."""
    # Both formats end at 1.75 times a power of two, so a mantissa above 1.75 carries into the
    # exponent.
    TOP_EXPONENT: tl.constexpr = 15 if E5M2 else 8
    rounded_up = (tl.minimum(amax_bits, INFINITY_BITS) + 0x1FFFFF) >> 23
    return tl.maximum(rounded_up - TOP_EXPONENT, 0)


@triton.jit
def _power_of_two(biased_exponent):
    return (biased_exponent << 23).to(tl.float32, bitcast=True)


@triton.jit
def nan():
    return tl.full((), _NAN_BITS, tl.int32).to(tl.float32, bitcast=True)
