"""What a mask means never depends on sizes that happen to be equal."""

from functools import partial

import pytest
import torch

import layers
import parallel_state as ps
from tests import null_gpu
from tests.attention.cases import band, cp_part, dense_attention
from tests.layer_tests.cases import draw
from tests.ranks import on_ranks
from tests.training.common import CLOSE, alone, start

N = 8
PAST = band(N, N, right=0)
PADDING = torch.arange(N) >= torch.tensor([8, 3, 5, 8, 2, 7, 4, 6])[:, None]


def assert_attends(allowed, mask, batch=N, keys=N, **options):
    inputs = [draw(n, batch, 2, 4, seed=i).requires_grad_() for i, n in enumerate((N, keys, keys))]
    found = layers.DotProductAttention(2, 4, **options)(*inputs, attention_mask=mask)
    expected = dense_attention(*inputs, allowed)
    torch.testing.assert_close(
        *([y, *torch.autograd.grad(y.square().sum(), inputs)] for y in (found, expected))
    )


@pytest.mark.parametrize("batch", [1, 3, N])
def test_the_mask_type_says_what_two_dimensions_are(batch):
    hidden = draw(N, N) > 0.5
    assert_attends(~hidden, hidden, batch, attn_mask_type="arbitrary")
    keys = ~PADDING[:batch, None, None]
    assert_attends(keys & keys.mT, PADDING[:batch], batch, attn_mask_type="padding")
    if batch == N:
        with pytest.raises(ps.ArgumentError, match=r"could be \[batch, keys\] or"):
            assert_attends(keys & PAST, PADDING, batch)
    else:
        assert_attends(keys & PAST, PADDING[:batch], batch)


@pytest.mark.parametrize(
    ("mask_type", "mask", "full"),
    [("arbitrary", ~PAST, ~PAST[None, None]), ("padding_causal", PADDING, PADDING[:, None, None])],
)
def test_a_layer_and_its_experts_read_two_dimensions_by_the_mask_type(mask_type, mask, full):
    layer = layers.TransformerLayer(8, 8, 2, mlp=layers.MoE(8, 8, 2)).eval()
    x = draw(N, N, 8).float()
    assert torch.equal(layer(x, mask, mask_type), layer(x, full, mask_type))


@on_ranks(2)
def test_a_samples_length_is_no_document_in_a_batch_of_one(rank):
    def output(length, mask):
        mlp = layers.MoE(8, 8, 2, params_dtype=torch.float64, name="mlp")
        layer = layers.TransformerLayer(8, 8, 2, mlp=mlp, params_dtype=torch.float64, name="l")
        x = layers.split_sequence(draw(16, 1, 8))
        return layer.eval()(x, mask, cu_seqlens_q=torch.tensor([0, length]))

    start(cp=2)
    for case in ((8, None), (5, None), (12, (torch.arange(16) < 2)[None])):
        ps.manual_seed(0)
        torch.testing.assert_close(output(*case), cp_part(alone(output, *case)), **CLOSE)


@pytest.mark.parametrize(
    ("visible", "options"),
    [
        (PAST[None, None], {}),
        (PAST & ~PADDING[1:3, None, None], {}),
        (PAST & ~PADDING[1:3, None, None].flip(-1), {"attn_mask_type": "padding_causal"}),
        (band(N, N, 2, 0)[None, None], {"attn_mask_type": "no_mask", "window_size": (2, 0)}),
        (band(N, 12, -1, 0, True)[None, None], {"attn_mask_type": "causal_bottom_right"}),
    ],
)
def test_a_causal_layer_refuses_a_mask_in_which_true_means_visible(visible, options):
    attend = partial(assert_attends, visible, batch=2, keys=visible.shape[3], **options)
    with pytest.raises(ps.ArgumentError, match=r"shows the future.* Pass ~mask"):
        attend(visible)
    attend(~visible)


def test_odd_masks_that_are_meant_are_applied():
    rows = PADDING[1:3, None, :, None].expand(2, 1, N, N)
    last_row = (torch.arange(N) == N - 1)[:, None].expand(N, N)
    everything = torch.ones(N, N, dtype=torch.bool)
    for hidden in (band(N, N, 0, 0), PAST.tril(-3), rows, rows.mT.flip(-1), last_row, everything):
        assert_attends(PAST & ~hidden, hidden.expand(2, 1, N, N), batch=2)
    assert_attends(~PAST, PAST, attn_mask_type="arbitrary")


def test_a_graph_refuses_it_too():
    attention = torch.compile(layers.DotProductAttention(2, 4), backend="eager", fullgraph=True)
    x = draw(N, 1, 2, 4)
    attention(x, x, x, ~PAST[None, None])
    with pytest.raises(RuntimeError, match="shows the future"):
        attention(x, x, x, PAST[None, None])


@pytest.mark.gpu
def test_on_a_gpu_only_the_first_call_waits_to_check_masks_and_angles():
    layer = layers.MultiheadAttention(16, 2, attention_dropout=0, device="cuda")
    x = torch.ones(N, 1, 16, device="cuda")
    visible = PAST[None, None].cuda()
    angles = layers.RotaryPositionEmbedding(8)(N, device=x.device)
    call = partial(layer, x, rotary_pos_emb=angles, cu_seqlens=torch.tensor([0, 3, N]))
    with pytest.raises(ps.ArgumentError, match="shows the future"):
        call(visible)
    call(~visible)
    with null_gpu.counting_host_waits() as waits:
        call(~visible)
        call(~visible, position_ids=torch.arange(N, device="cuda"))
    assert not waits


@pytest.mark.parametrize("mask_type", ["causal", "causal_bottom_right"])
def test_one_mask_hides_only_the_keys_of_a_transformer_layer(mask_type):
    layer = layers.TransformerLayer(16, 32, 2).eval()
    x = torch.randn(6, 2, 16)
    padding = torch.arange(6) >= torch.tensor([[6], [4]])
    found = layer(x, padding, f"padding_{mask_type}")
    torch.testing.assert_close(found, layer(x, padding, mask_type))
