"""Casts and products, against ml_dtypes and loops in NumPy."""

import dataclasses
import math

import ml_dtypes
import numpy as np
import pytest
import torch

import fp8
import layers
import parallel_state as ps
from fp8._casts.cast import CastConfig, Quantized, dequantize, quantize
from tests.fp8_tests.common import DELAYED, RECIPES, assert_equal, draw, history, train_once

TYPES = {torch.float8_e4m3fn: ml_dtypes.float8_e4m3fn, torch.float8_e5m2: ml_dtypes.float8_e5m2}
E4M3, E5M2 = TYPES.values()


@pytest.mark.parametrize("dtype", TYPES, ids=str)
def test_every_bf16_value_casts_as_in_ml_dtypes(dtype):
    values = torch.arange(-(2**15), 2**15, dtype=torch.int16).view(torch.bfloat16)
    values, top = values[values.isfinite()], float(ml_dtypes.finfo(TYPES[dtype]).max)
    expected = values.float().numpy().clip(-top, top).astype(TYPES[dtype])
    found = quantize(values[None], CastConfig(dtype, scale=torch.tensor(1.0)))
    assert np.array_equal(found.data.view(torch.uint8).numpy()[0], expected.view(np.uint8))
    assert np.array_equal(dequantize(found).numpy()[0], expected.astype(np.float32))


@pytest.mark.parametrize("dtype", TYPES, ids=str)
def test_every_byte_widens_as_in_ml_dtypes(dtype):
    every = torch.arange(256, dtype=torch.uint8)[None]
    found = dequantize(Quantized(every.view(dtype), torch.tensor(1.0)))
    assert np.array_equal(
        found.numpy(), every.numpy().view(TYPES[dtype]).astype(np.float32), equal_nan=True
    )


def round_trip(x, kind, block, rule):
    """`x` after a cast with one scale for each block, a block at a time."""
    top, result = np.float32(ml_dtypes.finfo(kind).max), np.empty_like(x)
    for row in range(0, x.shape[0], block[0]):
        for column in range(0, x.shape[1], block[1]):
            where = np.s_[row : row + block[0], column : column + block[1]]
            amax = np.abs(x[where]).max()
            scale = top / amax if amax else np.float32(1)
            if rule == "floor":
                scale = np.float32(2.0 ** math.floor(math.log2(scale)))
            elif rule == "mx" and amax:
                scale = np.float32(2.0 ** -math.ceil(math.log2(amax / top)))
            result[where] = (x[where] * scale).clip(-top, top).astype(kind).astype(np.float32) * (
                1 / scale
            )
    return result.astype(np.float64)


WHOLE, HYBRID = (999, 999), fp8.Format.HYBRID
# A recipe, its gradients' type, its scale rule, and the blocks of inputs, weights and gradients.
REFERENCES = [
    (fp8.Float8CurrentScaling(), E5M2, "exact", WHOLE, WHOLE, WHOLE),
    (fp8.Float8CurrentScaling(True, fp8.Format.E4M3), E4M3, "floor", WHOLE, WHOLE, WHOLE),
    (fp8.Float8BlockScaling(), E4M3, "floor", (1, 128), (128, 128), (1, 128)),
    (fp8.Float8BlockScaling(True, HYBRID, 2, 1, 1), E5M2, "exact", (128, 128), (1, 128), (1, 128)),
    (fp8.MXFP8BlockScaling(), E4M3, "mx", (1, 32), (1, 32), (1, 32)),
    (fp8.MXFP8BlockScaling(0, HYBRID, True), E5M2, "mx", (1, 32), (32, 32), (1, 32)),
]


