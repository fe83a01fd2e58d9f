"""A gradient's sum over tokens is never accumulated in 16 bits."""

import pytest
import torch

import fp8
import layers
from tests.layer_tests.cases import assert_near, draw
from tests.ranks import on_ranks
from tests.training.common import start

TOKENS = 4096  # bfloat16 counts no further than 256, and float16 than 2048
LAYERS = {
    "LayerNorm": lambda **options: layers.LayerNorm(8, **options),
    "RMSNorm": lambda **options: layers.RMSNorm(8, **options),
    "LayerNormLinear": lambda **options: layers.LayerNormLinear(8, 8, **options),
    "LayerNormMLP": lambda **options: layers.LayerNormMLP(8, 8, **options),
    "MoE": lambda **options: layers.MoE(8, 8, 2, bias=True, **options),
    "attention": lambda **options: layers.MultiheadAttention(
        8, 2, attention_dropout=0, qk_norm_type="LayerNorm", **options
    ),
}


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("name", LAYERS)
def test_copies_of_a_sample_multiply_its_gradients(name, dtype):
    layer = LAYERS[name](params_dtype=dtype, name="layer")
    x, grad = draw(2, 4, 1, 8).to(dtype)
    copies = TOKENS // len(x)

    def gradients(count):
        y = layer(x.repeat(1, count, 1))
        return torch.autograd.grad(y, list(layer.parameters()), grad.repeat(1, count, 1))

    names = [name for name, _ in layer.named_parameters()]
    for name, found, of_one in zip(names, gradients(copies), gradients(1), strict=True):
        if name != "k_norm.bias":  # the softmax cancels it, so its gradient is all rounding
            assert_near(found / copies, of_one.double(), 0.02, name)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_grouped_linear_adds_unrounded_products_into_main_grad(device):
    options = {"params_dtype": torch.bfloat16, "fuse_wgrad_accumulation": True, "device": device}
    layer = layers.GroupedLinear(3, 64, 64, **options)
    weights = layer.weight0, layer.weight1, layer.weight2
    for weight in weights:
        weight.main_grad = torch.ones(64, 64, device=device)
    x, grad = draw(2, 256, 64).to(device, torch.bfloat16)
    sizes = [200, 0, 56]
    for is_first in (True, False):
        layer(x, sizes, is_first).backward(grad)
    for weight, rows, of_rows in zip(weights, x.split(sizes), grad.split(sizes), strict=True):
        expected = 2 * of_rows.cpu().double().T @ rows.cpu().double()
        assert_near(weight.main_grad, expected, 1e-6, "main_grad", floor=1.0)
        assert weight.grad is None
    assert_near(layer.bias2.grad, 2 * grad[200:].cpu().double().sum(0), 0.01, "bias")


def test_grouped_linear_adds_unrounded_fp8_products_into_main_grad():
    layer = layers.GroupedLinear(
        2, 16, 16, params_dtype=torch.bfloat16, fuse_wgrad_accumulation=True
    )
    for weight in (layer.weight0, layer.weight1):
        weight.main_grad = torch.zeros(16, 16)
    signs = draw(TOKENS, 16).sign().add(1).sign().bfloat16()  # FP8 holds 0 and 1 exactly
    with fp8.autocast(recipe=fp8.Float8CurrentScaling()):
        y = layer(signs, [TOKENS, 0])
    y.backward(signs)
    assert_near(layer.weight0.main_grad, signs.double().T @ signs.double(), 1e-6, "main_grad")


def fused(build, *sizes, **options):
    layer = build(*sizes, params_dtype=torch.bfloat16, fuse_wgrad_accumulation=True, **options)
    for parameter in layer.parameters():
        parameter.main_grad = torch.zeros(parameter.shape)
    return layer


@on_ranks(2)
def test_joined_weights_and_those_that_ranks_share_get_unrounded_products(rank):
    start(tp=2)
    x, grad = draw(2, 256, 16).bfloat16()
    expected = grad.double().T @ x.double()

    joined = fused(layers.Linear, 16, 16, parameters_split=("a", "b"))
    joined(x).backward(grad)
    assert_near(
        torch.cat([joined.a_weight.main_grad, joined.b_weight.main_grad]), expected, 1e-6, ""
    )

    replicated = fused(layers.Linear, 16, 16, sequence_parallel=True)
    replicated(x.chunk(2)[rank]).backward(grad.chunk(2)[rank])
    assert_near(replicated.weight.main_grad, expected, 1e-6, "replicated")

    qkv = fused(layers.MultiheadAttention, 16, 2, num_gqa_groups=1, set_parallel_mode=True).qkv
    qkv.query_weight.requires_grad_(False)
    terms = draw(2, 256, 24).bfloat16()
    qkv(x).backward(terms[rank])
    assert_near(qkv.key_weight.main_grad, terms.double().sum(0).T[8:16] @ x.double(), 1e-6, "key")
    assert not qkv.query_weight.main_grad.any()


@pytest.mark.slow
def test_a_compiled_layer_fills_main_grad():
    layer = fused(layers.Linear, 8, 8, parameters_split=("a", "b"))
    torch.compile(layer, backend="aot_eager")(torch.ones(257, 8).bfloat16()).sum().backward()
    assert layer.a_weight.main_grad.eq(257).all() and layer.a_weight.grad is None


@pytest.mark.parametrize("split", [None, ("a", "b")])
def test_a_gradient_of_the_input_alone_adds_nothing_to_main_grad(split):
    layer = fused(layers.Linear, 16, 16, parameters_split=split)
    x = draw(4, 16).bfloat16().requires_grad_()
    torch.autograd.grad(layer(x).sum(), x)
    assert not any(parameter.main_grad.any() for parameter in layer.parameters())


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_a_frequent_token_counts_every_time(dtype):
    embedding = layers.VocabParallelEmbedding(4, 8, params_dtype=dtype)
    embedding(torch.zeros(TOKENS, 1, dtype=torch.int64)).sum().backward()
    assert embedding.weight.grad[:, 0].tolist() == [TOKENS, 0, 0, 0]


@pytest.mark.parametrize("compiles", [False, True])
def test_a_layers_output_may_be_changed_in_place(compiles):
    def changed(x):
        return layer(x).add_(x).relu_()

    layer, x = layers.Linear(8, 8), torch.randn(3, 2, 8, requires_grad=True)
    run = torch.compile(changed, fullgraph=True, backend="aot_eager") if compiles else changed
    expected = torch.relu(torch.nn.functional.linear(x, layer.weight, layer.bias) + x)
    torch.testing.assert_close(*(torch.autograd.grad(y.sum(), x) for y in (run(x), expected)))
