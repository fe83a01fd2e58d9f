"""Delayed scaling and a router's bias under a pipeline: tied layers, and stages with no layer."""

import pytest
import torch
import torch.distributed as dist
from torch import nn

import fp8
import layers
import parallel_state as ps
from tests.experts.common import moe
from tests.fp8_tests.common import DELAYED, draw, fp8_state
from tests.ranks import on_ranks, run_ranks
from tests.training.common import alone, place_in, start


class Residual(nn.Sequential):
    def forward(self, x):
        return x + 4 * super().forward(x)


def pipeline_of(modules):
    """Of this stage's share of `modules`."""
    stage, stages = place_in("pp")
    each = len(modules) // stages
    model = layers.data_parallel(nn.Sequential(*modules[stage * each : (stage + 1) * each]))
    return model, layers.Pipeline(model, lambda y, _: y.square().sum() / 256, microbatches=4)


def step(pipeline, seed=0):
    replica, replicas = place_in("dp")
    batches = draw(4, 8, 2, 8, seed=seed).chunk(replicas, 2)[replica]
    pipeline.step(list(batches), [None] * 4)


def train_tied(build, recipe):
    """The state of the first and last of four blocks, which are one layer, and the loads."""
    layer = build()
    others = [layers.Linear(8, 8, name=name) for name in "ab"]
    model, pipeline = pipeline_of([Residual(one) for one in (layer, *others, layer)])
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    manager = recipe and fp8.Fp8Manager(model, recipe)
    balancer = layers.Balancer(model)
    for seed in range(3):
        with balancer.step(64), fp8.autocast(recipe is not None, recipe=recipe):
            step(pipeline, seed)
        optimizer.step()
        optimizer.zero_grad()
        balancer.update()
        if manager:
            manager.update()
    loads = {name: report.load for name, report in balancer.report().items()}
    return layer.state_dict(), loads


def mixture():
    return moe(params_dtype=torch.float32, bias_update_rate=0.01, aux_loss_coeff=0.1)


def train_tied_as_alone(rank, pp):
    start(pp=pp)
    for build, recipe in [
        (mixture, None),
        (mixture, DELAYED),
        (lambda: layers.LayerNormMLP(8, 16, name="mlp"), DELAYED),
    ]:
        found, expected = train_tied(build, recipe), alone(train_tied, build, recipe)
        if place_in("pp")[0] in (0, pp - 1):
            torch.testing.assert_close(found, expected, rtol=1e-3, atol=1e-6)


@pytest.mark.parametrize(
    ("world_size", "pp"), [(2, 2), *(pytest.param(4, pp, marks=pytest.mark.slow) for pp in (2, 4))]
)
def test_a_tied_layer_has_the_one_state_of_one_process(world_size, pp):
    run_ranks(world_size, train_tied_as_alone, pp)


@on_ranks(2)
def test_a_tied_bias_starts_equal_and_what_would_part_the_scales_is_refused(rank):
    start(pp=2)
    layer = mixture()
    layer.router_bias.fill_(0.1 + rank)
    layers.GradientSync(layer)
    assert (layer.router_bias == 0.1).all()

    layer = layers.Linear(8, 8, name="tied")
    sync, manager = layers.GradientSync(layer), fp8.Fp8Manager(layer, DELAYED)
    with fp8.autocast(enabled=False, calibrating=True, recipe=DELAYED):
        layer.eval()(torch.full((2, 8), 1.0 + rank))
    with pytest.raises(ps.StateError, match=r"Call update\(\) after"):
        manager.update()
    sync.finish()
    manager.update()
    assert fp8_state(layer)["fp8_meta.scaling_fwd.scale"][0] == 448 / 2

    _, pipeline = pipeline_of([layers.Linear(8, 8, name="tied")] * 2)
    refused = pytest.raises(ps.ParallelStateError, match="Make an fp8.Fp8Manager on every stage")
    with refused, fp8.autocast(recipe=DELAYED):
        step(pipeline)


def test_a_manager_needs_a_layer():
    with pytest.raises(ps.ArgumentError, match="Replace each torch.nn.Linear"):
        fp8.Fp8Manager(nn.Sequential(nn.Linear(8, 8), layers.LayerNorm(8)), DELAYED)


@on_ranks(2)
def test_a_manager_needs_a_layer_on_one_stage_only(rank):
    refused = pytest.raises(ps.ArgumentError, match="no layer that can run in FP8")
    with refused:
        fp8.Fp8Manager(nn.Linear(8, 8), DELAYED)
    stage_of_another_pipeline = [dist.new_group([member]) for member in range(2)][rank]
    fp8.Fp8Manager(nn.Linear(8, 8), DELAYED, amax_reduction_group=stage_of_another_pipeline)
    start(tp=2)
    with refused:
        fp8.Fp8Manager(nn.Linear(8, 8), DELAYED)

    def train(first, has_manager=True):
        model, pipeline = pipeline_of([first, nn.Linear(8, 8)])
        manager = fp8.Fp8Manager(model, DELAYED) if has_manager else None
        step(pipeline)
        return manager and manager.update()

    start(pp=2)
    assert not train(layers.Linear(8, 8))
    with refused:
        train(nn.Linear(8, 8))
    assert not train(layers.Linear(8, 8), has_manager=rank == 1)
