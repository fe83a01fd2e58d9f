"""What is particular to the Transformer Engine back end."""

import copy
import dataclasses
import itertools
import warnings
from unittest import TestCase

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

import fp8
import layers
import parallel_state as ps
from layers._backends import AttentionOptions
from layers._backends.select import choose

from .compare import TOLERANCE, allow_tf32, assert_same, randomize, step
from .hosts import TE, TE_GPU, on


def block(rank, **options):
    options = {
        "hidden_dropout": 0.0,
        "attention_dropout": 0.0,
        "params_dtype": torch.bfloat16,
        **options,
    }
    return randomize(
        layers.TransformerLayer(32, 64, 4, **options, device=rank.device, backend="te")
    )


def tokens(rank):
    return torch.randn(8, 2, 32).to(rank.device, torch.bfloat16)


def launches(rank):
    """The kernels that ran since the last call."""
    counts = {name: count for name, count in rank.calls.items() if not name.startswith("get_")}
    rank.calls.clear()
    return counts


@pytest.mark.slow
@on(TE)
def test_norms_and_activations_write_fp8_directly_under_delayed_scaling(rank):
    layer = layers.LayerNormMLP(32, 64, activation="swiglu")
    assert layer.backend == "te" and "Transformer Engine 2." in layer.backend_reason
    common = {
        "layernorm_fwd": 1,
        "layernorm_bwd": 1,
        "swiglu": 1,
        "dswiglu": 1,
        "generic_gemm": 6,
        "fp8_transpose": 6,
    }
    step(layer, torch.randn(16, 32), fp8.autocast(recipe=fp8.DelayedScaling()))
    assert launches(rank) == {**common, "quantize": 4}  # two weights and two gradients
    step(layer, torch.randn(16, 32), fp8.autocast(recipe=fp8.Float8CurrentScaling()))
    assert launches(rank) == {**common, "quantize": 6}


@on(TE)
def test_a_gpu_without_fp8_emulates_it_between_tes_other_kernels(rank):
    rank.te.is_fp8_available = lambda: False
    tes, torchs = (
        layers.LayerNormMLP(32, 64, name="mlp", backend=name) for name in ("te", "torch")
    )
    x, recipe = torch.randn(16, 32), fp8.DelayedScaling()
    assert_same(*(step(layer, x, fp8.autocast(recipe=recipe)) for layer in (tes, torchs)), 1e-2)
    assert launches(rank) == {"layernorm_fwd": 1, "layernorm_bwd": 1, "gelu": 1, "dgelu": 1}


@on(TE + TE_GPU)
def test_float32_products_go_to_te_only_once_tf32_is_allowed(rank):
    layer, x = layers.Linear(32, 32, device=rank.device), torch.randn(16, 32).to(rank.device)
    exact = step(layer, x)
    assert not launches(rank)
    allow_tf32()
    assert_same(step(layer, x), exact, 2e-3)
    assert launches(rank) == {"generic_gemm": 3}


