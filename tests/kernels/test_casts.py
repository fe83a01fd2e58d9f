"""The cast kernel against the torch back end, to the bit."""

import math

import pytest
import torch

from fp8._casts.cast import CastConfig, Quantized, dequantize
from layers._backends.triton import kernels

from .common import (
    BF16,
    CASTS,
    E4M3,
    E5M2,
    FP16,
    FP32,
    ONE_OF_EACH,
    TORCH,
    assert_same_bits,
    assert_same_cast,
    draw,
    on_each_device,
    quantizer,
)


def check(x, name, dtype=E4M3, columnwise=True):
    parts = x if isinstance(x, tuple) else (x,)
    ours, theirs = (
        quantizer(name, parts[0].device, dtype, columnwise),
        quantizer(name, "cpu", dtype, columnwise),
    )
    found = kernels.quantize(x, ours)
    assert (found.columnwise is not None) == columnwise
    assert_same_cast(found, TORCH.quantize(torch.cat(parts).cpu(), theirs))
    if ours.amax is not None:
        assert_same_bits(ours.amax._base, theirs.amax._base)
    return found


def of_many_sizes(rows, columns, dtype, device):
    """Rows and columns differ by orders of magnitude, so that a scale in the wrong place shows."""
    sizes = draw(rows, 1, seed=1).mul(2).exp() * draw(columns, seed=2).mul(1.5).exp()
    return (draw(rows, columns) * sizes).clamp(-6e4, 6e4).to(device, dtype)


@on_each_device
@pytest.mark.parametrize("source", [BF16, FP16], ids=str)
@pytest.mark.parametrize("dtype", [E4M3, E5M2], ids=str)
def test_every_16_bit_value_is_converted_as_torch_converts_it(device, source, dtype):
    x = torch.arange(-(2**15), 2**15).to(torch.int16).view(source).view(256, 256)
    found = kernels.quantize(x.to(device), CastConfig(dtype, torch.ones((), device=device)))
    limit = torch.finfo(dtype).max
    assert_same_bits(found.data, x.float().clamp(-limit, limit).to(dtype))


@on_each_device
@pytest.mark.parametrize("dtype", [E4M3, E5M2], ids=str)
def test_float32_is_rounded_once(device, dtype):
    values = torch.arange(128).to(torch.uint8).view(dtype).float()
    values = values[values.isfinite()]
    ties = (values[1:] + values[:-1]) / 2
    x = torch.stack([ties, ties.nextafter(values[1:]), ties.nextafter(values[:-1])])
    x = torch.cat([x, -x])
    found = kernels.quantize(x.to(device), CastConfig(dtype, torch.ones((), device=device)))
    assert_same_bits(found.data, x.to(dtype))


@on_each_device
@pytest.mark.parametrize("name", CASTS)
@pytest.mark.parametrize(
    ("shape", "source", "dtype"),
    [((144, 272), BF16, E4M3), ((131, 257), FP32, E5M2), ((1, 1), FP16, E4M3)],
    ids=["aligned", "odd", "one"],
)
def test_each_recipe_gives_torchs_bytes_scales_and_amax(device, name, shape, source, dtype):
    check(of_many_sizes(*shape, source, device), name, dtype)


@on_each_device
@pytest.mark.parametrize("name", ONE_OF_EACH)
def test_views_and_stacks_are_cast_as_their_copies_are(device, name):
    x = of_many_sizes(80, 144, BF16, device)
    check(x.t(), name, columnwise=False)
    check(x[::2, 3:35], name)
    check(x[:1].expand(16, -1), name)
    check(x.flatten()[1:257].view(16, 16), name)  # dense, but not aligned
    check((x[:70], x[70:71] * 9, x[71:]), name)


@on_each_device
@pytest.mark.parametrize("name", CASTS)
@pytest.mark.parametrize("size", [0.0, 1e-44, 1e-37, 3e37])
def test_scales_at_the_ends_of_float32(device, name, size):
    check(draw(32, 48, device=device) * size, name)


@on_each_device
def test_mxfp8_changes_exponent_exactly_where_a_value_would_saturate(device):
    edges = torch.tensor([448.0, 57344.0, 1.0, 2.0**-119 * 1.75])
    x = torch.cat([edges, edges.nextafter(edges * 2), edges.nextafter(edges / 2)])[:, None].repeat(
        1, 32
    )
    for dtype in (E4M3, E5M2):
        check(x.to(device), "1 x 32", dtype)


@on_each_device
@pytest.mark.parametrize("name", CASTS)
@pytest.mark.parametrize("bad", [math.nan, math.inf, -math.inf])
def test_an_overflow_stays_visible(device, name, bad):
    x = draw(144, 272, dtype=BF16, device=device)
    x[70, 200] = bad
    found = check(x, name)
    assert dequantize(found)[70, 200].isnan() and dequantize(found.columnwise)[70, 200].isnan()


@on_each_device
@pytest.mark.parametrize("shape", [(144, 272), (131, 7), (1, 1)], ids=str)
def test_bytes_are_transposed(device, shape):
    x = Quantized(draw(*shape).to(E5M2).to(device), torch.ones((), device=device))
    found = kernels.column_major(x)
    assert found.data.stride(0) == 1 and found.scale_inv is x.scale_inv
    assert_same_bits(found.data, x.data)
