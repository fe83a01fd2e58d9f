"""What only a device with a queue and an autograd thread of its own can show."""

import pytest
import torch

import fp8
import layers
from fp8._casts import quantize
from fp8._casts.trial import run_trial
from tests import null_gpu
from tests.ranks import on_ranks

from .common import BF16, RECIPES, assert_near, assert_same_bits, draw, quantizer

pytestmark = pytest.mark.gpu


@pytest.mark.gpu(only="null")
@pytest.mark.parametrize("backend", ["torch", "triton"])
@pytest.mark.parametrize("name", [*RECIPES, "managed"])
def test_no_recipe_waits_for_the_device_once_its_kernels_are_checked(name, backend):
    recipe = RECIPES.get(name, RECIPES["delayed"])
    model = layers.GPT(48, 32, 1, 2, dropout=0.1, recompute=True, device="cuda", backend=backend)
    manager = fp8.Fp8Manager(model, recipe) if name == "managed" else None
    pipeline = layers.Pipeline(
        model, lambda *args: model.loss(*args).sum(), microbatches=2, cache_weights=True
    )
    batches = [torch.arange(32, device="cuda").view(16, 2)] * 2
    for step in range(2):
        with null_gpu.counting_host_waits() as waits:
            with fp8.autocast(recipe is not None, recipe=recipe):
                pipeline.step(batches, batches, step=step)
            norm = layers.clip_grad_norm_(model, 1.0)
            if manager is not None:
                manager.update()
    assert not waits
    with null_gpu.counting_host_waits() as waits:
        assert norm.item() > 0
    assert waits.total() == 1


@pytest.mark.gpu(only="real")
@pytest.mark.parametrize("name", ["off", "current", "delayed", "block"])
def test_a_cuda_graph_of_a_step_gives_eager_modes_gradients_on_new_inputs(name):
    on = {"device": "cuda", "params_dtype": BF16, "hidden_dropout": 0, "attention_dropout": 0}
    layer = layers.TransformerLayer(128, 256, 2, backend="triton", name="a", **on)
    x, grad = (draw(128, 2, 128, dtype=BF16, device="cuda", seed=seed) for seed in (0, 1))
    inputs = [x.requires_grad_(), *layer.parameters()]
    manager = fp8.Fp8Manager(layer, RECIPES[name]) if name == "delayed" else None

    def gradients():
        with fp8.autocast(name != "off", recipe=RECIPES[name]):
            y = layer(x)
        return torch.autograd.grad(y, inputs, grad)

    for _ in range(2):  # the kernels' trials, and the first delayed scales
        gradients()
        if manager is not None:
            manager.update()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        replayed = gradients()
    x.detach().copy_(draw(128, 2, 128, seed=2))
    graph.replay()
    for found, expected in zip(replayed, gradients(), strict=True):
        assert_near(found, expected, 0.02)  # attention's backward pass adds in any order


@pytest.mark.parametrize("name", ["current", "128 x 128"])
def test_a_compiled_cast_has_the_same_bytes_in_both_layouts(name):
    compiled = torch.compile(quantize, fullgraph=True, dynamic=False)
    for shape in (48, 32), (256, 512):
        x = draw(*shape, dtype=BF16, device="cuda")
        found = compiled(x, quantizer(name, "cuda"))
        assert found.columnwise.data.stride(0) == 1
        assert_same_bits(found.columnwise.data, found.data)
        assert_near(found.data, quantize(x, quantizer(name, "cuda")).data, 0.01)


@on_ranks(1, backend=None, timeout=60)
def test_a_kernels_check_can_differentiate_while_autograds_thread_waits_for_it(rank):
    def trial():
        x = torch.ones(2, device="cuda", requires_grad=True)
        return str(torch.autograd.grad(x.sin().sum(), x)[0].device)

    x, verdicts = torch.ones(2, device="cuda", requires_grad=True), []
    x.register_hook(lambda _: verdicts.append(run_trial(trial)))
    x.sin().sum().backward()
    assert verdicts == ["cuda:0"]
