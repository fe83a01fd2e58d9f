"""What both vendors' back ends must do as the torch one does, also where their kernels cannot."""

import itertools
import math

import pytest
import torch

import fp8
import layers
import parallel_state as ps

from .compare import TOLERANCE, assert_same, randomize, step
from .hosts import APEX, APEX_GPU, NORM_KERNELS, TE, TE_GPU, on

EVERYWHERE = TE + APEX + TE_GPU + APEX_GPU
RECIPES = [fp8.DelayedScaling(amax_history_len=2), fp8.Float8CurrentScaling()]


def pair(rank, kind, *sizes, dtype=torch.float32, **options):
    """The same layer on the vendor's back end and on torch's."""
    vendors, torchs = (
        getattr(layers, kind)(
            *sizes, **options, params_dtype=dtype, device=rank.device, backend=backend
        )
        for backend in (rank.backend, "torch")
    )
    torchs.load_state_dict(randomize(vendors).state_dict())
    return vendors, torchs


def data(rank, *shape, dtype=torch.float32):
    return torch.randn(shape).to(rank.device, dtype)


@on(EVERYWHERE, gpus=2)
def test_a_norm_on_a_device_that_is_not_the_current_one_is_right(rank):
    device = torch.device("cuda", 1) if rank.device.type == "cuda" else rank.device
    x, expected = (
        torch.tensor([[1.5, 0, 0, 0]]),
        torch.tensor([[1.7320, -0.5773, -0.5773, -0.5773]]),
    )
    output = layers.LayerNorm(4, backend=rank.backend).to(device)(x.to(device))
    torch.testing.assert_close(output.cpu(), expected, rtol=0, atol=1e-4)

    for normalization in ("LayerNorm", "RMSNorm"):
        options = {"normalization": normalization, "hidden_dropout": 0.0, "attention_dropout": 0.0}
        vendors, torchs = pair(rank, "TransformerLayer", 32, 64, 4, dtype=torch.bfloat16, **options)
        x = data(rank, 8, 2, 32, dtype=torch.bfloat16).to(device)
        assert_same(step(vendors.to(device), x), step(torchs.to(device), x), TOLERANCE[x.dtype])
    assert all(rank.calls[name] for name in NORM_KERNELS[rank.backend])


@on(APEX)
def test_the_apex_substitute_has_the_fault_that_the_guard_is_for(rank):
    import fused_layer_norm_cuda

    x = torch.tensor([[1.5, 0, 0, 0]])
    assert not fused_layer_norm_cuda.forward_affine(x, (4,), torch.ones(4), torch.zeros(4), 1e-5)[
        0
    ].any()


@on(EVERYWHERE)
def test_norms_take_any_mix_of_dtypes_and_strides(rank):
    dtypes = (torch.float32, torch.bfloat16, torch.float16)
    for kind, zero, held, given in itertools.product(
        ("LayerNorm", "RMSNorm"), (False, True), dtypes, dtypes
    ):
        vendors, torchs = pair(rank, kind, 13, dtype=held, zero_centered_gamma=zero)
        x = data(rank, 5, 28, dtype=given)[:, 1:27:2]
        assert_same(step(vendors, x), step(torchs, x), max(TOLERANCE[held], TOLERANCE[given]))
    assert [rank.calls[name] for name in NORM_KERNELS[rank.backend][2:]] == [18, 18]


@on(EVERYWHERE)
def test_float64_and_empty_inputs_go_to_torch(rank):
    for dtype, tokens, recipe in [
        (torch.float64, 6, None),
        (torch.float64, 6, RECIPES[0]),
        (torch.bfloat16, 0, None),
    ]:
        vendors, torchs = pair(rank, "LayerNormMLP", 16, 32, dtype=dtype)
        x = data(rank, tokens, 16, dtype=dtype)
        results = [
            step(layer, x, fp8.autocast(bool(recipe), recipe=recipe)) for layer in (vendors, torchs)
        ]
        assert_same(*results, 0)
    assert not [name for name in rank.calls if not name.startswith("get_")]


@on(EVERYWHERE)
def test_torch_autocast_with_float32_parameters(rank):
    for dtype in (torch.float32, torch.bfloat16):
        vendors, torchs = pair(
            rank, "TransformerLayer", 32, 64, 4, hidden_dropout=0.0, attention_dropout=0.0
        )
        x = data(rank, 8, 2, 32, dtype=dtype)
        results = [
            step(layer, x, torch.autocast(x.device.type, torch.bfloat16))
            for layer in (vendors, torchs)
        ]
        assert_same(*results, TOLERANCE[torch.bfloat16])
    assert rank.calls[NORM_KERNELS[rank.backend][1]] == 4


