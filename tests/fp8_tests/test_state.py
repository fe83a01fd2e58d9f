"""Delayed scaling's state in one process: what moves it, what must not, and how it is stored."""

import copy
import gc
import io
import pickle
import weakref
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext

import pytest
import safetensors.torch
import torch

import fp8
import layers
import parallel_state as ps
from tests.fp8_tests.common import (
    DELAYED,
    RECIPES,
    assert_equal,
    both_modes,
    draw,
    fp8_state,
    history,
    train_once,
    two_layers,
)
from tests.layer_tests.operations import Operations


class Run:
    """A model and what trains it."""

    def __init__(self, managed, model=None, recipe=DELAYED):
        self.model, self.recipe = model or two_layers(), recipe
        self.optimizer = torch.optim.SGD(self.model.parameters(), 1e-3)
        if managed:
            fp8.Fp8Manager(self.model, recipe).attach(self.optimizer)

    def train(self, *steps):
        for step in steps:
            train_once(self.model, draw(8, 16, seed=step) * (step + 1), self.recipe)
            self.optimizer.step()
            self.optimizer.zero_grad()
        return self.model.state_dict()


@both_modes
@pytest.mark.parametrize(
    ("options", "scales"),
    [
        ({}, [56, 56, 56, 56, 112]),
        ({"margin": 1}, [28, 28, 28, 28, 56]),
        ({"amax_compute_algo": "most_recent"}, [56, 448, 224, 448 / 3, 112]),
        ({"amax_compute_algo": lambda history: history.sum(0)}, [56, 448 / 9, 448 / 11, 32, 44.8]),
        (
            {"scaling_factor_compute_algo": lambda amax, old, top, recipe: old * 2},
            [2, 4, 8, 16, 32],
        ),
    ],
)
def test_scales_follow_the_window(managed, options, scales):
    layer, recipe = layers.Linear(16, 16), fp8.DelayedScaling(amax_history_len=4, **options)
    manager = fp8.Fp8Manager(layer, recipe) if managed else None
    for amax, scale in zip([8, 1, 2, 3, 4], scales, strict=True):
        with fp8.autocast(recipe=recipe):
            y = layer(torch.full((2, 16), -float(amax)))
        y.backward(torch.full_like(y, amax * 128))
        if manager:
            manager.update()
        assert [
            layer.fp8_meta[f"scaling_{way}"].scale[0] for way in ("fwd", "bwd")
        ] == pytest.approx([scale] * 2)
    assert history(layer)[:, 0].tolist() == [0, 2, 3, 4]
    assert history(layer, "bwd")[:, 0].tolist() == [0, 256, 384, 512]


def test_without_a_manager_scales_move_on_tes_timing():
    layer = layers.Linear(16, 16)
    with fp8.autocast(recipe=DELAYED):
        with fp8.autocast(recipe=DELAYED):
            y = layer(torch.full((2, 16), 2.0))
        with fp8.autocast(enabled=False):
            assert_equal(
                layer(draw(2, 16) * 99),
                torch.nn.functional.linear(draw(2, 16) * 99, layer.weight, layer.bias),
            )
        y = y + layer(torch.ones(2, 16))  # a shared layer is rolled once
        assert history(layer)[:, 0].tolist() == [2, 0, 0, 0]
    assert history(layer)[:, 0].tolist() == [0, 0, 0, 2] and not history(layer, "bwd").any()
    y.sum().backward()
    assert history(layer, "bwd")[:, 0].tolist() == [0, 0, 0, 1]


def test_a_manager_takes_the_largest_amax_of_a_step_and_rolls_only_what_ran():
    model = two_layers()
    manager = fp8.Fp8Manager(model, DELAYED)
    train_once(model, draw(2, 16))
    manager.update()
    idle = fp8_state(model[2])
    for size in (3.0, 7.0, 5.0):
        train_once(model[0], torch.full((2, 16), size))
    assert not manager.update() and history(model[0])[-1, 0] == 7
    assert_equal(fp8_state(model[2]), idle)
    with pytest.raises(ps.ArgumentError, match="recipe=manager.recipe"):
        train_once(model, draw(2, 16), fp8.DelayedScaling(amax_history_len=4, margin=1))


def evaluate(run):
    run.model.eval()
    for mode in (nullcontext, torch.no_grad, torch.inference_mode):
        with mode(), fp8.autocast(recipe=DELAYED):
            run.model(draw(8, 16) * 1e3)
    train_once(run.model, draw(8, 16) * 1e3)
    run.model.train().zero_grad()


def raise_inside_a_region(run):
    raised = pytest.raises(KeyError, match="planted")
    with raised, fp8.autocast(recipe=DELAYED), fp8.autocast(recipe=DELAYED):
        run.model(draw(8, 16) * 1e3)
        raise KeyError("planted")


def use_another_thread(run):
    with fp8.autocast(recipe=DELAYED), ThreadPoolExecutor(1) as thread:
        # `result` raises what the thread has raised.
        thread.submit(run.model, draw(8, 16) * 1e3).result()
        thread.submit(lambda: Run(False).train(7)).result()


def run_other_recipes(run):
    for recipe in (RECIPES["current"], RECIPES["block"]):
        train_once(run.model, draw(8, 16) * 1e3, recipe)
    run.model.zero_grad()


DISTURBANCES = {
    "evaluation": evaluate,
    "exception": raise_inside_a_region,
    "thread": use_another_thread,
    "other recipes": run_other_recipes,
    "other model": lambda run: Run(False).train(5, 6),
    "a trained copy": lambda run: Run(False, copy.deepcopy(run.model)).train(5, 6),
    "conversions": lambda run: run.model.double().to("cpu").float(),
}


