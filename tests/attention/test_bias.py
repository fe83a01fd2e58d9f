"""An additive bias and ALiBi, beside dense attention and transformers' T5."""

from functools import partial
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn

import layers
import parallel_state as ps
from layers._ops.attention import kernels
from tests.attention.cases import CP_COMM_TYPES, band, cp_part, documents, spans_of
from tests.layer_tests.cases import draw
from tests.ranks import on_ranks
from tests.training.common import CLOSE, alone, place_in, start, whole_gradients

LENGTH, BATCH, HEADS, GROUPS, SIZE = 24, 2, 12, 4, 8
# Of the paper's code for 12 heads: those of 8 heads, and then every other one of 16 heads.
SLOPES = 2 ** -torch.tensor([1, 2, 3, 4, 5, 6, 7, 8, 0.5, 1.5, 2.5, 3.5], dtype=torch.float64)
BOUNDS = [0, 5, 6, 17, LENGTH]
MASKS = {
    "causal": (band(LENGTH, LENGTH, right=0), {}),
    "window": (band(LENGTH, LENGTH, 4, 2), {"attn_mask_type": "no_mask", "window_size": (4, 2)}),
    "packed": (
        documents((LENGTH, LENGTH), spans_of(BOUNDS), spans_of(BOUNDS), -1, 0),
        {"cu_seqlens": torch.tensor(BOUNDS)},
    ),
}


