"""Our scales and histories against those of Transformer Engine's Python, on random sequences."""

import contextlib
import dataclasses
import importlib
import itertools
import os
import random

import pytest
import torch

import fp8
import layers
import parallel_state as ps
from fp8._casts.cast import CastConfig
from fp8._recipes import as_recipe
from layers._backends.select import choose

from .compare import randomize, step
from .hosts import TE, on


def random_recipe(rank, draw, with_functions):
    def mean_of_history(history):
        return history.mean(0)

    def power_of_two(amax, scale, limit, recipe):
        return torch.where(amax > 0, (limit / amax).log2().floor().exp2() / 2**recipe.margin, scale)

    return rank.recipes.DelayedScaling(
        margin=draw.randrange(3),
        fp8_format=draw.choice([rank.recipes.Format.HYBRID, rank.recipes.Format.E4M3]),
        amax_history_len=draw.choice([1, 2, 3, 5]),
        amax_compute_algo=draw.choice(["max", "most_recent", *[mean_of_history] * with_functions]),
        scaling_factor_compute_algo=draw.choice([None, None, *[power_of_two] * with_functions]),
    )


def train(module, region, x, grad):
    with region:
        y = module(x.clone().requires_grad_())
    # TE casts a first gradient at a scale of 1, and we take one from the gradient. So give one.
    scale = module.fp8_meta["scaling_bwd"].scale
    scale.masked_fill_(scale == 1, 2)
    y.backward(grad)


def follow_te(rank, draw, kind, backend, recipe, scale_tolerance):
    """Seven steps whose sizes jump about, with the whole state compared after each."""
    options = {"activation": draw.choice(["gelu", "swiglu"])} if kind == "LayerNormMLP" else {}
    theirs = randomize(getattr(rank.te, kind)(32, 32, **options))
    ours = getattr(layers, kind)(32, 32, **options, backend=backend)
    ours.load_state_dict(theirs.state_dict())
    for _ in range(7):
        x, grad = (torch.randn(16, 32) * 10 ** draw.uniform(-2, 2) for _ in range(2))
        with torch.no_grad():
            factor = 2.0 ** draw.randint(-1, 1)
            for parameter in (*ours.parameters(), *theirs.parameters()):
                parameter.mul_(factor)
        with rank.as_current_device():
            train(theirs, rank.te.autocast(recipe=recipe), x, grad)
        train(ours, fp8.autocast(recipe=recipe), x, grad)
        for direction in ("scaling_fwd", "scaling_bwd"):
            mine, expected = ours.fp8_meta[direction], theirs.fp8_meta[direction]
            torch.testing.assert_close(mine.amax_history, expected.amax_history, rtol=0, atol=0)
            torch.testing.assert_close(mine.scale, expected.scale, rtol=scale_tolerance, atol=0)
            # A last bit could round some value the other way in the next step.
            expected.scale.copy_(mine.scale)
    rank.te.quantization.FP8GlobalStateManager.reset()


@pytest.mark.slow
@pytest.mark.parametrize("update", ["python", "fused"])
@on(TE)
def test_delayed_scaling_keeps_tes_histories_and_scales(rank, update):
    os.environ["NVTE_UNFUSED_FP8_UPDATE"] = str(int(update == "python"))
    draw = random.Random(0)
    # After a norm, amaxes can be equal to the last bit only if both sides use the same kernel for
    # it.
    cases = [
        ("Linear", "torch"),
        ("Linear", "te"),
        ("LayerNormLinear", "te"),
        ("LayerNormMLP", "te"),
    ]
    for (kind, backend), _ in itertools.product(cases, range(5)):
        recipe = random_recipe(rank, draw, with_functions=update == "python")
        # TE's kernel divides where its Python multiplies by a reciprocal.
        follow_te(
            rank, draw, kind, backend, recipe, scale_tolerance=0 if update == "python" else 2**-22
        )
    assert bool(rank.calls["fused_amax_and_scale_update_after_reduction"]) == (update == "fused")


