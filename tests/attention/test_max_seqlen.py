"""FlashAttention's bound on the documents' lengths: tight where it can be, and never too small."""

import pytest
import torch

import layers
import parallel_state as ps
from tests.layer_tests.cases import assert_near, draw
from tests.layer_tests.operations import Operations

EVEN = torch.tensor([0, 8, 20, 30, 40])
UNMASKED = {"attn_mask_type": "padding"}
SHORT = torch.tensor([0, 3, 7, 9, 11])  # most of 40 tokens lie past the last boundary


def with_bound(attention, x, **keywords):
    """The output, and the `max_q` that FlashAttention got."""
    with Operations() as operations:
        y = attention(x, x, x, **keywords)
    ((_, arguments),) = operations.named("_flash_attention_forward")
    return y, arguments[5]


@pytest.mark.gpu
def test_boundaries_on_the_cpu_give_the_bound():
    attention = layers.DotProductAttention(2, 8, qkv_format="thd", backend="torch")
    x = draw(40, 2, 8).float()
    cases = [
        ({"cu_seqlens": EVEN}, 12),
        ({"cu_seqlens": SHORT}, 29),
        ({"cu_seqlens_q": EVEN, "max_seqlen_q": torch.tensor(20)}, 12),
        ({"cu_seqlens_q": SHORT, "max_seqlen_q": 4}, 10),
        ({"cu_seqlens_q": SHORT, "cu_seqlens_kv": EVEN, **UNMASKED}, 29),
        ({"cu_seqlens_q": SHORT, "cu_seqlens_kv": EVEN, "max_seqlen_q": 4, **UNMASKED}, 12),
    ]
    for keywords, longest in cases:
        y, bound = with_bound(attention, x.to("cuda", torch.bfloat16), **keywords)
        assert bound == longest
        assert_near(y, attention(x, x, x, **keywords), 0.02, str(keywords))


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"max_seqlen_q": 11}, r"length 12 at index \[1\] is more than max_seqlen_q=11"),
        ({"max_seqlen_kv": 3}, "more than max_seqlen_kv=3"),
        ({"max_seqlen_q": 12.5}, "max_seqlen_q=12.5"),
    ],
)
def test_a_bad_bound_is_refused(keywords, message):
    layer = layers.TransformerLayer(16, 16, 2, layer_type="decoder", attn_input_format="thd")
    x = torch.ones(40, 16)
    given = {"encoder_output": x, "cu_seqlens_q": EVEN, "cu_seqlens_kv": SHORT}
    layer(x, **given, max_seqlen_q=12, max_seqlen_kv=4)
    with pytest.raises(ps.ArgumentError, match=message):
        layer(x, **given, **keywords)


def test_the_bound_need_not_cover_what_lies_past_our_boundaries():
    attention, x = layers.DotProductAttention(2, 8, qkv_format="thd"), draw(40, 2, 8)
    y = attention(x, x, x, cu_seqlens=SHORT, max_seqlen_q=4)
    assert torch.equal(y, attention(x, x, x, cu_seqlens=SHORT))


def test_one_graph_checks_every_bound():
    attention = layers.DotProductAttention(2, 8, qkv_format="thd", backend="torch")
    compiled = torch.compile(attention, backend="aot_eager", fullgraph=True, dynamic=True)
    x = draw(40, 2, 8).float()
    compiled(x, x, x, cu_seqlens_q=EVEN, max_seqlen_q=12)
    with (
        torch.compiler.set_stance("fail_on_recompile"),
        pytest.raises(RuntimeError, match="more than max_seqlen_q"),
    ):
        compiled(x, x, x, cu_seqlens_q=EVEN, max_seqlen_q=11)


@pytest.mark.gpu
@pytest.mark.parametrize(("bounds", "given", "longest"), [(EVEN, 12, 12), (SHORT, 4, 10)])
def test_boundaries_on_the_gpu_take_the_callers_bound(bounds, given, longest):
    attention = layers.DotProductAttention(2, 64, qkv_format="thd", backend="torch")
    x = draw(40, 2, 64).to("cuda", torch.bfloat16)
    expected, total = with_bound(attention, x, cu_seqlens_q=bounds.cuda())
    y, bound = with_bound(attention, x, cu_seqlens_q=bounds.cuda(), max_seqlen_q=given)
    assert (total, bound) == (40, longest)
    torch.testing.assert_close(y, expected)
