"""Gradients under delayed scaling, before any amax has given them a scale."""

import functools
import math

import pytest
import torch
import torch.utils.checkpoint
from torch import nn

import fp8
import layers
from fp8._delayed.host_flags import HostFlags
from tests import null_gpu
from tests.experts.common import moe
from tests.fp8_tests.common import (
    DELAYED,
    assert_equal,
    both_modes,
    draw,
    fp8_state,
    history,
    two_layers,
)
from tests.kernels.common import interpreted
from tests.ranks import on_ranks
from tests.training.common import alone, place_in, relative_error, start, whole_gradients

TOKENS = 2**22  # of a large batch, whose mean loss has gradients that E5M2 rounds to zero
NEAR = 0.2


def mlp(**options):
    return layers.LayerNormMLP(32, 64, name="mlp", **{"bias": False, **options})


def gradients(model, recipe=DELAYED, function=None, factor=1 / TOKENS):
    """Of the input and of the parameters. A `recipe` of None is high precision."""
    x = draw(16, 2, 32).to(next(model.parameters()).device).requires_grad_()
    model.zero_grad()
    with fp8.autocast(recipe is not None, recipe=recipe):
        y = model(x) if function is None else function(x)
    (y.square().sum() * factor).backward()
    return {"x": x.grad} | {n: p.grad for n, p in model.named_parameters() if p.requires_grad}


def assert_near_high_precision(model, function=None, recipe=DELAYED):
    found = gradients(model, recipe, function)
    assert 1e-3 < relative_error(found, gradients(model, None)) < NEAR


def test_the_scale_is_the_largest_power_of_two_that_fits():
    layer = layers.Linear(16, 16, bias=False, init_method=nn.init.eye_)
    x, grad = torch.ones(8, 16, requires_grad=True), draw(8, 16) * 1e-9
    with fp8.autocast(recipe=DELAYED):
        layer(x).backward(grad)
    scale = 2.0 ** math.floor(math.log2(57344 / grad.abs().max()))
    assert_equal(x.grad, (grad * scale).to(torch.float8_e5m2).float() / scale)
    assert history(layer, "bwd")[-1, 0] == grad.abs().max()

    # From now on the history decides, so larger values saturate.
    x.grad = None
    with fp8.autocast(recipe=DELAYED):
        layer(x).backward(grad * 1000)
    torch.testing.assert_close(x.grad.abs().max(), grad.abs().max(), rtol=1e-5, atol=0)


WAYS = {
    "plain": lambda model: model,
    "recomputed": lambda model: functools.partial(layers.checkpoint, model),
    "reentrant": lambda model: functools.partial(
        torch.utils.checkpoint.checkpoint, model, use_reentrant=True
    ),
}


@both_modes
@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("bias", [False, True], ids=["fused cast", "separate cast"])
@pytest.mark.parametrize("fp8_format", [fp8.Format.HYBRID, fp8.Format.E4M3], ids=["e5m2", "e4m3"])
def test_the_first_steps_of_a_large_batch(managed, way, bias, fp8_format):
    model = mlp(bias=bias)
    recipe = fp8.DelayedScaling(fp8_format=fp8_format, amax_history_len=1 + bias)
    manager = fp8.Fp8Manager(model, recipe) if managed else None
    for _ in range(3):
        assert_near_high_precision(model, WAYS[way](model), recipe=recipe)
        if manager:
            manager.update()


def zero_amax(model, step):
    step(factor=0)


def overflow(model, step):
    step(factor=math.inf)


def forward_passes_alone(model, step):
    with fp8.autocast(recipe=DELAYED):
        model.requires_grad_(False)(draw(4, 32))
    model.requires_grad_(True)


def load_without_history(model, step):
    step(factor=1), step(factor=1)
    model.load_state_dict(mlp().state_dict())


def load_of_an_unused_state(model, step):
    step(factor=1), step(factor=1)
    fp8.Fp8Manager(unused := mlp(), DELAYED)
    model.load_state_dict(unused.state_dict())


def reset(model, step):
    step(factor=1e9), step(factor=1e9)
    model.reset_parameters()


def through_meta(model, step):
    step(factor=1), step(factor=1)
    state = mlp().state_dict()
    model.to("meta").to_empty(device="cpu")
    for name, parameter in model.named_parameters():
        parameter.data.copy_(state[name])


PASTS = [
    zero_amax,
    overflow,
    forward_passes_alone,
    load_without_history,
    load_of_an_unused_state,
    reset,
    through_meta,
]