@on(TE)
def test_the_torch_back_end_fills_the_columns_of_an_mlp_as_te_does(rank):
    os.environ["NVTE_UNFUSED_FP8_UPDATE"] = "1"
    recipe = rank.recipes.DelayedScaling(amax_history_len=4)
    theirs, ours = (
        randomize(rank.te.LayerNormMLP(32, 64)),
        layers.LayerNormMLP(32, 64, backend="torch"),
    )
    ours.load_state_dict(theirs.state_dict())
    for x in torch.randn(3, 16, 32):
        with rank.as_current_device():
            step(theirs, x, rank.te.autocast(recipe=recipe))
        step(ours, x, fp8.autocast(recipe=recipe))
    for direction, used in (("scaling_fwd", [0, 1, 3, 4]), ("scaling_bwd", [0, 2])):
        history = theirs.fp8_meta[direction].amax_history
        assert history[-1].nonzero().flatten().tolist() == used
        torch.testing.assert_close(
            ours.fp8_meta[direction].amax_history, history, rtol=5e-2, atol=0
        )


@on(TE)
def test_current_scaling_gives_the_bytes_of_tes_reference_quantiser(rank):
    reference = importlib.import_module(
        "transformer_engine.pytorch.custom_recipes.reference_current_scaling"
    )
    draw, formats = random.Random(0), (torch.float8_e4m3fn, torch.float8_e5m2)
    for backend, fp8_dtype, dtype, power_of_two, repeat in itertools.product(
        ("te", "torch"), formats, (torch.float32, torch.bfloat16), (False, True), range(8)
    ):
        size = 10 ** draw.uniform(-20, 20) if repeat else 0
        x = (torch.randn(draw.randint(1, 40), draw.randint(1, 40)) * size).to(dtype)
        expected = reference.CurrentScalingQuantizerRef(
            fp8_dtype, pow_2_scales=power_of_two
        ).quantize(x)
        cast = choose(backend, x.device).backend.quantize(
            x, CastConfig(fp8_dtype, power_of_two=power_of_two)
        )
        assert torch.equal(cast.data.view(torch.uint8), expected.data.view(torch.uint8))
        assert cast.scale_inv == expected.scale


@on(TE)
def test_tes_recipe_objects_are_accepted(rank):
    theirs = rank.recipes
    changes = {
        "DelayedScaling": {"margin": 2, "amax_history_len": 3, "amax_compute_algo": "most_recent"},
        "Float8CurrentScaling": {"fp8_format": "E4M3"},
        "Float8BlockScaling": {"fp8_format": "HYBRID", "w_block_scaling_dim": 1},
        "MXFP8BlockScaling": {"fp8_format": "HYBRID"},
    }
    x = torch.randn(16, 32)
    for kind, fields in [*changes.items(), *((kind, {}) for kind in changes)]:
        mine, given = (
            getattr(home, kind)(
                **{k: home.Format[v] if k == "fp8_format" else v for k, v in fields.items()}
            )
            for home in (fp8, theirs)
        )
        assert dataclasses.asdict(as_recipe(given)) == dataclasses.asdict(mine)
        outputs = []
        for region in (
            fp8.autocast(recipe=given),
            fp8.autocast(recipe=mine),
            contextlib.nullcontext(),
        ):
            outputs.append(step(layers.Linear(32, 32, name="linear"), x, region)["output"])
        assert torch.equal(outputs[0], outputs[1]) and not torch.equal(outputs[0], outputs[2])

    layer = layers.Linear(32, 32)
    manager = fp8.Fp8Manager(layer, recipe := theirs.DelayedScaling(amax_history_len=2))
    step(layer, x, fp8.autocast(recipe=recipe))
    manager.update()
    assert layer.fp8_meta["scaling_fwd"].amax_history[-1, 0] == x.abs().max()

    for refused, name in (
        (theirs.NVFP4BlockScaling(), "NVFP4"),
        (theirs.DelayedScaling(fp8_dpa=True), "fp8_dpa"),
    ):
        with pytest.raises(ps.ParallelStateError, match=name), fp8.autocast(recipe=refused):
            pass