@both_modes
@pytest.mark.parametrize("disturbance", DISTURBANCES)
def test_the_state_is_not_disturbed_by(managed, disturbance):
    run = Run(managed)
    run.train(0, 1)
    DISTURBANCES[disturbance](run)
    assert_equal(run.train(2, 3), Run(managed).train(0, 1, 2, 3))


@both_modes
def test_the_state_stays_float32_and_follows_the_device(managed):
    run = Run(managed)
    run.train(0)
    before = fp8_state(run.model)
    assert_equal(fp8_state(run.model.bfloat16()), before)
    assert not list(run.model.buffers())
    assert history(run.model.to("meta")[0]).is_meta
    run.model.float().to_empty(device="cpu")
    for layer in run.model[::2]:
        layer.reset_parameters()
    run.optimizer.param_groups[0]["params"] = list(run.model.parameters())
    assert_equal(run.train(0, 1), Run(managed).train(0, 1))


def test_a_copy_made_with_its_manager_is_managed_by_the_copy():
    model = two_layers()
    twin, manager = copy.deepcopy((model, original := fp8.Fp8Manager(model, DELAYED)))
    train_once(twin, torch.ones(2, 16))
    assert history(twin[0])[0, 0] == 1
    manager.update(), original.update()
    assert history(twin[0])[-1, 0] == 1 and not history(model[0]).any()


@both_modes
def test_a_frozen_layer_has_forward_scales_only(managed):
    run = Run(managed)
    run.model[0].requires_grad_(False)
    run.train(0)
    assert (
        history(run.model[0]).any()
        and not history(run.model[0], "bwd").any()
        and history(run.model[2], "bwd").any()
    )


@both_modes
def test_a_deleted_model_frees_its_state(managed):
    run = Run(managed)
    run.train(0)
    state = weakref.ref(history(run.model[0]))
    del run
    gc.collect()
    assert state() is None


def test_calibration_sets_scales_without_casting():
    layer, x = layers.Linear(16, 16).eval(), draw(8, 16) * 1e4
    with torch.no_grad():
        expected = layer(x)
        with fp8.autocast(enabled=False, calibrating=True, recipe=DELAYED):
            assert_equal(layer(x), expected)
        assert history(layer)[-1, :2].tolist() == [x.abs().max(), layer.weight.abs().max()]
        with fp8.fp8_autocast(fp8_recipe=DELAYED):  # at scale 1 these inputs would saturate
            assert (layer(x) - expected).norm() < 0.06 * expected.norm()


def through_torch(state):
    torch.save(state, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=True)


@both_modes
@pytest.mark.parametrize(
    "store", [through_torch, lambda state: safetensors.torch.load(safetensors.torch.save(state))]
)
@pytest.mark.parametrize("manager_first", [False, True])
def test_a_resumed_run_is_bit_identical(managed, store, manager_first):
    stored, model = store(Run(managed).train(0, 1, 2)), two_layers()
    run = Run(managed, model) if manager_first else None
    model.load_state_dict(stored)
    assert_equal((run or Run(managed, model)).train(3, 4), Run(managed).train(0, 1, 2, 3, 4))


@both_modes
def test_a_state_dict_without_fp8_loads_strictly_as_fresh_state(managed):
    run = Run(managed)
    run.train(5)
    trained = fp8_state(run.model)
    run.model.load_state_dict({}, strict=False)
    assert_equal(fp8_state(run.model), trained)
    run.model.load_state_dict(two_layers().state_dict())
    assert_equal(run.train(0, 1), Run(managed).train(0, 1))


def test_another_history_length_is_an_error_that_names_both():
    stored, longer = Run(False).train(0), fp8.DelayedScaling(amax_history_len=16)
    run = Run(True, recipe=longer)
    before = copy.deepcopy(run.model.state_dict())
    with pytest.raises(ps.ArgumentError, match="length 16, .* amax_history_len=4"):
        run.model.load_state_dict(stored)
    assert_equal(run.model.state_dict(), before)
    model = two_layers()
    model.load_state_dict(stored)
    with pytest.raises(ps.ArgumentError, match="length 4, .* amax_history_len=16"):
        train_once(model, draw(2, 16), longer)


def test_an_update_takes_as_many_operations_for_a_hundred_layers_as_for_two():
    counts = []
    for depth in (2, 100):
        model = torch.nn.Sequential(*(layers.Linear(16, 16) for _ in range(depth)))
        manager = fp8.Fp8Manager(model, DELAYED)
        train_once(model, draw(2, 16))
        with Operations() as operations:
            manager.update()
        counts.append(len(operations.calls))
    assert counts[0] == counts[1] > 0


@pytest.mark.parametrize("name", RECIPES)
def test_nothing_waits_for_the_host(name):
    """A meta tensor has no values, so any look at one would raise."""
    model = layers.TransformerLayer(32, 64, 2, device="meta")
    manager = fp8.Fp8Manager(model, DELAYED) if name == "delayed" else None
    train_once(model, torch.empty(8, 2, 32, device="meta"), RECIPES[name])
    assert all(parameter.grad.is_meta for parameter in model.parameters())
    assert manager is None or manager.update().is_meta


@pytest.mark.parametrize(
    "kind",
    [fp8.DelayedScaling, fp8.Float8CurrentScaling, fp8.Float8BlockScaling, fp8.MXFP8BlockScaling],
)
def test_a_pickled_recipe_names_no_private_module(kind):
    stored = pickle.dumps(kind())
    assert b"fp8._" not in stored
    assert pickle.loads(stored) == kind()