def follow_a_past(past, model, managed, function=None):
    manager = fp8.Fp8Manager(model, DELAYED) if managed else None

    def step(factor):
        gradients(model, function=function, factor=factor)
        if manager:
            manager.update()

    past(model, step)
    assert_near_high_precision(model, function)


@both_modes
@pytest.mark.parametrize("past", PASTS)
def test_a_past_that_leaves_no_history(managed, past):
    follow_a_past(past, mlp(), managed)


@both_modes
@pytest.mark.parametrize("has_history", [False, True])
def test_a_frozen_model_in_evaluation_mode(managed, has_history):
    model = mlp()
    manager = fp8.Fp8Manager(model, DELAYED) if managed else None
    if has_history:  # of gradients that were far larger
        gradients(model, factor=1e9)
        if manager:
            manager.update()
    model.requires_grad_(False).eval()
    assert_near_high_precision(model)
    before = fp8_state(model)
    if manager:
        manager.update()
    assert_near_high_precision(model)
    assert_equal(fp8_state(model), before)


@pytest.mark.slow
@pytest.mark.parametrize("backend", ["aot_eager", "inductor"])
def test_a_compiled_layer(backend):
    model = mlp()
    compiled = torch.compile(model, fullgraph=True, backend=backend)
    follow_a_past(zero_amax, model, managed=True, function=compiled)
    with torch.compiler.set_stance("fail_on_recompile"):
        follow_a_past(load_without_history, model, managed=True, function=compiled)
    follow_a_past(zero_amax, model.eval(), managed=True, function=compiled)


@pytest.mark.slow
@interpreted
def test_the_triton_back_end():
    model = mlp(backend="triton")
    follow_a_past(zero_amax, model, managed=True)
    assert_near_high_precision(model.eval())


@on_ranks(2)
def test_sharding_changes_nothing_and_an_expert_may_start_late(rank):
    def dense():
        model = layers.data_parallel(mlp(set_parallel_mode=True, sequence_parallel=True))
        x = draw(16, 2, 32)
        for axis, dim in (("tp", 0), ("dp", 1)):
            x = x.chunk(place_in(axis)[1], dim)[place_in(axis)[0]]
        with fp8.autocast(recipe=DELAYED):
            y = model(x)
        (y.square().sum() / TOKENS).backward()
        return whole_gradients(model)

    for sizes in ({"tp": 2}, {}):
        start(**sizes)
        assert relative_error(dense(), alone(dense)) < 1e-4

    def experts(recipe):
        options = {"params_dtype": torch.float32, "init_method": layers.normal_init(0.5)}
        layer = moe(bias_update_rate=0, **options)
        model = layers.data_parallel(layer)
        manager = fp8.Fp8Manager(model, DELAYED)
        x = draw(32, 2, 8).chunk(place_in("dp")[1], 1)[place_in("dp")[0]]
        for chosen in ([9.0, 9, 0, 0], [9.0, 9, 0, 0], [0.0, 0, 9, 9]):
            layer.router_bias.copy_(torch.tensor(chosen))
            model.zero_grad()
            with fp8.autocast(recipe is not None, recipe=recipe):
                (model(x).square().sum() / TOKENS**2).backward()
            manager.update()
        return {name: grad for name, grad in whole_gradients(model).items() if name[:2] == "fc"}

    start(ep=2)
    assert relative_error(experts(DELAYED), alone(experts, None)) < NEAR


@pytest.mark.gpu
@both_modes
def test_a_gpu_learns_of_the_history_without_a_wait(managed):
    model = two_layers(device="cuda", backend="torch")
    manager = fp8.Fp8Manager(model, DELAYED) if managed else None
    x = draw(16, 16).cuda()
    (expected,) = torch.autograd.grad(model(x).sum() / TOKENS, model[0].weight)
    for factor in (0, 1, 1, 1):
        with null_gpu.counting_host_waits() as waits:
            with fp8.autocast(recipe=DELAYED):
                y = model(x)
            (found,) = torch.autograd.grad(y.sum() * factor / TOKENS, model[0].weight)
            if manager:
                manager.update()
        assert not waits
        assert (found - factor * expected).norm() < NEAR * expected.norm()
        torch.cuda.synchronize()
    assert model[0].fp8_meta.has_gradient_history(0)


@pytest.mark.gpu
def test_the_hosts_flags_follow_the_devices():
    flags = HostFlags(2)
    assert flags.needs_copy(version=0)
    HostFlags.copy([(flags, 0)], torch.tensor([[True, False]], device="cuda"))
    assert flags.values == [False, False]
    torch.cuda.synchronize()
    assert not flags.needs_copy(version=0) and flags.needs_copy(version=1)
    assert flags.values == [True, False]
