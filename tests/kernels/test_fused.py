"""The other kernels against the torch back end: masks and casts to the bit, the rest closely."""

import math

import pytest
import torch
import torch.nn.functional as F

import layers
from fp8._casts.cast import dequantize
from layers._backends.interface import ACTIVATIONS, GATED, Norm, NormInputs, RowDropout, Slots
from layers._backends.triton import kernels
from parallel_state.rng._dropout import Mask
from tests.vendors.compare import assert_same, step

from .common import (
    BF16,
    E5M2,
    FP16,
    FP32,
    ONE_OF_EACH,
    TOLERANCE,
    TORCH,
    assert_near,
    assert_same_bits,
    assert_same_cast,
    draw,
    on_each_device,
    quantizer,
)


def check_fused_cast(compute, name, device, dtype=torch.float8_e4m3fn):
    """`compute(cast)` is exactly torch's cast of `compute(None)`."""
    ours, theirs = quantizer(name, device, dtype), quantizer(name, "cpu", dtype)
    assert_same_cast(compute(ours), TORCH.quantize(compute(None).cpu(), theirs))
    assert ours.amax is None or ours.amax.cpu() == theirs.amax


def norm_arguments(shape, dtype, has_beta, zero_centered, device):
    x = (draw(*shape) * 3 + 5).to(device, dtype)
    gamma, beta = (draw(shape[1], dtype=dtype, device=device, seed=seed) for seed in (1, 2))
    return NormInputs(x, gamma, beta if has_beta else None, Norm(1e-3, zero_centered))


@on_each_device
@pytest.mark.parametrize("has_beta", [True, False], ids=["LayerNorm", "RMSNorm"])
@pytest.mark.parametrize(
    ("shape", "dtype", "result", "zero_centered"),
    [
        ((80, 144), BF16, BF16, True),
        ((67, 7), FP16, FP16, False),
        ((3, 4500), FP32, FP32, False),
        ((1, 48), FP32, BF16, True),
    ],
    ids=["aligned", "narrow", "wide", "autocast"],
)
def test_norms_and_their_gradients(device, has_beta, shape, dtype, result, zero_centered):
    arguments = norm_arguments(shape, dtype, has_beta, zero_centered, device)
    grad = draw(*shape, dtype=result, device=device, seed=3)
    y, mean, rstd = kernels.norm(arguments, result, None)
    grads = kernels.norm_backward(grad, arguments, mean, rstd)

    wide = [None if x is None else x.cpu().double() for x in arguments[:3]]
    wide = NormInputs(*wide, arguments.norm)
    expected, *statistics = TORCH.norm(wide, torch.float64, None)
    expected_grads = TORCH.norm_backward(grad.cpu().double(), wide, *statistics)
    assert (y.dtype, grads[0].dtype) == (result, dtype)
    assert_near(y, expected, TOLERANCE[result])
    for ours, theirs in zip((mean, rstd, *grads), (*statistics, *expected_grads), strict=True):
        assert (ours is None) == (theirs is None)
        if ours is not None:
            assert_near(ours, theirs, TOLERANCE[ours.dtype])


@on_each_device
@pytest.mark.parametrize("name", ONE_OF_EACH)
def test_a_norm_writes_fp8(device, name):
    x, *others = norm_arguments((131, 290), BF16, True, False, device)
    others[:2] = (vector[::2] for vector in others[:2])
    strided = NormInputs(x[:, ::2], *others)
    check_fused_cast(lambda cast: kernels.norm(strided, BF16, cast)[0], name, device)


@on_each_device
@pytest.mark.parametrize("kind", ACTIVATIONS)
@pytest.mark.parametrize(
    ("shape", "dtype"), [((48, 144), BF16), ((33, 131), FP32), ((1, 1), FP16)], ids=str
)
def test_activations_and_their_gradients(device, kind, shape, dtype):
    x = (draw(shape[1] * (2 if kind in GATED else 1), shape[0]) * 3).to(dtype).t()
    grad = draw(*shape, dtype=dtype, seed=1)
    found = kernels.activation(x.to(device), kind, None)
    assert found.dtype == dtype
    assert_near(found, TORCH.activation(x, kind, None), TOLERANCE[dtype])
    found = kernels.activation_backward(grad.to(device), x.to(device), kind, None)
    assert_near(found, TORCH.activation_backward(grad, x, kind, None), TOLERANCE[dtype])


