"""Rotary positions that are given for each token."""

import math

import pytest
import torch

import layers
import parallel_state as ps
from tests.attention.cases import band, cp_part, dense_attention, documents, spans_of
from tests.layer_tests import cases, dense
from tests.layer_tests.cases import assert_near, draw, own
from tests.ranks import on_ranks
from tests.training.common import start, whole_gradients

LENGTH, HIDDEN, HEADS = 24, 16, 2
BOUNDS = [0, 8, 24]  # images of 2 x 4 and of 8 x 2 patches
IN_OWN_IMAGE = documents((LENGTH, LENGTH), spans_of(BOUNDS), spans_of(BOUNDS))


def angles_of_images(*grids):
    """A row for each patch. Half of the pairs turn with its row, and half with its column."""
    places = torch.cat([torch.cartesian_prod(*map(torch.arange, grid)) for grid in grids])
    angles = (places[:, :, None] * torch.tensor([1.0, 0.1])).flatten(1)
    return angles.repeat(1, 2)[:, None, None].double()


def attention(**options):
    options = {"attn_mask_type": "no_mask", "params_dtype": torch.float64, **options}
    return layers.MultiheadAttention(HIDDEN, HEADS, attention_dropout=0, name="a", **options)


def formula(x, weights, angles, allowed):
    """`angles` are each token's own."""

    def turn(part):
        turned = torch.complex(*part.chunk(2, -1)) * (1j * angles[..., :4]).exp()
        return torch.cat([turned.real, turned.imag], -1)

    q, k, v = dense.project_qkv(x, dense.under("qkv.", weights), HEADS, HEADS, {})
    return dense.linear(dense_attention(turn(q), turn(k), v, allowed), weights, "proj.")


def check(table, ids, allowed, order="sbhd", cuts=None, **arguments):
    layer = attention(set_parallel_mode=True, sequence_parallel=True, qkv_format=order)
    weights = cases.randomize(layer)
    x, grad = draw(2, LENGTH, 1 if order == "thd" else 2, HIDDEN)
    expected = formula(x, weights, table[:, 0][ids.view(LENGTH, -1)], allowed)
    expected.backward(grad)

    def mine(whole):
        part = own(cp_part(whole, cuts), 0)
        return {"thd": part[:, 0], "bshd": part.transpose(0, 1), "sbhd": part}[order]

    ids = ids.t() if order == "bshd" else ids
    y = layer(mine(x), rotary_pos_emb=table, position_ids=ids, **arguments)
    y.backward(mine(grad))
    assert_near(y, mine(expected.detach()), 1e-10, order)
    for parameter in layer.parameters():
        torch.distributed.all_reduce(parameter.grad, group=ps.current().group("cp"))
    for name, found in whole_gradients(layer).items():
        assert_near(found, weights[name].grad, 1e-10, name, floor=1.0)


@on_ranks(2)
def test_each_token_gets_the_row_that_it_is_given(rank):
    images = angles_of_images((2, 4), (8, 2))
    rows, bounds = torch.arange(LENGTH), torch.tensor(BOUNDS)
    by_sample = torch.stack([rows % 5, (rows - 7).clamp(min=0)], 1)
    table = layers.RotaryPositionEmbedding(8)(17).double()
    for sizes in ({"tp": 2}, {"cp": 2}):
        start(**sizes)
        check(images, rows, IN_OWN_IMAGE, "thd", cu_seqlens=bounds)
        check(images, rows, IN_OWN_IMAGE, "thd", BOUNDS[:-1], cu_seqlens_q=bounds)
        for order in ("sbhd", "bshd"):
            check(table, by_sample, band(LENGTH, LENGTH), order)

    x = cp_part(draw(LENGTH, HIDDEN))
    for message, angles, ids in (
        ("pass position_ids=torch.arange", images, None),
        ("whole sequence has 24 tokens", images, cp_part(rows)),
        ("position 17 .* not among the 17 rows", table, rows),
        ("position -1 ", images, rows - 1),
        ("holds indices", images, rows.float()),
    ):
        with pytest.raises(ps.ArgumentError, match=message):
            attention()(x, rotary_pos_emb=angles, position_ids=ids, cu_seqlens=bounds)


