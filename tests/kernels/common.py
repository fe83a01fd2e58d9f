import math
import re

import pytest
import torch

from fp8._casts.cast import CastConfig
from layers._backends.native import Backend
from tests.fp8_tests.common import RECIPES as FP8_RECIPES

TORCH = Backend()
E4M3, E5M2 = torch.float8_e4m3fn, torch.float8_e5m2
FP32, BF16, FP16 = torch.float32, torch.bfloat16, torch.float16
# The largest relative L2 error from torch's result in the same dtype.
TOLERANCE = {FP32: 2e-6, FP16: 1e-3, BF16: 8e-3}
# Each recipe's casts.
CASTS = {
    "current": {},
    "power of two": {"power_of_two": True},
    "delayed": {"scale": 150.0},
    "1 x 128": {"block": (1, 128), "power_of_two": True},
    "128 x 128": {"block": (128, 128)},
    "1 x 32": {"block": (1, 32), "microscaling": True},
    "32 x 32": {"block": (32, 32), "microscaling": True},
}
ONE_OF_EACH = ["current", "delayed", "1 x 128", "1 x 32"]
RECIPES = {"off": None, **FP8_RECIPES}

# A process either interprets kernels or compiles them.
interpreted = pytest.mark.skipif(torch.cuda.is_available(), reason="needs Triton's interpreter")
on_each_device = pytest.mark.parametrize(
    "device", [pytest.param("cpu", marks=interpreted), pytest.param("cuda", marks=pytest.mark.gpu)]
)


def draw(*shape, dtype=FP32, device="cpu", seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed)).to(device, dtype)


def quantizer(name, device, dtype=E4M3, columnwise=True):
    cast = CastConfig(dtype, columnwise=columnwise, **CASTS[name])
    if cast.scale is not None:  # as in a layer, these are neither aligned nor alone
        cast.scale = torch.full((3,), cast.scale, device=device)[1]
        cast.amax = torch.full((3,), 0.25, device=device)[1]
    return cast


def assert_same_bits(found, expected):
    """Any NaN equals any other."""
    assert (found.shape, found.dtype) == (expected.shape, expected.dtype)
    found, expected = (
        x.detach().cpu().float().nan_to_num(12345.0, math.inf, -math.inf) for x in (found, expected)
    )
    assert torch.equal(found.view(torch.int32), expected.view(torch.int32))


def assert_same_cast(found, expected):
    """The same scales, and the same bytes wherever an overflow has not spoiled the scale."""
    pairs = [(found, expected)]
    if found.columnwise is not None:
        assert found.columnwise.data.stride(0) == 1
        pairs.append((found.columnwise, expected.columnwise or expected))
    for ours, theirs in pairs:
        assert ours.block == theirs.block
        assert_same_bits(ours.plain_scale_inv(), theirs.plain_scale_inv())
        counts = torch.ones(theirs.shape, dtype=torch.bool)
        if theirs.block is not None:
            counts = theirs.float_scale_inv().cpu().isfinite()
            for dim, size in enumerate(theirs.block):
                counts = counts.repeat_interleave(size, dim).narrow(dim, 0, theirs.shape[dim])
        assert ours.data.dtype == theirs.data.dtype
        assert_same_bits(ours.data.cpu().float()[counts], theirs.data.cpu().float()[counts])


def reuses_fp8_pairs(ptx):
    """Whether a converted pair joins another in a word and has a further use.

    Ptxas 12.8 and 12.9 may then read it before it is written.
    """
    for pair in set(re.findall(r"cvt\.rn\.satfinite\S+\s+(%\w+),", ptx)):
        _, *uses = re.findall(rf"^\s*(\S+).*{pair}\b", ptx, re.MULTILINE)
        if "mov.b32" in uses and len(uses) > 1:
            return True
    return False


def assert_near(found, expected, tolerance):
    assert found.shape == expected.shape
    found, expected = found.detach().cpu().double(), expected.detach().cpu().double()
    assert (found - expected).norm() <= tolerance * expected.norm()
