"""`fp8.monitor`, on casts whose losses are known."""

import contextlib
import math

import pytest
import torch

import fp8
import layers
import parallel_state as ps
from tests.fp8_tests.common import DELAYED, RECIPES, assert_equal, draw, train_once, two_layers


def test_a_spike_shows_as_saturation_in_its_layer_alone():
    model, x = two_layers(), draw(64, 16)
    for _ in range(2):
        train_once(model, x)
    spiked = x * torch.tensor([1000.0] * 16 + [1.0] * 48)[:, None]
    with fp8.monitor(model) as monitor:
        train_once(model, spiked)
    report = monitor.report()
    amax, scale, saturated, underflowed = report["0"]["input"]
    assert amax == spiked.abs().max() and scale == pytest.approx(448 / x.abs().max())
    assert saturated == (spiked.abs() > x.abs().max()).sum() / x.numel() > 0.24 and underflowed == 0
    assert report["0"]["weight"].saturated == report["2"]["weight"].saturated == 0
    first_row = str(report).splitlines()[1].split()
    assert first_row[:2] == ["0", "input"]
    assert f"{saturated:.2%}" in first_row


@pytest.mark.parametrize(("name", "share"), [("current", 0.5), ("block", 0.25), ("mxfp8", 0.0)])
def test_small_values_beside_large_ones_show_as_underflow(name, share):
    x = torch.ones(2, 128)
    x[0, 64:] = x[1, :64] = 1e-7
    x[1, 64:] = 0  # which loses nothing
    layer = layers.Linear(128, 16, name="a")
    with fp8.monitor(layer) as monitor:
        train_once(layer, x, RECIPES[name])
    reading = monitor.report()["a"]["input"]
    assert (reading.amax, reading.saturated, reading.underflowed) == (1, 0, share)
    assert reading.scale == pytest.approx(448 if name == "current" else 256)


@pytest.mark.parametrize("name", RECIPES)
def test_it_changes_no_result_and_counts_a_recomputation_once(name):
    def run(monitored, call):
        layer = layers.LayerNormMLP(16, 32, activation="swiglu", bias=False, name="a")
        with fp8.monitor(layer) if monitored else contextlib.nullcontext() as monitor:
            train_once(lambda x: call(layer, x), draw(8, 16) * 1e-3, RECIPES[name])
            train_once(layer, draw(24, 16, seed=1), RECIPES[name])
        return [
            layer.state_dict(),
            [p.grad for p in layer.parameters()],
        ], monitor and monitor.report()

    expected, _ = run(False, lambda layer, x: layer(x))
    found, report = run(True, lambda layer, x: layer(x))
    assert_equal(found, expected)
    assert list(report["a"]) == [
        f"{fc}_{kind}" for fc in ("fc1", "fc2") for kind in ("input", "weight", "gradient")
    ]
    assert run(True, layers.checkpoint)[1] == report


@pytest.mark.parametrize("name", RECIPES)
def test_an_overflow_is_an_infinite_amax(name):
    model, x = two_layers(), draw(4, 16)
    x[0, 0] = math.nan
    with fp8.monitor(model) as monitor:
        train_once(model, x, RECIPES[name])
    assert (
        monitor.report()["0"]["input"].amax == math.inf
        and monitor.report()["0"]["input"].saturated > 0
    )


def test_outside_its_scope_it_runs_no_operation():
    def operations(model):
        with torch.profiler.profile() as profile:
            train_once(model, draw(4, 16), RECIPES["current"])
        return [event.name for event in profile.events()]

    model = two_layers()
    operations(model), model.zero_grad()
    before = operations(model)
    with fp8.monitor(model) as monitor:
        assert len(operations(model)) > len(before)
    report = monitor.report()
    model.zero_grad()
    assert operations(model) == before and monitor.report() == report


def test_unnamed_layers_go_by_their_path_and_scopes_do_not_nest():
    model = torch.nn.ModuleDict({"used": layers.Linear(16, 16), "idle": layers.Linear(16, 16)})
    with fp8.monitor(model) as monitor:
        assert str(monitor.report()) == "No layer has cast anything to FP8."
        train_once(model["used"], draw(4, 16), DELAYED)
        with pytest.raises(ps.StateError, match="already"), fp8.monitor(model["idle"]):
            pass
    assert list(monitor.report()) == ["used"]


def test_a_layer_whose_path_is_anothers_name_does_not_replace_it():
    model = torch.nn.Sequential(*(layers.Linear(16, 16, name="1") for _ in range(2)))
    with fp8.monitor(model) as monitor:
        train_once(model, torch.full((4, 16), 3.0), RECIPES["current"])
    report = monitor.report()
    assert list(report) == ["1", "1 at 1"]
    assert report["1"]["input"].amax == 3


@pytest.mark.parametrize("name", ["current", "block"])
@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_a_compiled_layer_reports_a_gradient_that_only_its_weights_product_uses(device, name):
    layer = layers.Linear(32, 32, name="a", device=device)
    with fp8.monitor(layer) as monitor:
        compiled = torch.compile(layer, backend="aot_eager", fullgraph=True)
        train_once(compiled, draw(32, 32).to(device), RECIPES[name])
    assert list(monitor.report()["a"]) == ["input", "weight", "gradient"]
