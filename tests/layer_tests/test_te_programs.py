"""The small names and spellings that Transformer Engine's and Apex's programs use."""

import copy
import dataclasses
from unittest import mock

import pytest
import torch
from torch import nn

import fp8
import layers
import parallel_state as ps
from tests.layer_tests.cases import draw

QUESTIONS = "delayed float8_current_scaling float8_per_tensor_scaling float8_block_scaling mxfp8"


@pytest.mark.parametrize(
    ("recipe", "answers"),
    [
        (fp8.DelayedScaling(), {"delayed", "float8_per_tensor_scaling"}),
        (layers.get_default_recipe(), {"float8_current_scaling", "float8_per_tensor_scaling"}),
        (fp8.Float8BlockScaling(), {"float8_block_scaling"}),
        (fp8.MXFP8BlockScaling(), {"mxfp8"}),
    ],
)
def test_a_recipe_says_what_it_is_and_cannot_be_changed(recipe, answers):
    names = [*QUESTIONS.split(), "nvfp4", "custom"]
    assert isinstance(recipe, fp8.Recipe)
    assert {name for name in names if getattr(recipe, name)()} == answers
    recipe = copy.deepcopy(recipe)
    recipe.backward_override = None
    with pytest.raises(ps.ArgumentError, match="backward_override='dequantized' is not impl"):
        recipe.backward_override = "dequantized"
    with pytest.raises(ps.ArgumentError, match="dataclasses.replace"):
        recipe.fp8_format = ({fp8.Format.E4M3, fp8.Format.HYBRID} - {recipe.fp8_format}).pop()
    with pytest.raises(ps.ArgumentError, match="fp8_gemm_fprop=True is not implemented"):
        dataclasses.replace(recipe, fp8_gemm_fprop=True)


def test_a_recipes_subclass_can_set_its_own_attributes():
    class Named(fp8.DelayedScaling):
        def __init__(self, name):
            super().__init__(margin=1)
            self.name = name

    recipe = Named("mine")
    assert recipe.name == "mine"
    with pytest.raises(ps.ArgumentError, match="margin cannot be set"):
        recipe.margin = 2


@pytest.mark.parametrize(
    ("capability", "expected"),
    [(None, "yyyn"), ((8, 0), "nnnn"), ((8, 9), "ynnn"), ((9, 0), "yynn"), ((10, 0), "ynyn")],
)
def test_a_recipe_is_available_unless_a_gpu_would_emulate_it(capability, expected):
    kinds = "fp8", "fp8_block_scaling", "mxfp8", "nvfp4"
    with (
        mock.patch("torch.cuda.is_available", return_value=capability is not None),
        mock.patch("torch.cuda.current_device", return_value=0),
        mock.patch("torch.version.cuda", "13.0"),
        mock.patch("fp8._casts.block_products._capability_of", return_value=capability),
    ):
        assert layers.get_device_compute_capability() == (capability or (0, 0))
        for kind, letter in zip(kinds, expected, strict=True):
            ask = getattr(layers, f"is_{kind}_available")
            is_available, reason = ask(return_reason=True)
            assert ask() is is_available is (letter == "y") and bool(reason) != is_available


def test_a_name_that_we_lack_can_be_imported_and_says_what_to_use():
    from fp8 import NVFP4BlockScaling
    from layers import Float8Tensor, initialize_ub, optimizers

    assert not isinstance(torch.ones(1), Float8Tensor) and not hasattr(optimizers, "FusedAdam")
    quantizer = layers.MXFP8Quantizer(fp8_dtype=layers.DType.kFloat8E4M3)
    for use, message in (
        (lambda: quantizer(torch.ones(1)), "MXFP8Quantizer. .* fp8.autocast"),
        (lambda: initialize_ub([8, 8], 2), "initialize_ub. .* tp_comm_overlap=True"),
        (lambda: optimizers.FusedAdam, "torch's optimisers"),
        (NVFP4BlockScaling, "MXFP8BlockScaling"),
        (layers.distributed.CudaRNGStatesTracker, "manual_seed"),
        (lambda: layers.fp8.FP8GlobalStateManager, "from layers or fp8 themselves"),
        (fp8.Recipe, "base class"),
        (layers.fp8_model_init, "cache_weights"),
    ):
        with pytest.raises(ps.ArgumentError, match=message):
            use()
    with layers.quantized_model_init(enabled=False, recipe=fp8.DelayedScaling()):
        assert layers.distributed.checkpoint is layers.checkpoint
    assert not hasattr(layers, "Lineer")


