"""Transformer Engine's own modules as the oracle: the same state dict gives the same results."""

import itertools
import pickle
from unittest import mock

import pytest
import torch
import torch.distributed as dist

import fp8
import layers
import parallel_state as ps

from .compare import TOLERANCE, allow_tf32, assert_same, randomize, step
from .hosts import TE, TE_GPU, on

PROJECTIONS = [
    ("Linear", (32, 48), {}),
    ("Linear", (32, 48), {"bias": False}),
    ("LayerNormLinear", (32, 48), {"zero_centered_gamma": True}),
    ("LayerNormLinear", (32, 48), {"normalization": "RMSNorm", "bias": False}),
    *(
        ("LayerNormMLP", (32, 64), {"activation": kind})
        for kind in ("gelu", "relu", "silu", "geglu")
    ),
    ("LayerNormMLP", (32, 64), {"activation": "swiglu", "normalization": "RMSNorm", "bias": False}),
]
NORMS = [
    (kind, (32,), {"zero_centered_gamma": zero})
    for kind in ("LayerNorm", "RMSNorm")
    for zero in (False, True)
]
BLOCKS = [
    ("TransformerLayer", (32, 64, 4), {"hidden_dropout": 0.0, "attention_dropout": 0.0, **options})
    for options in (
        {},
        {"num_gqa_groups": 2, "normalization": "RMSNorm", "activation": "swiglu", "bias": False},
        {"fuse_qkv_params": True},
        {"fuse_qkv_params": True, "num_gqa_groups": 2},
        {"fuse_qkv_params": True, "num_gqa_groups": 2, "qkv_weight_interleaved": False},
        {"qk_norm_type": "RMSNorm"},
        {"qk_norm_type": "LayerNorm", "self_attn_mask_type": "no_mask"},
    )
]


def twins(rank, kind, sizes, options, dtype, backend="te"):
    """Our layer, strictly loaded from TE's, and TE's."""
    options = {**options, "device": rank.device, "params_dtype": dtype}
    theirs = randomize(getattr(rank.te, kind)(*sizes, **options))
    ours = getattr(layers, kind)(*sizes, **options, backend=backend)
    ours.load_state_dict(theirs.state_dict(), strict=True)
    return ours, theirs


@on(TE)
def test_every_layer_loads_te_state_and_computes_what_te_does_in_float32(rank):
    allow_tf32()
    for case, backend in itertools.product(PROJECTIONS + NORMS + BLOCKS, ("te", "torch")):
        with rank.as_current_device():
            ours, theirs = twins(rank, *case, torch.float32, backend)
            expected = step(theirs, x := torch.randn(8, 2, 32))
        assert_same(step(ours, x), expected, TOLERANCE[torch.float32])


@on(TE + TE_GPU)
def test_every_layer_computes_what_te_does_in_bfloat16(rank):
    for case in PROJECTIONS + NORMS + BLOCKS:
        with rank.as_current_device():
            ours, theirs = twins(rank, *case, torch.bfloat16)
            expected = step(theirs, x := torch.randn(8, 2, 32).to(rank.device, torch.bfloat16))
        found = step(ours, x)
        # These few values are sums that mostly cancel. On a GPU, TE's are up to 5% from float64's.
        for name in [name for name in expected if ".q_norm." in name or ".k_norm." in name]:
            tolerance = 0.2 if x.is_cuda else TOLERANCE[torch.bfloat16]
            assert_same({name: found.pop(name)}, {name: expected.pop(name)}, tolerance)
        assert_same(found, expected, TOLERANCE[torch.bfloat16])