@pytest.mark.parametrize(
    ("recipe", "grad_kind", "rule", "x_block", "w_block", "g_block"), REFERENCES
)
def test_all_three_products_equal_the_reference(recipe, grad_kind, rule, x_block, w_block, g_block):
    layer = layers.Linear(200, 136, bias=False)
    x, grad = draw(150, 200) * draw(150, 1, seed=1).mul(2).exp(), draw(150, 136, seed=2) * 1e-4
    x[3], x[4, :32] = 0, 448  # a block of zeros, and one that just fits
    with fp8.autocast(recipe=recipe):
        y = layer(x.requires_grad_())
    y.backward(grad)

    # Each is (matrix, type, block), and the sum runs over the columns of both.
    def product(left, right):
        a, b = (
            round_trip(matrix.detach().numpy(), kind, block, rule)
            for matrix, kind, block in (left, right)
        )
        return torch.from_numpy(a @ b.T)

    w = layer.weight
    for found, expected in [
        (y, product((x, E4M3, x_block), (w, E4M3, w_block))),
        (x.grad, product((grad, grad_kind, g_block), (w.T, E4M3, w_block))),
        (w.grad, product((grad.T, grad_kind, g_block), (x.T, E4M3, x_block))),
    ]:
        assert ((found - expected).norm(dim=1) <= 2e-6 * expected.norm(dim=1)).all()


@pytest.mark.parametrize("name", RECIPES)
def test_no_tokens_give_zero_gradients_and_leave_the_history(name):
    layer = layers.LayerNormMLP(16, 32)
    y = train_once(layer, torch.empty(0, 2, 16, requires_grad=True), RECIPES[name])
    assert y.shape == (0, 2, 16)
    assert not any(parameter.grad.any() for parameter in layer.parameters())
    assert name != "delayed" or not history(layer).any()


@pytest.mark.parametrize("name", RECIPES)
def test_backward_keeps_one_byte_tensors(name):
    layer, saved = layers.Linear(256, 256), []
    with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t) or t, lambda t: t):
        train_once(layer, draw(512, 256).requires_grad_(), RECIPES[name])
    # The last is the loss's own.
    large = [tensor for tensor in saved[:-1] if tensor.numel() >= 256 * 256]
    assert [tensor.dtype.itemsize for tensor in large] == [1, 1]


@pytest.mark.parametrize("bad", [math.nan, math.inf, -math.inf])
@pytest.mark.parametrize("name", RECIPES)
def test_a_value_that_is_not_finite_stays_visible(name, bad):
    x = draw(4, 16)
    x[2, 3] = bad
    with fp8.autocast(recipe=RECIPES[name]):
        assert not layers.Linear(16, 16)(x)[2].isfinite().any()


@pytest.mark.parametrize("name", RECIPES)
def test_tiny_values_and_torch_autocast_are_harmless(name):
    layer = layers.Linear(16, 16)
    for size in (0.0, 1e-40, 1.0):
        assert train_once(layer, draw(4, 16) * size, RECIPES[name]).isfinite().all()
    with torch.no_grad(), fp8.autocast(recipe=RECIPES[name]):
        expected = layer(draw(4, 16).bfloat16().float()).bfloat16()
        with torch.autocast("cpu", torch.bfloat16):
            assert_equal(layer(draw(4, 16).bfloat16()), expected)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: fp8.DelayedScaling(fp8_format=fp8.Format.E5M2), "Use Format.HYBRID"),
        (lambda: fp8.DelayedScaling(amax_history_len=0), "amax_history_len=0"),
        (lambda: fp8.DelayedScaling(amax_compute_algo="most-recent"), "Did you mean 'most_recent'"),
        (lambda: fp8.DelayedScaling(margin=-1), "margin=-1"),
        (lambda: fp8.DelayedScaling(scaling_factor_compute_algo="max"), "not callable"),
        (lambda: fp8.Float8CurrentScaling(fp8_dpa=True), "fp8_dpa=True is not implemented"),
        (lambda: fp8.Float8BlockScaling(x_block_scaling_dim=2), "tiles on both sides"),
        (lambda: fp8.MXFP8BlockScaling(margin=1), "margin=1"),
        (lambda: fp8.autocast(recipe=fp8.DelayedScaling).__enter__(), "Pass an instance"),
        (lambda: fp8.autocast(DELAYED).__enter__(), "recipe="),
        (
            lambda: fp8.autocast(False, True, RECIPES["current"]).__enter__(),
            "no state to calibrate",
        ),
        (lambda: fp8.Fp8Manager(layers.Linear(4, 4), RECIPES["block"]), "no state to manage"),
    ],
)
def test_recipes_are_validated(make, message):
    with pytest.raises(ps.ArgumentError, match=message):
        make()


def test_recipes_are_frozen():
    with pytest.raises(dataclasses.FrozenInstanceError):
        DELAYED.margin = 1