@on(TE + TE_GPU)
def test_fp8_passes_never_wait_on_the_host(rank):
    class NoReads(TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            assert torch.Tag.data_dependent_output not in func.tags, func
            return func(*args, **(kwargs or {}))

    layer, x = (
        layers.LayerNormMLP(32, 64, device=rank.device),
        tokens(rank).float().requires_grad_(),
    )
    manager = fp8.Fp8Manager(layer, fp8.DelayedScaling())
    if x.is_cuda:
        torch.cuda.set_sync_debug_mode("error")
    for recipe in (manager.recipe, fp8.Float8CurrentScaling()):
        with NoReads(), fp8.autocast(recipe=recipe):
            layer(x).sum().backward()
    assert rank.calls["generic_gemm"] == 12


@on(TE_GPU)
def test_attention_gives_tes_results_whether_torch_or_te_calls_cudnn(rank):
    options = {"num_gqa_groups": 2, "attention_dropout": 0.0, "params_dtype": torch.bfloat16}
    theirs = rank.te.MultiheadAttention(256, 4, device=rank.device, **options)
    ours = layers.MultiheadAttention(256, 4, device=rank.device, backend="te", **options)
    ours.load_state_dict(theirs.state_dict())
    torch_prefers_cudnn = torch.cuda.get_device_capability()[0] in (9, 10)
    for length in (512, 500):
        x = torch.randn(length, 2, 256).to(rank.device, torch.bfloat16)
        expected = step(theirs, x)
        rank.calls.clear()
        assert_same(step(ours, x), expected, TOLERANCE[torch.bfloat16])
        if torch_prefers_cudnn:
            assert rank.calls["fused_attn_fwd"] == (length == 500)


@on(TE + TE_GPU)
def test_a_gradient_with_no_history_is_not_lost(rank):
    layer = layers.LayerNormMLP(32, 64, bias=False, device=rank.device, backend="te")
    x = tokens(rank).float().requires_grad_()
    (expected,) = torch.autograd.grad(layer(x).square().sum() * 1e-9, x)
    for training in (True, False):
        with fp8.autocast(recipe=fp8.DelayedScaling()):
            y = layer.train(training)(x)
        (found,) = torch.autograd.grad(y.square().sum() * 1e-9, x)
        assert (found - expected).norm() < 0.2 * expected.norm()
    assert rank.calls["quantize"]


@on(TE + TE_GPU)
def test_a_surrounding_te_autocast_changes_nothing_and_learns_nothing(rank):
    state = rank.te.quantization.FP8GlobalStateManager.quantization_state
    theirs, x = rank.recipes.DelayedScaling(fp8_dpa=True), tokens(rank)
    for ours in (None, fp8.DelayedScaling()):
        alone = block(rank)
        surrounded = copy.deepcopy(alone)
        expected = step(alone, x, fp8.autocast(bool(ours), recipe=ours))
        with rank.te.autocast(recipe=theirs):
            before = repr(dataclasses.astuple(state))
            results = step(surrounded, x, fp8.autocast(bool(ours), recipe=ours))
            assert repr(dataclasses.astuple(state)) == before
        # CuDNN's backward pass is not deterministic.
        assert_same(results, expected, 1e-2 * x.is_cuda)
    assert not state.global_amax_buffer


@on(TE + TE_GPU)
def test_attention_goes_to_te_for_every_layout_of_its_operands(rank):
    warnings.simplefilter("error", DeprecationWarning)  # TE's, for operands that share memory
    tes, torchs = (choose(name, rank.device).backend for name in ("te", "torch"))
    # Whole, fewer queries than keys, and a single position.
    spans = [(0, 8, True), (0, 8, False), (4, 8, False), (0, 1, True)]
    for (start, stop, causal), groups, batch in itertools.product(spans, (4, 2, 1), (1, 2)):
        joined = (
            torch.randn(8, batch, 4 + 2 * groups, 16)
            .to(rank.device, torch.bfloat16)
            .requires_grad_()
        )
        results = []
        for backend in (tes, torchs):
            q, k, v = joined.split([4, groups, groups], 2)
            options = AttentionOptions(causal, 0.3, 0.0)
            y = backend.attention(q.contiguous()[start:stop], k[:stop], v[:stop], options)
            results.append({"output": y, "input": torch.autograd.grad(y.square().sum(), joined)[0]})
        assert_same(*results, TOLERANCE[torch.bfloat16])
    # Or FlashAttention.
    assert joined.is_cuda or launches(rank) == {"fused_attn_fwd": 24, "fused_attn_bwd": 24}


@on(TE)
def test_attention_with_a_mask_or_in_float32_goes_to_torch(rank):
    mask = torch.arange(8) >= torch.tensor([[8], [5]])
    step(block(rank), tokens(rank), attention_mask=mask)
    with TestCase().assertLogs("parallel_state") as logs:  # caplog does not reach a rank
        step(block(rank, params_dtype=torch.float32), tokens(rank).float())
    assert rank.calls["layernorm_fwd"] == 4 and not rank.calls["fused_attn_fwd"]
    assert sum("from Transformer Engine's kernel" in line for line in logs.output) == 1


@on(TE + TE_GPU)
def test_tes_attention_dropout_is_repeated_by_a_recomputation_and_off_in_evaluation(rank):
    layer, x = block(rank, attention_dropout=0.5, name="block"), tokens(rank)
    twin, without = copy.deepcopy(layer), block(rank)
    without.load_state_dict(layer.state_dict())

    class Recomputed(torch.nn.Module):
        def forward(self, x):
            return layers.checkpoint(twin, x)

    results = []
    for module in (layer, Recomputed()):
        ps.manual_seed(0)
        results.append(
            {key: value for key, value in step(module, x).items() if key in ("output", "input")}
        )
    assert_same(*results, 1e-2 * x.is_cuda)
    assert x.is_cuda or rank.calls["fused_attn_fwd"] == 3
    assert not torch.equal(layer(x), results[0]["output"])
    assert torch.equal(layer.eval()(x), without(x))