@on_each_device
@pytest.mark.parametrize("kind", ACTIVATIONS)
def test_activations_keep_large_values_finite_and_overflows_visible(device, kind):
    x = torch.tensor([-1e4, -90, 0, 90, 1e4, math.nan, math.inf])[:, None].repeat(1, 16)
    expected = TORCH.activation(x, kind, None)
    found = kernels.activation(x.to(device), kind, None).cpu()
    torch.testing.assert_close(found, expected, equal_nan=True)
    grad = torch.ones_like(expected)
    found = kernels.activation_backward(grad.to(device), x.to(device), kind, None).cpu()
    torch.testing.assert_close(found[:5], TORCH.activation_backward(grad, x, kind, None)[:5])


@on_each_device
@pytest.mark.parametrize("name", ONE_OF_EACH)
@pytest.mark.parametrize(("kind", "width"), [("swiglu", 256), ("geglu", 139), ("gelu", 48)])
def test_activations_write_fp8_both_ways(device, name, kind, width):
    x = draw(35, 2 * width if kind in GATED else width, dtype=BF16, device=device)
    grad = draw(35, width, dtype=BF16, device=device, seed=1)
    check_fused_cast(lambda cast: kernels.activation(x, kind, cast), name, device)
    check_fused_cast(
        lambda cast: kernels.activation_backward(grad, x, kind, cast), name, device, E5M2
    )


@on_each_device
@pytest.mark.parametrize("name", ONE_OF_EACH)
def test_a_value_that_overflows_its_own_dtype_is_not_hidden_by_the_fusion(device, name):
    # 300 x 300 is finite in float32 only.
    x = torch.full((35, 512), 300.0, dtype=FP16, device=device)
    assert dequantize(kernels.activation(x, "swiglu", quantizer(name, device))).isnan().all()


@on_each_device
@pytest.mark.parametrize(
    ("shape", "dtypes"),
    [
        ((6, 3, 48), (BF16, BF16)),
        ((3, 2, 1100), (FP32,)),
        ((5, 1, 7), (FP16, FP32)),
        ((1, 1, 1), (FP32, BF16)),
    ],
    ids=str,
)
def test_dropout_has_torchs_bits(device, shape, dtypes):
    def run(backend, device, mask):
        x, *residual = (
            draw(*shape[::-1], dtype=d, device=device, seed=i).permute(2, 1, 0)
            for i, d in enumerate(dtypes)
        )
        leaves = [leaf.requires_grad_() for leaf in (x, *residual)]
        positions = torch.arange(shape[0], device=device) * 1000 + 2
        dropout = RowDropout(mask, positions, 2**20)
        y = backend.dropout_add(x, residual[0] if residual else None, dropout)
        return y, *torch.autograd.grad(
            y, leaves, draw(*shape, dtype=y.dtype, device=device, seed=5)
        )

    for mask in (
        Mask(0.1, 1, 0, False),
        Mask(0.5, -(2**63), 2**20, True),
        Mask(0.999, 2**63 - 1, 7, True),
    ):
        for ours, theirs in zip(run(kernels, device, mask), run(TORCH, "cpu", mask), strict=True):
            assert_same_bits(ours, theirs)


@on_each_device
def test_dropout_does_not_drop_an_overflow(device):
    x = torch.full((2, 2, 16), math.inf, device=device)
    dropout = RowDropout(Mask(0.5, 1, 0, False), torch.arange(2, device=device), 2)
    y = kernels.dropout_add(x, None, dropout)
    assert y.isnan().any() and not y.isfinite().any()


@on_each_device
@pytest.mark.parametrize(
    ("size", "span", "dtype"),
    [(128, 128, BF16), (80, 20, FP32), (7, 6, FP16), (2, 2, FP32)],
    ids=str,
)
def test_rotary_positions(device, size, span, dtype):
    def run(backend, device):
        x = draw(9, 2, 7, size, dtype=dtype, device=device)[:, :, 2:5].requires_grad_()
        angles = draw(9, 1, 1, span, device=device, seed=1) * 3
        y = backend.rotate(x, angles.cos(), angles.sin())
        # As attention gives it.
        grad = draw(2, 3, 9, size, dtype=dtype, device=device, seed=2).permute(2, 0, 1, 3)
        return y, *torch.autograd.grad(y, x, grad)

    for ours, theirs in zip(run(kernels, device), run(TORCH, "cpu"), strict=True):
        assert ours.dtype == dtype
        assert_near(ours, theirs, TOLERANCE[dtype])


