"""`delay_wgrad_compute` and `backward_dw()` in a user's own loop."""

import copy
import gc
import weakref
from unittest import mock

import pytest
import torch
from torch import nn
from torch.nn.utils import parametrize

import fp8
import layers
import parallel_state as ps
from layers._backends import native
from tests.kernels.common import RECIPES
from tests.layer_tests.cases import draw
from tests.ranks import on_ranks
from tests.training.common import CLOSE, alone, place_in, start, whole_gradients

DOUBLE = {"params_dtype": torch.float64, "name": "a"}
LAYERS = {
    "Linear": lambda **options: layers.Linear(16, 16, bias=False, **options),
    "split": lambda **options: layers.LayerNormLinear(
        16, 16, parameters_split=("q", "k"), **options
    ),
    "LayerNormMLP": lambda **options: layers.LayerNormMLP(16, 32, **options),
    "TransformerLayer": lambda **options: layers.TransformerLayer(16, 32, 2, **options),
    "MoE": lambda **options: layers.MoE(16, 32, 4, shared_ffn_hidden_size=8, **options),
}


def gradients(layer):
    return {name: one.grad for name, one in layer.named_parameters()}


def backward(layer, seed=0, recipe=None, **arguments):
    with fp8.autocast(recipe is not None, recipe=recipe), ps.rng.batch(seed, 0):
        y = layer(draw(6, 2, 16, seed=seed), **arguments)
    y.square().sum().backward()


@pytest.mark.parametrize("recipe", RECIPES)
@pytest.mark.parametrize("kind", LAYERS)
def test_weights_get_the_same_gradients_but_only_from_backward_dw(kind, recipe):
    plain, delayed = (LAYERS[kind](delay_wgrad_compute=on, **DOUBLE) for on in (False, True))
    for layer in (plain, delayed):
        backward(layer, recipe=RECIPES[recipe])
    matrices = {n for n, one in plain.named_parameters() if one.dim() > 1 and "router" not in n}
    assert {name for name, grad in gradients(delayed).items() if grad is None} == matrices
    for _ in range(2):  # the second finds nothing to do
        delayed.backward_dw()
        torch.testing.assert_close(gradients(delayed), gradients(plain), rtol=0, atol=0)


@pytest.mark.parametrize("fuses", [False, True])
def test_a_grouped_linear_delays_each_experts_weight(fuses):
    found = []
    for delays in (False, True):
        options = {"delay_wgrad_compute": delays, "fuse_wgrad_accumulation": fuses, **DOUBLE}
        layer = layers.GroupedLinear(3, 16, 8, bias=False, **options)
        for weight in layer.parameters():
            weight.main_grad = torch.zeros_like(weight)
        backward(layer, m_splits=[5, 0, 7])
        assert (layer.weight0.grad is None and not layer.weight0.main_grad.any()) == delays
        layer.backward_dw()
        found.append([one.main_grad if fuses else one.grad for one in layer.parameters()])
    torch.testing.assert_close(*found, rtol=0, atol=0)


def test_each_call_takes_the_oldest_backward_pass_and_hooks_see_only_real_gradients():
    plain, delayed = (LAYERS["Linear"](delay_wgrad_compute=on, **DOUBLE) for on in (False, True))
    seen = {plain: [], delayed: []}
    for layer, grads in seen.items():
        layer.weight.register_hook(lambda grad, grads=grads: grads.append(grad.clone()))
        backward(nn.Sequential(layer, layer), seed=0)
        backward(layer, seed=1)
    assert not seen[delayed] and not copy.deepcopy(delayed)._wgrad_queue.take()
    for count in (1, 2):
        delayed.backward_dw()
        torch.testing.assert_close(seen[delayed], seen[plain][:count], **CLOSE)