@pytest.mark.parametrize("order", ["sbhd", "bshd"])
def test_a_decoder_layer_hands_them_to_its_queries_and_its_own_keys(order):
    layer = layers.TransformerLayer(16, 8, 2, attn_input_format=order, layer_type="decoder").eval()
    x, encoded, ids = draw(4, 4, 16).float(), draw(4, 4, 16, seed=1).float(), torch.arange(4)
    by_sample = ids.expand(4, 4) if order == "bshd" else ids.expand(4, 4).t()
    table = layers.RotaryPositionEmbedding(8)(9)
    found = layer(x, encoder_output=encoded, rotary_pos_emb=table, position_ids=by_sample)
    torch.testing.assert_close(found, layer(x, encoder_output=encoded, rotary_pos_emb=table))

    cross = layer.inter_attention
    found = cross(x, None, encoded, rotary_pos_emb=table, position_ids=ids + 5)
    torch.testing.assert_close(found, cross(x, None, encoded, rotary_pos_emb=(table[5:], table)))
    found = cross(x, None, encoded, rotary_pos_emb=table, position_ids=(None, ids + 5))
    torch.testing.assert_close(found, cross(x, None, encoded, rotary_pos_emb=(table, table[5:])))


def test_a_table_is_not_refused_where_both_readings_agree():
    layer = attention()
    weights, x = cases.randomize(layer), draw(LENGTH, 1, HIDDEN)
    places = torch.cat([torch.arange(8), torch.arange(16)])
    rotary = layers.RotaryPositionEmbedding(8)
    for table in (
        rotary(LENGTH),
        rotary(LENGTH, offset=10**6),
        rotary(LENGTH) % math.tau,
        angles_of_images((6, 4)),
        draw(16, 1, 1, 4).repeat(1, 1, 1, 2),
    ):
        y = layer(x, rotary_pos_emb=table, cu_seqlens=torch.tensor(BOUNDS))
        assert_near(
            y, formula(x, weights, table[places].double(), IN_OWN_IMAGE).detach(), 1e-10, "y"
        )


def test_angles_in_16_bits_are_refused_unless_allowed():
    layer, x = attention(), draw(4, 1, HIDDEN)
    angles = layers.RotaryPositionEmbedding(8)(4).bfloat16()
    compiled = torch.compile(layer, backend="eager")
    for call in (layer, compiled):
        with pytest.raises(ps.ArgumentError, match=r'is torch.bfloat16.*allow\("positions"\)'):
            call(x, rotary_pos_emb=angles)
    with ps.allow("positions"):
        assert torch.equal(layer(x, rotary_pos_emb=angles), layer(x, rotary_pos_emb=angles.float()))


@pytest.mark.slow
def test_positions_compile_whole():
    layer, x = attention(), draw(LENGTH, 2, HIDDEN)
    images = angles_of_images((2, 4), (8, 2))
    compiled = torch.compile(layer, backend="aot_eager", fullgraph=True)
    ids = torch.stack([torch.arange(LENGTH), torch.arange(LENGTH).flip(0)], 1)
    arguments = {"rotary_pos_emb": images, "cu_seqlens": torch.tensor(BOUNDS)}
    torch.testing.assert_close(*(f(x, position_ids=ids, **arguments) for f in (compiled, layer)))
    with pytest.raises(RuntimeError, match="unevenly spaced"):
        compiled(x, **arguments)
    with pytest.raises(RuntimeError, match="Give both the same"):
        compiled(x, rotary_pos_emb=layers.RotaryPositionEmbedding(8, interleaved=True)(LENGTH))