def test_arguments_in_transformer_engines_positions():
    assert layers.LayerNormLinear(8, 8, 0.25)._products[0].norm.eps == 0.25
    assert layers.Linear(8, 8, False, False, None, 1, None, None, None, False).bias is None
    layer = layers.TransformerLayer(16, 8, 4, 2, name="layer").eval()
    assert len(layer.self_attention.layernorm_qkv.key_weight) == 8
    x = draw(5, 2, 16).float()
    assert torch.equal(layer(x, None, "causal", (1, 0)), layer(x, window_size=(1, 0)))
    with pytest.raises(ps.ArgumentError, match="up to eps"):
        layers.LayerNorm(8, 1e-5, True)


def test_keywords_that_change_no_result_are_accepted():
    hints = {"get_rng_state_tracker": object, "rng_tracker_name": "x", "save_original_input": True}
    hinted, plain = (
        layers.LayerNormMLP(8, 8, name="mlp", **options)
        for options in (hints | {"checkpoint": True}, {})
    )
    assert torch.equal(hinted(torch.eye(8)), plain(torch.eye(8)))


@pytest.mark.parametrize("mlp", [lambda: None, lambda: layers.MoE(16, 8, 2)])
def test_a_mask_of_queries_by_keys_is_broadcast(mlp):
    layer, x = layers.TransformerLayer(16, 8, 2, mlp=mlp()).eval(), draw(5, 2, 16).float()
    mask = (draw(5, 5) > 0) & ~torch.eye(5, dtype=torch.bool)
    assert torch.equal(layer(x, mask), layer(x, mask[None, None]))
    assert not torch.equal(layer(x, mask), layer(x))


@pytest.mark.parametrize("is_affine", [True, False])
@pytest.mark.parametrize("shape", [8, (3, 8)])
@pytest.mark.parametrize("kind", ["LayerNorm", "RMSNorm"])
def test_norms_take_apexs_arguments(kind, shape, is_affine):
    theirs = getattr(nn, kind)(shape, 1e-5, is_affine, dtype=torch.float64)
    for seed, parameter in enumerate(theirs.parameters()):
        parameter.data = draw(*parameter.shape, seed=seed)
    ours = getattr(layers, kind)(shape, elementwise_affine=is_affine, memory_efficient=True)
    ours.double().load_state_dict(theirs.state_dict())
    x = draw(4, 3, 8).requires_grad_()
    found, expected = (
        (y := norm(x), *torch.autograd.grad(y, [x, *norm.parameters()], draw(4, 3, 8, seed=5)))
        for norm in (ours, theirs)
    )
    torch.testing.assert_close(found, expected)
    with pytest.raises(ps.ArgumentError, match="shape"):
        ours(x.transpose(0, 1) if shape != 8 else x[..., :7])


def test_reset_parameters_allocates_what_is_on_the_meta_device():
    def build(**options):
        mlp = layers.MoE(16, 8, 2, bias_update_rate=0.1, name="mlp", **options)
        return layers.TransformerLayer(16, 8, 2, mlp=mlp, name="layer", **options)

    layer = build(device="meta")
    with torch.device("meta"):  # as in a constructor, which must take no memory
        layer.reset_parameters()
    assert all(parameter.is_meta for parameter in layer.parameters())
    layer.reset_parameters()
    torch.testing.assert_close(layer.state_dict(), build().state_dict(), check_device=False)
    assert not any(buffer.is_meta for buffer in layer.buffers())