@on(TE + TE_GPU)
def test_every_layer_computes_what_te_does_in_fp8(rank):
    # With a function in the recipe, TE's Python sets the scales, and ours are the same to the last
    # bit.
    recipes = [
        rank.recipes.Float8CurrentScaling(),
        rank.recipes.DelayedScaling(amax_compute_algo=lambda h: h.amax(0)),
    ]
    for case, recipe in itertools.product(PROJECTIONS, recipes):
        with rank.as_current_device():
            ours, theirs = twins(rank, *case, torch.float32)
        # TE's first gradient has a scale of 1, and so loses its smallest values.
        for tolerance in (1e-4 if recipe is recipes[1] else 1e-6, 1e-6):
            with rank.as_current_device():
                expected = step(
                    theirs,
                    x := torch.randn(8, 2, 32).to(rank.device),
                    rank.te.autocast(recipe=recipe),
                )
            # FP8 itself is off by 0.03 or more. On a GPU, a last bit can round a value the other
            # way.
            found = step(ours, x, fp8.autocast(recipe=recipe))
            assert_same(found, expected, 1e-2 if x.is_cuda else tolerance)
        rank.te.quantization.FP8GlobalStateManager.reset()


@on(TE, world_size=2)
def test_a_whole_te_state_loads_into_shards(rank):
    ps.initialize_model_parallel(2)
    for kind, sizes, options in BLOCKS:
        with rank.as_current_device():
            theirs = randomize(getattr(rank.te, kind)(*sizes, **options))
            expected = step(theirs, x := torch.randn(8, 2, 32))
        ours = getattr(layers, kind)(*sizes, **options, set_parallel_mode=True, backend="te")
        layers.load_full_state_dict(ours, theirs.state_dict())
        results = step(ours, x)
        assert_same(
            *({key: r[key] for key in ("output", "input")} for r in (results, expected)), 1e-5
        )


@on(TE)
def test_te_fp8_state_is_skipped_with_a_warning_and_never_unpickled(rank):
    for kind, sizes, options in (PROJECTIONS[0], BLOCKS[0]):
        with rank.as_current_device():
            theirs = randomize(getattr(rank.te, kind)(*sizes, **options))
            step(
                theirs,
                torch.randn(8, 2, 32),
                rank.te.autocast(recipe=rank.recipes.DelayedScaling()),
            )
        state = theirs.state_dict()
        assert any(
            b"amax_history_fwd" in bytes(v.numpy())
            for k, v in state.items()
            if k.endswith("_extra_state")
        )
        for load in (torch.nn.Module.load_state_dict, layers.load_full_state_dict):
            ours, refuse = (
                getattr(layers, kind)(*sizes, **options),
                mock.Mock(side_effect=AssertionError),
            )
            with (
                mock.patch.multiple(pickle, load=refuse, loads=refuse, Unpickler=refuse),
                mock.patch.object(torch, "load", refuse),
                pytest.warns(UserWarning, match="_extra_state"),
            ):
                load(ours, state)
            refuse.assert_not_called()
            assert all(torch.equal(value, state[key]) for key, value in ours.state_dict().items())


@on(TE + TE_GPU, world_size=4)
def test_a_users_te_linear_runs_on_our_groups(rank):
    ps.initialize_model_parallel(2)
    recipe, group = (
        rank.recipes.DelayedScaling(amax_history_len=4),
        ps.get_tensor_model_parallel_group(),
    )
    options = {
        "parallel_mode": "column",
        "sequence_parallel": True,
        "tp_group": group,
        "device": rank.device,
    }
    x = (
        torch.randn(16, 32)
        .to(rank.device)
        .clamp(-1, 1)
        .index_fill(1, torch.tensor(0).to(rank.device), 2 + rank.index)
    )
    with rank.as_current_device():
        theirs = randomize(rank.te.Linear(32, 64, **options))
        amaxes = ps.get_amax_reduction_group()
        expected = step(theirs, x, rank.te.autocast(recipe=recipe, amax_reduction_group=amaxes))
    ours = layers.Linear(32, 64, **options, backend="te")
    ours.load_state_dict(dict(theirs.named_parameters()))
    assert_same(step(ours, x, fp8.autocast(recipe=recipe)), expected, 1e-2 if x.is_cuda else 1e-6)

    history = theirs.fp8_meta["scaling_fwd"].amax_history
    # The last rank's, from another TP and DP group.
    assert history[-1, 0] == 2 + dist.get_world_size() - 1
    assert torch.equal(ours.fp8_meta["scaling_fwd"].amax_history, history)
