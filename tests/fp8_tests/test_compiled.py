"""Compiled layers against eager ones: under Inductor for numbers, and traced for FP8 state."""

import functools
import math

import pytest
import torch
from functorch.compile import make_boxed_func
from torch._dynamo.backends.common import aot_autograd

import fp8
import layers
import parallel_state as ps
from tests.fp8_tests.common import (
    DELAYED,
    RECIPES,
    assert_equal,
    draw,
    fp8_state,
    history,
    train_once,
    two_layers,
)
from tests.ranks import on_ranks
from tests.vendors.compare import assert_same

on_each_device = pytest.mark.parametrize(
    "device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]
)
traced = functools.partial(torch.compile, fullgraph=True, backend="aot_eager")


def train(model, function, recipe, inputs):
    """Each step's results, of two microbatches.

    From the second step on, nothing may be compiled anew.
    """
    manager = fp8.Fp8Manager(model, recipe) if recipe == DELAYED else None
    results = {}
    for step, x in enumerate(inputs):
        model.zero_grad()
        with torch.compiler.set_stance("fail_on_recompile" if step else "default"):
            for size in (1, 0.5):
                y = train_once(function, (x * size).requires_grad_(), recipe)
        if manager is not None:
            results[f"{step} overflowed"] = manager.update().float()
        gradients = {name: parameter.grad for name, parameter in model.named_parameters()}
        results |= {
            f"{step} {name}": value
            for name, value in {"y": y, **gradients, **fp8_state(model)}.items()
        }
    return results


def mlp():
    return layers.LayerNormMLP(
        32, 64, activation="swiglu", normalization="RMSNorm", bias=False, name="a"
    )


@pytest.mark.slow
@on_each_device
@pytest.mark.parametrize("name", RECIPES)
def test_inductor_makes_one_graph_with_eager_modes_numbers_and_shows_an_overflow(device, name):
    inputs = [draw(16, 32, seed=seed).to(device) * size for seed, size in enumerate((1, 4, 2))]
    ours, theirs = (layers.Linear(32, 48, name="a", device=device) for _ in range(2))
    compiled = torch.compile(ours, fullgraph=True)
    found = train(ours, compiled, RECIPES[name], inputs)
    assert_same(
        found, train(theirs, theirs, RECIPES[name], inputs), 1e-5 if device == "cpu" else 0.02
    )

    inputs[0][3, 5] = math.inf
    spoiled = train(ours, compiled, RECIPES[name], inputs[:1])
    assert not spoiled["0 y"][3].isfinite().any() and not spoiled["0 weight"].isfinite().all()
    assert name != "delayed" or spoiled["0 overflowed"]


@pytest.mark.slow
@on_ranks(2, timeout=400)
def test_inductor_compiles_a_parallel_block_under_managed_delayed_scaling(rank):
    ps.initialize_model_parallel(2, use_fp8=True)
    options = {
        "set_parallel_mode": True,
        "sequence_parallel": True,
        "hidden_dropout": 0,
        "attention_dropout": 0,
    }
    ours, theirs = (
        layers.TransformerLayer(32, 32, 2, bias=False, name="a", **options) for _ in range(2)
    )
    inputs = [draw(4, 2, 32, seed=2 * step + rank) for step in range(3)]
    found = train(ours, torch.compile(ours, fullgraph=True), DELAYED, inputs)
    assert_same(found, train(theirs, theirs, DELAYED, inputs), 0.02)
    assert history(ours.layernorm_mlp, "bwd")[-3:, 0].all()


def with_its_own_region(model):
    def forward(x):
        with fp8.autocast(recipe=DELAYED):
            return model(x)

    return traced(forward)


WAYS = {
    "alone": traced,
    "inside a checkpoint": lambda model: functools.partial(layers.checkpoint, traced(model)),
    "around a checkpoint": lambda model: traced(lambda x: layers.checkpoint(model, x)),
    "around a region": with_its_own_region,
}