def dense(q, k, v, allowed, before=0.0, after=0.0, softcap=None):
    k, v = (x.repeat_interleave(HEADS // GROUPS, 2) for x in (k, v))
    scores = (torch.einsum("qbhd,kbhd->bhqk", q, k) + before) * SIZE**-0.5
    scores = softcap * torch.tanh(scores / softcap) if softcap else scores
    weights = (scores + after).masked_fill(~allowed, -torch.inf).softmax(-1)
    return torch.einsum("bhqk,kbhd->qbhd", weights, v)


def own(x):
    """This rank's tokens and heads."""
    rank, ranks = place_in("tp")
    return cp_part(x).chunk(ranks, 2)[rank]


def check(kind, mask, shape=None, slopes=None, device="cpu", through=lambda x: x, **options):
    allowed, arguments = MASKS[mask]
    sizes = enumerate((HEADS, GROUPS, GROUPS))
    whole = [draw(LENGTH, BATCH, heads, SIZE, seed=n).requires_grad_() for n, heads in sizes]
    bias = ours = None
    if kind == "alibi":
        distances = (torch.arange(LENGTH)[:, None] - torch.arange(LENGTH)).abs()
        terms = {"after": -(SLOPES if slopes is None else slopes)[..., None, None] * distances}
    else:
        bias = draw(*shape, seed=4).requires_grad_()
        ours = bias.detach().to(device).requires_grad_()
        terms = {"before" if kind == "pre_scale_bias" else "after": bias}
    expected = dense(*whole, allowed, softcap=options.get("softcap"), **terms)
    grad = draw(*expected.shape, seed=5)
    expected.backward(grad)

    inputs = [own(x.detach()).to(device).requires_grad_() for x in whole]
    attention = layers.DotProductAttention(HEADS, SIZE, GROUPS, name="attention", **options)
    y = through(attention)(
        *inputs,
        core_attention_bias_type=kind,
        core_attention_bias=ours,
        alibi_slopes=slopes if slopes is None else slopes.to(device),
        **arguments,
    )
    y.backward(own(grad).flatten(2).to(device))
    found = [y.unflatten(2, (-1, SIZE)), *(x.grad for x in inputs)]
    wanted = [own(x) for x in (expected, *(x.grad for x in whole))]
    if ours is not None:
        if place_in("cp")[1] > 1:
            dist.all_reduce(ours.grad, group=ps.get_context_parallel_group())
        found, wanted = [*found, ours.grad], [*wanted, bias.grad]
    torch.testing.assert_close(found, wanted, **CLOSE, check_device=False)


def check_every_kind(**options):
    for mask in MASKS:
        check("alibi", mask, **options)
        check("alibi", mask, slopes=draw(BATCH, HEADS).abs(), softcap=1.5, **options)
        check("post_scale_bias", mask, (1, HEADS, LENGTH, LENGTH), softcap=1.5, **options)
        check("pre_scale_bias", mask, (BATCH, HEADS, 1, LENGTH), softcap=1.5, **options)
        check("post_scale_bias", mask, (BATCH, 1, LENGTH, LENGTH), **options)


def test_in_one_process_and_in_many_blocks():
    check_every_kind()
    with mock.patch.object(kernels, "_ON_A_CPU", kernels._BlockSizes(8, 64, smallest_side=7)):
        check_every_kind()


@pytest.mark.gpu
def test_on_a_gpu():
    check_every_kind(device="cuda")


@on_ranks(4)
def test_on_every_layout(rank):
    start(tp=2, cp=2)
    for kind in CP_COMM_TYPES[:3]:
        check_every_kind(cp_comm_type=kind)


@pytest.mark.slow
def test_compiled():
    def compiled(attention):
        return torch.compile(attention, fullgraph=True, backend="aot_eager")

    check("post_scale_bias", "causal", (1, HEADS, LENGTH, LENGTH), through=compiled)
    check("alibi", "window", through=compiled)


def test_alibi_follows_the_last_key_where_the_mask_does():
    q, k = draw(LENGTH, BATCH, HEADS, SIZE), draw(LENGTH, BATCH, GROUPS, SIZE, seed=1)
    attention = layers.DotProductAttention(HEADS, SIZE, GROUPS, 0, "sbhd", "causal_bottom_right")
    whole, last = (attention(x, k, k, core_attention_bias_type="alibi") for x in (q, q[-5:]))
    torch.testing.assert_close(last, whole[-5:], **CLOSE)


def test_a_t5_attention_is_transformers_own():
    from transformers.models.t5 import modeling_t5 as t5

    config = t5.T5Config(d_model=16, d_kv=4, num_heads=4, dropout_rate=0)
    config._attn_implementation = "eager"
    theirs = t5.T5Attention(config, has_relative_attention_bias=True).double()
    options = {"attn_mask_type": "no_mask", "qkv_format": "bshd", "softmax_scale": 1.0}
    ours = layers.MultiheadAttention(16, 4, 4, 0.0, bias=False, **options).double()
    names = {"qkv.query_weight": "q", "qkv.key_weight": "k", "qkv.value_weight": "v"}
    pairs = (names | {"proj.weight": "o"}).items()
    ours.load_state_dict({key: getattr(theirs, name).weight for key, name in pairs})
    x, table = draw(2, 9, 16), theirs.relative_attention_bias.weight
    bias = theirs.compute_bias(9, 9)
    y = ours(x, core_attention_bias_type="post_scale_bias", core_attention_bias=bias)
    found, expected = ((z, *torch.autograd.grad(z.sum(), table)) for z in (y, theirs(x)[0]))
    torch.testing.assert_close(found, expected, rtol=1e-5, atol=1e-5)  # its softmax is in float32


class BiasedLayer(nn.Module):
    def __init__(self, bias_heads=4, given_heads=4):
        super().__init__()
        options = {"set_parallel_mode": True, "params_dtype": torch.float64, "softcap": 0.01}
        self.layer = layers.TransformerLayer(16, 16, 4, name="layer", **options).eval()
        self.bias = nn.Parameter(draw(1, bias_heads, 6, 6))
        self.given_heads = given_heads

    def forward(self, x):
        bias = self.bias.expand(1, self.given_heads, 6, 6)
        return self.layer(x, core_attention_bias_type="post_scale_bias", core_attention_bias=bias)


@on_ranks(2)
def test_a_layer_under_tp_gives_a_whole_bias_its_whole_gradient(rank):
    def gradients():
        model = BiasedLayer()
        model(draw(6, 2, 16)).square().sum().backward()
        return model.bias.grad.clone(), whole_gradients(model)

    start(tp=2)
    found = gradients()
    torch.testing.assert_close(found, alone(gradients), **CLOSE)
    assert found[0].any(-1)[..., 1:].all()


@on_ranks(4)
def test_a_shared_bias_with_one_head_on_each_rank_is_expanded_or_reported(rank):
    def step(heads):
        model = BiasedLayer(bias_heads=1, given_heads=heads)
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        model(draw(6, 2, 16)).square().sum().backward()
        layers.clip_grad_norm_(model, 1.0)
        optimizer.step()
        return layers.full_state_dict(model)["bias"]

    start(tp=4)
    torch.testing.assert_close(step(4), alone(step, 1), **CLOSE)
    with pytest.raises(ps.ParallelStateError, match="bias"):
        step(1)


@pytest.mark.parametrize("lowest", [-1e9, torch.finfo().min, -torch.inf])
def test_an_additive_mask_is_a_mask_also_in_rows_that_it_fills(lowest):
    hidden = draw(BATCH, 1, LENGTH, LENGTH) > 0
    hidden[:, :, 5] = True
    bias = torch.zeros(hidden.shape).masked_fill(hidden, lowest)
    x = draw(LENGTH, BATCH, 2, SIZE).float().requires_grad_()
    attend = partial(layers.DotProductAttention(2, SIZE, attn_mask_type="no_mask"), x, x, x)
    biased = attend(core_attention_bias_type="post_scale_bias", core_attention_bias=bias)
    found, expected = ((y, *torch.autograd.grad(y.sum(), x)) for y in (biased, attend(hidden)))
    torch.testing.assert_close(found, expected)


def test_a_decoder_has_alibi_in_its_cross_attention_too():
    layer = layers.TransformerLayer(16, 16, 4, layer_type="decoder").double().eval()
    layer.self_attention.proj.weight.data.zero_()
    x, memory = draw(6, 2, 16), draw(5, 2, 16, seed=1)
    plain = layer(x, encoder_output=memory)
    alibi = partial(layer, x, encoder_output=memory, core_attention_bias_type="alibi")
    torch.testing.assert_close(alibi(alibi_slopes=torch.zeros(4)), plain, **CLOSE)
    assert not torch.allclose(alibi(), plain)


def test_a_layers_softcap_reaches_its_attention():
    x = 50 * draw(6, 2, 16)
    capped, plain = (
        layers.TransformerLayer(16, 16, 4, softcap=cap, name="layer").double().eval()
        for cap in (0.01, None)
    )
    assert torch.equal(capped(x), plain(x, softcap=0.01)) and not torch.equal(capped(x), plain(x))
    assert torch.equal(capped(x, softcap=0), plain(x))


@pytest.mark.parametrize(
    ("kind", "arguments", "message"),
    [
        ("no_bias", {"core_attention_bias": torch.ones(1, 1, 4, 4)}, "Pass both or neither"),
        ("post_scale_bias", {}, "Pass both or neither"),
        ("bias", {}, "core_attention_bias_type='bias'"),
        ("no_bias", {"alibi_slopes": torch.ones(2)}, "Pass 'alibi'"),
        ("pre_scale_bias", {"core_attention_bias": torch.ones(4, 4)}, r"\[1, 1 or 2, 1 or 4, 4\]"),
        ("pre_scale_bias", {"core_attention_bias": torch.ones(1, 1, 4, 4) > 0}, "torch.bool"),
        ("alibi", {"alibi_slopes": [1.0, 2.0]}, "is a list"),
        ("alibi", {"alibi_slopes": torch.ones(2, requires_grad=True)}, "constants"),
    ],
)
def test_bad_arguments_are_named(kind, arguments, message):
    x = torch.ones(4, 1, 2, 8)
    with pytest.raises(ps.ArgumentError, match=message):
        layers.DotProductAttention(2, 8)(x, x, x, core_attention_bias_type=kind, **arguments)