def test_one_call_serves_a_pass_with_reentrant_checkpoints():
    plain, delayed = (LAYERS["Linear"](delay_wgrad_compute=on, **DOUBLE) for on in (False, True))
    for layer in (plain, delayed):
        x = draw(4, 16).requires_grad_()
        for _ in range(2):
            x = torch.utils.checkpoint.checkpoint(layer, x, use_reentrant=True)
        x.sum().backward()
        layer.backward_dw()
    torch.testing.assert_close(gradients(delayed), gradients(plain), **CLOSE)


def test_a_delayed_weight_is_cast_once_inside_cache_weights():
    layer = LAYERS["Linear"](delay_wgrad_compute=True, **DOUBLE)
    with (
        fp8.cache_weights(layer),
        mock.patch.object(native, "quantize", wraps=native.quantize) as cast,
    ):
        for seed in range(3):
            backward(layer, seed, RECIPES["current"])
    assert cast.call_count == 1 + 3 * 2  # the weight, and each input and gradient


def test_waiting_products_go_with_their_layer():
    layer = LAYERS["Linear"](delay_wgrad_compute=True, **DOUBLE)
    backward(layer)
    queue = weakref.ref(layer._wgrad_queue)
    gc.disable()
    try:
        del layer
        assert queue() is None
    finally:
        gc.enable()


def test_a_computed_weight_gets_its_gradient_at_once():
    layer = LAYERS["Linear"](delay_wgrad_compute=True, **DOUBLE)
    parametrize.register_parametrization(layer, "weight", nn.Tanh())
    backward(layer)
    assert layer.parametrizations.weight.original.grad.any()


def test_mistakes_are_refused_before_they_reach_the_weights():
    layer = LAYERS["LayerNormMLP"](delay_wgrad_compute=True, **DOUBLE)
    sgd, other = (torch.optim.SGD(one.parameters(), 0.1) for one in (layer, nn.Linear(2, 2)))
    backward(layer)
    scaler = layers.GradScaler(layer)
    scaler.scale(torch.ones(()))
    readers = sgd.step, lambda: layers.clip_grad_norm_(layer, 1.0), lambda: scaler.unscale_(sgd)
    for reader in readers:
        with pytest.raises(ps.StateError, match=r"without its backward_dw\(\)"):
            reader()
    other.step()
    layer.backward_dw()
    sgd.step()

    with pytest.raises(ps.StateError, match="asks for some gradients only"):
        layer(draw(2, 16)).sum().backward(inputs=list(layer.parameters()))
    grad = torch.ones(2, 16, dtype=torch.float64)
    layer(draw(2, 16)).backward(grad)
    grad.zero_()
    with pytest.raises(ps.StateError, match="changed in place"):
        layer.backward_dw()


@on_ranks(2)
def test_under_ddp_and_fsdp2_no_gradient_misses_its_reduction(rank):
    def step(delays=False, **wrapping):
        options = {"params_dtype": torch.float64, "delay_wgrad_compute": delays}
        inner = [
            layers.Linear(16, 16, bias=bias, name=f"{bias}", **options) for bias in (False, True)
        ]
        tied = nn.Linear(16, 16, bias=False)  # the backward pass itself reaches that weight too
        tied.weight = inner[0].weight
        model = layers.data_parallel(nn.Sequential(*inner, tied), **wrapping)
        replica, replicas = place_in("dp")
        for seed in range(2):
            model(draw(8, 16, seed=seed).chunk(replicas)[replica]).square().sum().backward()
            for layer in inner:
                layer.backward_dw()
        return whole_gradients(model)

    start()
    expected = alone(step)
    for wrapping in ({}, {"fsdp": True}, {"find_unused_parameters": True}):
        torch.testing.assert_close(step(True, **wrapping), expected, **CLOSE, msg=str(wrapping))


@on_ranks(2)
def test_a_gradient_sync_refuses_to_sum_too_early(rank):
    start()
    expert = LAYERS["Linear"](delay_wgrad_compute=True, expert_index=0, **DOUBLE)
    sync = layers.GradientSync(expert)
    backward(expert)
    with pytest.raises(ps.StateError, match=r"GradientSync.finish\(\) would use gradients"):
        sync.finish()