@on_each_device
@pytest.mark.parametrize("smoothing", [0.0, 0.2])
@pytest.mark.parametrize(("words", "dtype"), [(256, BF16), (9001, FP32), (3, FP16)], ids=str)
def test_cross_entropy(device, words, dtype, smoothing):
    logits = (draw(words, 19) * 4 + torch.linspace(0, 20, words)[:, None]).to(dtype).t()
    target = torch.arange(19) * 997 % words
    target[3] = -100
    if not smoothing:
        logits[4, : words - 1], target[4] = -math.inf, words - 1
    grad = draw(19, seed=1)

    wide = logits.double().requires_grad_()
    expected = F.cross_entropy(wide, target, reduction="none", label_smoothing=smoothing)
    ours = logits.to(device).requires_grad_()
    found = layers.vocab_parallel_cross_entropy(
        ours, target.to(device), smoothing, backend="triton"
    )
    assert found.dtype == FP32 and "_CrossEntropy" in found.grad_fn.next_functions[0][0].name()
    assert_near(found, expected, TOLERANCE[FP32])
    ours.detach().zero_()  # which torch's loss allows
    (expected_grad,) = torch.autograd.grad(expected, wide, grad.double())
    assert_near(
        torch.autograd.grad(found, ours, grad.to(device))[0], expected_grad, TOLERANCE[dtype]
    )


@on_each_device
@pytest.mark.parametrize("bad", [math.nan, math.inf])
def test_cross_entropy_shows_an_overflow(device, bad):
    logits = draw(2, 256, dtype=BF16, device=device)
    logits[1, 7] = bad
    loss = layers.vocab_parallel_cross_entropy(
        logits, torch.zeros(2, device=device).long(), backend="triton"
    )
    assert loss.isfinite().tolist() == [True, False]


@on_each_device
def test_cross_entropy_on_one_rank_keeps_torchs_second_derivative_and_transforms(device):
    logits, target = draw(4, 16, device=device), torch.arange(4, device=device)

    def results(backend):
        def loss(logits):
            return (
                layers.vocab_parallel_cross_entropy(logits, target, backend=backend).square().sum()
            )

        tangent = torch.ones_like(logits).cumsum(1)
        with torch.autograd.forward_ad.dual_level():
            dual = loss(torch.autograd.forward_ad.make_dual(logits, tangent))
            slope = torch.autograd.forward_ad.unpack_dual(dual).tangent
        return (
            torch.autograd.functional.hvp(loss, logits, tangent)[1],
            torch.func.grad(loss)(logits),
            slope,
        )

    torch.testing.assert_close(results("triton"), results("torch"))


@on_each_device
@pytest.mark.parametrize(
    ("top_k", "columns", "dtype", "of_weights"),
    [(1, 7, FP32, FP32), (3, 1100, BF16, FP32), (8, 64, FP16, FP16)],
)
def test_experts_rows_are_summed_as_by_a_dense_formula(device, top_k, columns, dtype, of_weights):
    experts = draw(9, top_k, seed=1).mul(2).round()
    experts[[0, 4]] = math.inf  # padding, whose weights may be anything
    slots = Slots.of(experts.to(device), 7 * top_k)
    rows = draw(7 * top_k, columns, dtype=dtype, device=device)
    weights = draw(9, top_k, dtype=of_weights, device=device, seed=2)
    grad = draw(columns, 9, dtype=dtype, device=device, seed=3).t()
    exact = [x.cpu().double().requires_grad_() for x in (rows, weights)]
    by_slot = F.one_hot(slots.slot_of_row.cpu(), 9 * top_k).double().view(-1, 9, top_k)
    expected = torch.einsum("rc,tk,rtk->tc", *exact, by_slot)
    weights[4] = math.nan

    found = kernels.sum_slots(rows, slots, weights)
    assert found.dtype == dtype
    assert_near(found, expected, TOLERANCE[dtype])
    unweighted = torch.einsum("rc,rtk->tc", exact[0], by_slot)
    assert_near(kernels.sum_slots(rows, slots, None), unweighted, TOLERANCE[dtype])
    gradients = torch.autograd.grad(expected, exact, grad.cpu().double())
    for ours, theirs in zip(
        kernels.sum_slots_backward(grad, rows, slots, weights), gradients, strict=True
    ):
        assert_near(ours, theirs, TOLERANCE[dtype])


@on_each_device
def test_a_mixture_of_experts_trains_as_on_the_torch_back_end(device):
    def results(backend):
        moe = layers.MoE(32, 16, 4, top_k=2, name="a", backend=backend, device=device)
        is_padding = torch.arange(12, device=device).view(6, 2) % 5 == 4
        return step(moe, draw(6, 2, 32, device=device), padding_mask=is_padding)

    assert_same(results("triton"), results("torch"), 1e-5)
