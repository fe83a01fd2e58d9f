"""The balancing losses under a loss scale, and when the router's bias must stay."""

import pytest
import torch
import torch.utils.checkpoint
from torch import nn

import fp8
import layers
import parallel_state as ps
from tests import null_gpu
from tests.experts.common import DOUBLE, HIDDEN, dense_moe, moe
from tests.layer_tests.cases import draw
from tests.ranks import on_ranks
from tests.training.common import alone, place_in, start, whole_gradients

LOSSES = {"aux_loss_coeff": 0.5, "z_loss_coeff": 0.1}
X = draw(8, 2, HIDDEN)
TOKENS = 16


def reentrant(layer, x):
    return torch.utils.checkpoint.checkpoint(layer, x, use_reentrant=True)


def loss_of(y):
    return y.square().sum() / TOKENS


def assert_gradient_of_the_formula(layer):
    weights = {name: p.detach().requires_grad_() for name, p in layer.named_parameters()}
    padding = torch.zeros(X.shape[:2], dtype=torch.bool)
    y, aux, z, _ = dense_moe(X, weights, padding=padding, bounds=[0, len(X)], **LOSSES)
    (expected,) = torch.autograd.grad(loss_of(y) + aux + z, weights["router_weight"])
    torch.testing.assert_close(layer.router_weight.grad, expected)


@pytest.mark.parametrize("through", [nn.Module.__call__, layers.checkpoint, reentrant])
@pytest.mark.parametrize("passes_scale", [False, True])
def test_a_scalers_factor_is_applied_once(through, passes_scale):
    layer = moe(**LOSSES)
    optimizer = torch.optim.SGD(layer.parameters(), 0.1)
    balancer = layers.Balancer(layer)
    scaler = layers.GradScaler(layer, init_scale=1024, growth_interval=1)
    idle = layers.GradScaler(layer, init_scale=2), layers.GradScaler(moe())
    idle[1].scale(torch.ones(()))
    for is_scaled in (True, False, True):
        given = {"loss_scale": scaler.get_scale()} if passes_scale and is_scaled else {}
        with balancer.step(TOKENS, **given):
            loss = loss_of(through(layer, X.clone().requires_grad_()))
        (scaler.scale(loss) if is_scaled else loss).backward()
        if is_scaled:
            scaler.unscale_(optimizer)
        assert_gradient_of_the_formula(layer)
        if is_scaled:
            scaler.step(optimizer)
            scaler.update()
        optimizer.zero_grad()
    assert scaler.get_scale() == 4096


def test_torchs_scaler_needs_its_scale_passed():
    def step(layer, passes_scale=False, **options):
        optimizer = torch.optim.SGD(layer.parameters(), 0)
        optimizer.zero_grad()
        scaler = torch.amp.GradScaler("cpu", **options)
        given = {"loss_scale": scaler.get_scale()} if passes_scale else {}
        with layers.Balancer(layer).step(TOKENS, **given):
            scaler.scale(loss_of(layer(X))).backward()
        scaler.step(optimizer)

    layer = moe(**LOSSES)
    with pytest.raises(ps.StateError, match=r"Use layers.GradScaler\(model\), or pass"):
        step(layer)
    step(moe(bias_update_rate=0.1))  # another model, which has no loss to scale
    for options in ({"enabled": False}, {"passes_scale": True, "init_scale": 1}):
        step(layer, **options)
        assert_gradient_of_the_formula(layer)
    step(layer, passes_scale=True)
    assert_gradient_of_the_formula(layer)


@on_ranks(2)
def test_every_stage_follows_the_scaler_that_only_the_last_one_calls(rank):
    def gradients(has_scaler, calls_it=True, **given):
        modules = [moe(**LOSSES), layers.Linear(HIDDEN, HIDDEN, name="last", **DOUBLE)]
        model = nn.Sequential(*(modules if place_in("pp")[1] == 1 else [modules[rank]]))
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        scaler = layers.GradScaler(model, enabled=has_scaler)
        scale = scaler.scale if calls_it else torch.clone
        pipeline = layers.Pipeline(model, lambda y, _: scale(loss_of(y)), microbatches=2)
        with layers.Balancer(model).step(TOKENS, **given):
            pipeline.step(X.chunk(2, 1), [None] * 2)
        if calls_it:
            scaler.unscale_(optimizer)
        return whole_gradients(model)

    start(pp=2)
    expected = alone(gradients, False)
    torch.testing.assert_close(gradients(True), expected)
    torch.testing.assert_close(gradients(True, loss_scale=2.0**16), expected)
    torch.testing.assert_close(gradients(True, calls_it=False, loss_scale=1), expected)
    with pytest.raises(ps.StateError, match="the last stage did not call its scale"):
        gradients(True, calls_it=False)


@pytest.mark.gpu(only="null")
@on_ranks(2, backend="nccl", timeout=300)
def test_neither_a_scaler_nor_a_tie_adds_a_wait_for_the_device(rank):
    start(pp=2)
    options = {"params_dtype": torch.float32, "device": "cuda", "backend": "torch"}
    layer = moe(**LOSSES, bias_update_rate=0.1, **options)
    scaler, balancer = layers.GradScaler(layer), layers.Balancer(layer)
    manager = fp8.Fp8Manager(layer, fp8.DelayedScaling())
    pipeline = layers.Pipeline(
        layer,
        lambda y, _: scaler.scale(loss_of(y)),
        microbatches=2,
        activation_shape=(len(X), 1, HIDDEN),
    )
    inputs = X.float().cuda().chunk(2, 1)
    for _ in range(6):  # past the steps that the audit looks at
        with null_gpu.counting_host_waits() as waits:
            with balancer.step(TOKENS), fp8.autocast(recipe=manager.recipe):
                pipeline.step(inputs, [None] * 2)
            manager.update()
    assert set(waits) == {"dispatch.py: of", "balancer.py: _require_one_scale"}


@on_ranks(2)
def test_the_bias_is_frozen_and_thawed_with_the_router(rank):
    start()
    for wrapping in ({}, {"fsdp": True}, {"param_dtype": torch.bfloat16}):
        layer = moe(bias_update_rate=0.1, params_dtype=torch.float32).requires_grad_(False)
        adapter = layers.Linear(HIDDEN, HIDDEN, name="adapter")
        model = layers.data_parallel(nn.Sequential(adapter, layer), **wrapping)
        x = X.float().chunk(2, 1)[rank]
        loss_of(model(x)).backward()  # which needs no balancer
        balancer = layers.Balancer(model)
        for trains in (False, True):
            layer.requires_grad_(trains)
            with balancer.step(TOKENS):
                loss_of(model(x)).backward()
            balancer.update()
            assert layer.router_bias.any() == trains


def test_a_reentrant_checkpoint_under_no_grad_does_not_train():
    layer = moe(bias_update_rate=0.1)
    x = X.clone().requires_grad_()
    with torch.no_grad():
        reentrant(layer, x)  # which needs no balancer
    balancer = layers.Balancer(layer)
    with balancer.step(TOKENS):
        with torch.no_grad():
            reentrant(layer, x)
        reentrant(lambda x: reentrant(layer, x), x).sum().backward()
    assert balancer.report()[""].load.sum() == 2 * TOKENS


def test_an_assigned_bias_stays_float32():
    layer = moe(bias_update_rate=1e-3)
    state = {name: tensor.bfloat16() for name, tensor in layer.state_dict().items()}
    layer.load_state_dict(state, assign=True)
    assert layer.router_bias.dtype == torch.float32
