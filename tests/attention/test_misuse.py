"""Bad input to attention, and ranks that disagree, get a clear error."""

from datetime import timedelta
from functools import partial

import pytest
import torch

import layers
import parallel_state as ps
from layers._modules.attention import context_parallel
from tests.attention.cases import band, cp_part, dense_attention
from tests.layer_tests.cases import draw
from tests.ranks import on_ranks


@on_ranks(2)
def test_bad_input_is_refused_on_every_rank(rank):
    ps.initialize_model_parallel(context_parallel_size=2)
    x = torch.ones(4, 1, 3, 8)
    flat, bounds = x[:, 0], torch.tensor([0, 3, 8])
    attention = partial(layers.DotProductAttention, 3, 8)
    packed = partial(attention(qkv_format="thd"), flat, flat, flat)
    rotary = layers.RotaryPositionEmbedding
    hidden = torch.ones(4, 1, 16)
    for message, call in {
        "3 attention heads among 2": lambda: attention(cp_comm_type="a2a")(x, x, x),
        "Use cp_comm_type='p2p'": lambda: layers.TransformerLayer(6, 6, 3, cp_comm_type="a2a"),
        "hierarchical_context": lambda: attention(cp_comm_type="a2a+p2p")(x, x, x),
        "cp_comm_type='ring'": lambda: attention(cp_comm_type="ring"),
        "window_size=4 is not valid": lambda: attention(window_size=4),
        "cannot be balanced": lambda: attention(cp_comm_type="p2p")(x[:3], x[:3], x[:3]),
        "must end in": lambda: attention()(x, x[..., :4], x),
        "one floating dtype": lambda: attention()(x, x.double(), x),
        r"sinks of shape \(6,\).* shape \(3,\)": lambda: attention()(x, x, x, sinks=torch.ones(6)),
        "sinks of .*int64": lambda: attention()(x, x, x, sinks=torch.arange(3)),
        "sinks of .* on meta": lambda: attention()(x, x, x, sinks=torch.ones(3, device="meta")),
        "sinks of type list": lambda: attention()(x, x, x, sinks=[0.0] * 3),
        "softcap=-1": lambda: attention()(x, x, x, softcap=-1),
        "softcap=inf": lambda: attention()(x, x, x, softcap=torch.inf),
        "softcap='30'": lambda: attention()(x, x, x, softcap="30"),
        "of 3 dimensions": lambda: attention(qkv_format="thd")(x, x, x),
        "need the boundaries": packed,
        "3 at index .* is not a multiple of 4": lambda: packed(cu_seqlens_q=bounds),
        "Pass only one": lambda: packed(cu_seqlens=bounds, cu_seqlens_q=bounds),
        "more than its room": lambda: packed(
            cu_seqlens_q=bounds, cu_seqlens_q_padded=torch.tensor([0, 4, 8])
        ),
        "describes 2 sequences": lambda: attention()(x, x, x, cu_seqlens_q=bounds),
        "needs attention_mask": lambda: attention(attn_mask_type="padding")(x, x, x),
        "encoder_output": lambda: layers.TransformerLayer(16, 8, 2)(hidden, encoder_output=hidden),
        "Give both the same": lambda: layers.TransformerLayer(16, 8, 2)(
            hidden, rotary_pos_emb=rotary(8, interleaved=True)(8)
        ),
        "Transformer Engine ignores it": lambda: rotary(8, seq_len_interpolation_factor=2),
        "Did you mean 'factor'": lambda: rotary(8, scaling={"rope_type": "linear", "facter": 2}),
        "lacks .*low_freq_factor": lambda: rotary(8, scaling={"rope_type": "llama3", "factor": 2}),
        "Pass rotary_base=5": lambda: rotary(8, scaling={"rope_theta": 5}),
        "does not cut": lambda: layers.Linear(4, 5, parameters_split=("a", "b")),
    }.items():
        with pytest.raises(ps.ArgumentError, match=message):
            call()


@on_ranks(2)
def test_ranks_that_would_communicate_in_different_ways_are_named(rank):
    ps.initialize_model_parallel(context_parallel_size=2)
    for fsdp in (False, True):
        model = layers.GPT(16, 16, 2, 2, cp_comm_type=["p2p", "a2a"][rank])
        with pytest.raises(ps.AgreementError, match="cp_comm_type") as raised:
            layers.data_parallel(model, fsdp=fsdp)
        assert "p2p" in str(raised.value) and "a2a" in str(raised.value)
    layers.data_parallel(layers.GPT(16, 16, 2, 2, cp_comm_type=[None, "all_gather"][rank]))


@on_ranks(2)
def test_different_cp_comm_types_are_named_without_a_wrapper_and_after_a_change(rank):
    context = ps.initialize_model_parallel(context_parallel_size=2)
    x = torch.ones(4, 1, 2, 8)
    attention = layers.DotProductAttention(2, 8, cp_comm_type=["p2p", "a2a"][rank])
    for _ in range(2):
        with pytest.raises(ps.AgreementError, match="cp_comm_type: p2p on rank 0; a2a on rank 1"):
            attention(x, x, x)
        attention.cp_comm_type = [None, "all_gather"][rank]
        attention(x, x, x)
        attention.set_context_parallel_group(context.group("cp"), None, None, ["p2p", "a2a"][rank])


@pytest.mark.slow
@on_ranks(2)
def test_one_rank_alone_may_compile_its_attention(rank):
    context_parallel._COMPARISON_TIMEOUT = timedelta(seconds=0.1)
    ps.initialize_model_parallel(context_parallel_size=2)
    whole = draw(8, 1, 2, 8)
    x, expected = cp_part(whole), cp_part(dense_attention(whole, whole, whole, band(8, 8, right=0)))
    first, second = (layers.DotProductAttention(2, 8, cp_comm_type=t) for t in ("p2p", "a2a"))
    if rank:
        first = torch.compile(first, backend="eager", fullgraph=True)
    for attention in (first, second):
        torch.testing.assert_close(attention(x, x, x), expected)