@on(EVERYWHERE)
def test_fp8_takes_any_token_count_and_width(rank):
    sizes, dtypes = [(32, 48), (13, 21)], (torch.float32, torch.bfloat16)
    for recipe, tokens, (inputs, outputs), dtype in itertools.product(
        RECIPES, (0, 1, 15, 17), sizes, dtypes
    ):
        vendors, torchs = pair(rank, "Linear", inputs, outputs, dtype=dtype)
        for x in data(rank, 2, tokens, inputs, dtype=dtype):
            results = [step(layer, x, fp8.autocast(recipe=recipe)) for layer in (vendors, torchs)]
            assert_same(*results, max(TOLERANCE[dtype], 1e-3 * x.is_cuda))
        assert_same(vendors.state_dict(), torchs.state_dict(), 0)
    assert rank.backend != "te" or rank.calls["generic_gemm"] == 3 * 2 * 24


@on(EVERYWHERE)
def test_block_recipes_are_emulated_after_the_vendors_norm(rank):
    for recipe in (fp8.Float8BlockScaling(), fp8.MXFP8BlockScaling()):
        vendors, torchs = pair(rank, "LayerNormLinear", 40, 24)
        x = data(rank, 9, 40)
        assert_same(
            *(step(layer, x, fp8.autocast(recipe=recipe)) for layer in (vendors, torchs)), 1e-2
        )
    assert (
        rank.calls[NORM_KERNELS[rank.backend][0]] == 2
        and not rank.calls["quantize"] + rank.calls["generic_gemm"]
    )


@on(EVERYWHERE)
def test_an_overflow_stays_visible_and_out_of_the_history(rank):
    kinds = [
        ("Linear", {}),
        *(("LayerNormMLP", {"activation": name}) for name in ("gelu", "relu", "swiglu")),
    ]
    for recipe, (kind, options), bad in itertools.product(
        RECIPES, kinds, (math.nan, -math.nan, math.inf, -math.inf)
    ):
        for direction in ("forward", "backward"):
            layer = pair(rank, kind, 16, 16, **options)[0]
            manager = fp8.Fp8Manager(layer, recipe) if recipe is RECIPES[0] else None
            x, grad = data(rank, 2, 16, 16)
            (x if direction == "forward" else grad)[3, 5] = bad
            with fp8.autocast(recipe=recipe):
                y = layer(x := x.clone().requires_grad_())
            y.backward(grad)
            assert not (y if direction == "forward" else x.grad).isfinite().any(), (
                recipe,
                options,
                bad,
                direction,
            )
            if manager is not None:
                assert manager.update()
                assert all(value.isfinite().all() for value in layer.state_dict().values())


@on(EVERYWHERE)
def test_weight_gradients_accumulate_in_main_grad(rank):
    cases = [
        # Which a product rounded to bfloat16 would miss.
        (torch.bfloat16, torch.float32, None, 1e-5),
        (torch.bfloat16, torch.bfloat16, None, 1e-2),
        (torch.float16, torch.bfloat16, None, 1e-2),
        (torch.float32, torch.float32, None, 1e-5),
        (torch.bfloat16, torch.float32, RECIPES[1], 1e-3),
    ]
    for (dtype, total, recipe, tolerance), inputs, offset in itertools.product(
        cases, (32, 13), (0, 1)
    ):
        totals, xs = [], data(rank, 2, 9, inputs, dtype=dtype)
        for layer in pair(rank, "Linear", inputs, 16, dtype=dtype, fuse_wgrad_accumulation=True):
            bucket = torch.ones(offset + 16 * inputs, dtype=total, device=rank.device)
            layer.weight.main_grad = bucket[offset:].view(16, inputs)
            for x in xs:
                step(layer, x, fp8.autocast(bool(recipe), recipe=recipe))
            totals.append({"bucket": bucket})
        assert_same(*totals, tolerance)
    assert (
        rank.backend != "apex"
        or rank.calls["wgrad_gemm_accum_fp32"] == rank.calls["wgrad_gemm_accum_fp16"] == 4
    )


@on(EVERYWHERE, world_size=2)
def test_fp8_under_sequence_parallelism_shares_one_scale(rank):
    ps.initialize_model_parallel(2)
    for recipe in RECIPES:
        vendors, torchs = pair(
            rank, "Linear", 16, 32, parallel_mode="column", sequence_parallel=True
        )
        for x in data(rank, 2, 5, 16) * 100**rank.index:
            results = [step(layer, x, fp8.autocast(recipe=recipe)) for layer in (vendors, torchs)]
            assert_same(*results, 1e-3 if x.is_cuda else 1e-5)


@pytest.mark.slow
@on(TE[-1:] + APEX + TE_GPU + APEX_GPU)
def test_torch_compile_traces_torchs_kernels_unless_a_vendor_is_named(rank):
    x = data(rank, 4, 16)
    vendors, torchs = pair(rank, "LayerNormLinear", 16, 16)
    automatic = layers.LayerNormLinear(16, 16, device=rank.device)
    automatic.load_state_dict(torchs.state_dict())
    expected, kernel = step(torchs, x), NORM_KERNELS[rank.backend][0]
    for layer, fullgraph in ((automatic, True), (vendors, False)):
        layer.compile(backend="eager", fullgraph=fullgraph)
        assert_same(step(layer, x), expected, 1e-5)
        assert rank.calls[kernel] == (layer is vendors)
