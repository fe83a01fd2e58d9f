"""The products that a GPU computes natively, against their emulation."""

import logging
from unittest import mock

import pytest
import torch
import torch.nn.functional as F

import fp8
import layers
from fp8._casts import block_products, layouts, products, trial
from parallel_state._log import log_once
from tests.fp8_tests.common import RECIPES, draw, scales_by_element


def outputs_and_gradients(recipe, tokens, device="cpu", dtype=torch.float32, widths=(24, 40)):
    layer = layers.Linear(*widths, name="fc", backend="torch", device=device, params_dtype=dtype)
    torch.nn.init.ones_(layer.bias)
    x = draw(tokens, widths[0]).to(device, dtype).requires_grad_()
    with fp8.autocast(recipe=recipe):
        y = layer(x)
    y.backward(draw(tokens, widths[1], seed=1).to(y))
    return [
        tensor.cpu()
        for tensor in (y, x.grad, layer.weight.grad, layer.bias.grad, *layer.state_dict().values())
    ]


@pytest.mark.parametrize("tokens", [0, 1, 15, 17, 32])
@pytest.mark.parametrize("name", ["delayed", "current"])
def test_the_gpu_path_obeys_cudas_rules_and_equals_the_emulation(name, tokens, monkeypatch):
    expected, calls, real = outputs_and_gradients(RECIPES[name], tokens), [], torch._scaled_mm

    # What torch's CUDA kernel checks and its CPU kernel does not.
    def strict(left, right, *args, **kwargs):
        assert (
            left.stride(1) == 1
            and right.stride(0) == 1
            and not right.shape[0] % 16
            and not right.shape[1] % 16
        )
        assert torch.float8_e4m3fn in (left.dtype, right.dtype) and kwargs["bias"] is None
        calls.append(kwargs["use_fast_accum"])
        return real(left, right, *args, **kwargs)

    monkeypatch.setattr(torch, "_scaled_mm", strict)
    monkeypatch.setattr(products, "has_fp8_cores", lambda device: True)
    torch.testing.assert_close(
        outputs_and_gradients(RECIPES[name], tokens), expected, rtol=1e-5, atol=1e-5
    )
    assert calls == ([True, False, False] if tokens else [])


@pytest.mark.parametrize("is_compiled", [False, True])
@pytest.mark.parametrize("name", ["current", "mxfp8"])
def test_emulated_products_are_logged_once(name, is_compiled, caplog):
    layer = layers.Linear(32, 32, backend="torch")
    if is_compiled:
        layer = torch.compile(layer, fullgraph=True, backend="eager")
    log_once.cache_clear()
    with caplog.at_level(logging.INFO, "parallel_state"), fp8.autocast(recipe=RECIPES[name]):
        layer(layer(draw(4, 32)))
    assert sum("are emulated on cpu" in line for line in caplog.messages) == 1


def expanded(scales, scaling, shape):
    """The scale of each value of a matrix whose rows are summed, read as cuBLAS documents it."""
    rows, columns = shape
    if scaling == F.ScalingType.BlockWise1x128:
        return scales.repeat_interleave(128, 1)
    if scaling == F.ScalingType.BlockWise128x128:
        return scales.t().repeat_interleave(128, 0).repeat_interleave(128, 1)[:, :columns]
    return scales_by_element(scales, rows, columns)


@pytest.fixture
def block_cores(monkeypatch):
    """A CPU with block products.

    Torch's meta kernel checks each call's layouts, and this computes its values.
    """
    calls, real = [], torch._scaled_mm_v2

    def on_meta(x):
        return torch.empty_strided(x.shape, x.stride(), dtype=x.dtype, device="meta")

    def scaled_mm(a, b, of_a, kind_a, swizzle_a, of_b, kind_b, swizzle_b, bias, dtype):
        meta_a, meta_b = [on_meta(of_a[0])], [on_meta(of_b[0])]
        scales = meta_a, kind_a, swizzle_a, meta_b, kind_b, swizzle_b
        real(on_meta(a), on_meta(b), *scales, bias, dtype)
        calls.append(kind_b)
        left = a.float() * expanded(of_a[0], F.ScalingType(*kind_a), a.shape)
        right = b.t().float() * expanded(of_b[0], F.ScalingType(*kind_b), b.t().shape)
        return (left @ right.t()).to(dtype)

    monkeypatch.setattr(torch, "_scaled_mm_v2", scaled_mm)
    with mock.patch.dict(trial.trial_results, clear=True):
        yield calls


BLOCK_RECIPES = {
    "block": RECIPES["block"],
    "mxfp8": RECIPES["mxfp8"],
    "tiled mxfp8": fp8.MXFP8BlockScaling(fp8_format=fp8.Format.HYBRID, enable_2d_quantization=True),
}


@pytest.mark.parametrize("tokens", [1, 200, 256])
@pytest.mark.parametrize("name", BLOCK_RECIPES)
def test_native_block_products_equal_the_emulation(name, tokens, block_cores, monkeypatch):
    expected = outputs_and_gradients(BLOCK_RECIPES[name], tokens, widths=(300, 640))
    monkeypatch.setattr(block_products, "has_block_cores", lambda *_: True)
    outputs_and_gradients(BLOCK_RECIPES[name], tokens, widths=(300, 640))  # with the trials
    block_cores.clear()
    found = outputs_and_gradients(BLOCK_RECIPES[name], tokens, widths=(300, 640))
    torch.testing.assert_close(found, expected, rtol=1e-4, atol=1e-4)
    assert len(block_cores) == 3
    assert block_products.check_products(torch.device("cpu")) == {
        "block_product": None,
        "mxfp8_product": None,
    }


def test_a_block_product_that_reads_its_scales_otherwise_is_dropped(block_cores, monkeypatch):
    expected, right = outputs_and_gradients(RECIPES["mxfp8"], 40), block_products.swizzled
    monkeypatch.setattr(block_products, "has_block_cores", lambda *_: True)
    monkeypatch.setattr(block_products, "swizzled", lambda exponents: right(exponents.roll(1, 1)))
    with pytest.warns(UserWarning, match="on cpu failed its check.*It is emulated instead"):
        torch.testing.assert_close(
            outputs_and_gradients(RECIPES["mxfp8"], 40), expected, rtol=0, atol=0
        )


def test_mxfp8_scales_lie_as_torchao_lays_them():
    from torchao.prototype.mx_formats.utils import to_blocked

    exponents = torch.randint(255, (300, 22), dtype=torch.uint8)
    assert torch.equal(block_products.swizzled(exponents), to_blocked(exponents))
    assert torch.equal(layouts.unswizzled(to_blocked(exponents), 300, 22), exponents)


@pytest.mark.gpu
def test_a_gpus_block_products_pass_their_check():
    if not (faults := block_products.check_products(torch.device("cuda"))):
        pytest.skip("this GPU, with this CUDA release, has no block products")
    assert not any(faults.values()), faults


@pytest.mark.gpu
@pytest.mark.parametrize("tokens", [0, 17, 256])
@pytest.mark.parametrize("name", RECIPES)
def test_a_gpu_agrees_with_the_cpu(name, tokens):
    found, expected = (
        outputs_and_gradients(RECIPES[name], tokens, d, torch.bfloat16, (64, 96))
        for d in ("cuda", "cpu")
    )
    torch.testing.assert_close(found, expected, rtol=2e-2, atol=2e-2)