@pytest.mark.parametrize("way", WAYS)
def test_a_graph_gives_eager_modes_results_and_amax_histories(way):
    ours, theirs, inputs = mlp(), mlp(), [draw(8, 32, seed=seed) * (seed + 1) for seed in range(3)]
    assert_equal(
        train(ours, WAYS[way](ours), DELAYED, inputs), train(theirs, theirs, DELAYED, inputs)
    )


@pytest.mark.slow
@pytest.mark.parametrize("name", ["delayed", "current"])
def test_inductor_compiles_the_native_product_with_its_padding(name, monkeypatch):
    ours, theirs = (layers.Linear(24, 40, name="a") for _ in range(2))
    inputs = [draw(7, 24, seed=seed) for seed in range(2)]
    expected = train(theirs, theirs, RECIPES[name], inputs)
    monkeypatch.setattr("fp8._casts.products.has_fp8_cores", lambda device: True)
    assert_same(
        train(ours, torch.compile(ours, fullgraph=True), RECIPES[name], inputs), expected, 1e-3
    )


@pytest.mark.slow
@pytest.mark.parametrize("name", ["block", "mxfp8"])
def test_native_block_products_are_traced_into_one_graph(name, monkeypatch):
    monkeypatch.setattr("fp8._casts.block_products.has_block_cores", lambda *_: True)
    monkeypatch.setattr("fp8._casts.block_products._trial", lambda *_: None)
    monkeypatch.setattr("fp8._casts.block_products.trial_results", {})
    monkeypatch.setattr("fp8._casts.trial.trial_results", {})
    graphs = []
    backend = aot_autograd(
        fw_compiler=lambda graph, _: graphs.append(graph.code) or make_boxed_func(graph)
    )
    layer = torch.compile(layers.Linear(200, 300, device="meta"), fullgraph=True, backend=backend)
    train_once(layer, torch.empty(70, 200, device="meta", requires_grad=True), RECIPES[name])
    assert [code.count("parallel_state.block_product") for code in graphs] == [1, 2]


def test_one_graph_serves_every_layer_and_a_layer_may_run_twice():
    def results(wrap):
        model = torch.nn.ModuleList(layers.Linear(16, 16, name=str(index)) for index in range(2))
        manager, twice = fp8.Fp8Manager(model, DELAYED), wrap(lambda layer, x: layer(layer(x) * 7))
        for index, layer in enumerate(model):
            with torch.compiler.set_stance("fail_on_recompile" if index else "default"):
                train_once(functools.partial(twice, layer), draw(4, 16, seed=index))
        manager.update()
        return fp8_state(model)

    assert_equal(results(traced), results(lambda function: function))


@pytest.mark.slow
def test_evaluation_records_nothing_and_a_failed_region_is_undone():
    model = two_layers()
    manager, compiled = fp8.Fp8Manager(model, DELAYED), traced(model)
    with pytest.raises(KeyError, match="planted"), fp8.autocast(recipe=DELAYED):
        compiled(draw(4, 16))
        assert history(model[0])[0, 0] > 0
        raise KeyError("planted")
    model.eval()
    train_once(compiled, draw(4, 16))
    manager.update()
    assert not history(model[0]).any() and not history(model[0], "bwd").any()


@pytest.mark.slow
def test_without_a_manager_the_graph_breaks_and_the_numbers_hold():
    ours, theirs = two_layers(), two_layers()
    compiled = torch.compile(ours, backend="aot_eager")
    for seed in range(3):
        assert_equal(
            train_once(compiled, draw(4, 16, seed=seed)), train_once(theirs, draw(4, 16, seed=seed))
        )
    assert_equal(fp8_state(ours), fp8_state(theirs))
    torch.compiler.reset()
    with pytest.raises(Exception, match="one graph only with an fp8.Fp8Manager"):
        train_once(traced(ours), draw(4, 16))


@pytest.mark.slow
@pytest.mark.parametrize("name", ["delayed", "block"])
def test_the_monitor_and_the_cache_work_around_a_graph(name):
    def report(wrap):
        model = mlp()
        with fp8.monitor(model) as monitor, fp8.cache_weights(model):
            train(model, wrap(model), RECIPES[name], [draw(8, 32)])
        return monitor.report()

    assert report(traced) == report(lambda model: model) != {}
