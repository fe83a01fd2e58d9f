"""Packed tokens that `split_sequence` cut in one way, for a layer that is told the other."""

import io
from functools import partial

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn

import layers
import parallel_state as ps
from layers import mappings
from tests import null_gpu
from tests.attention.cases import cp_part
from tests.layer_tests.cases import draw
from tests.marks import slow
from tests.ranks import on_ranks, run_ranks
from tests.training.common import CLOSE, alone, start

ENDS = torch.tensor([0, 8, 32])
WHOLE = {"cu_seqlens": ENDS}
EACH = {"cu_seqlens_q": ENDS}
DOUBLE = {"params_dtype": torch.float64}


def transformer(**options):
    ps.manual_seed(0)
    options = {"hidden_dropout": 0, "attention_dropout": 0, **DOUBLE, **options}
    return layers.TransformerLayer(16, 16, 2, attn_input_format="thd", name="layer", **options)


def assert_refuses_only_the_other_cut(call, whole):
    for cut, right, wrong in (({}, WHOLE, EACH), (EACH, EACH, WHOLE)):
        call(layers.split_sequence(whole, **cut), **right)
        with pytest.raises(ps.ArgumentError, match=r"split_sequence\(\) cut .* the same cu_seq"):
            call(layers.split_sequence(whole, **cut), **wrong)


@on_ranks(2)
def test_the_other_cut_is_refused(rank):
    start(cp=2)
    layer, x = transformer(), draw(32, 16)
    sharded = layers.data_parallel(nn.Sequential(transformer()), fsdp=True)
    before = nn.Sequential(layers.Linear(16, 16, **DOUBLE), layers.RMSNorm(16, **DOUBLE))
    core = layers.DotProductAttention(2, 8, qkv_format="thd")
    sharded[0].register_forward_pre_hook(lambda _, args, __: (args, given), with_kwargs=True)
    given = {}

    def through_fsdp(x, **keywords):
        given.clear()
        given.update(keywords)
        return sharded(x.requires_grad_() * 2)

    for call in (
        layer,
        lambda x, **keywords: layer(x[:, None], **keywords),
        lambda x, **keywords: layers.checkpoint(layer, before(x.requires_grad_()), **keywords),
        lambda x, **keywords: core(*[x.view(-1, 2, 8)] * 3, **keywords),
        through_fsdp,
    ):
        assert_refuses_only_the_other_cut(call, x)
    assert_refuses_only_the_other_cut(lambda x, **keywords: layer(x + 1, **keywords), before(x))
    with pytest.raises(ps.ArgumentError, match="at other boundaries"):
        layer(layers.split_sequence(x, **EACH), cu_seqlens_q=torch.tensor([0, 16, 32]))


@on_ranks(2)
def test_right_programs_are_never_refused(rank):
    context = start(cp=2)
    x = draw(32, 16)
    expected = alone(lambda: transformer()(x, **WHOLE))
    layer = transformer()

    def assert_right(part, keywords):
        cuts = [0, 8] if keywords is EACH else None
        torch.testing.assert_close(layer(part, **keywords), cp_part(expected, cuts), **CLOSE)

    as_one, each = layers.split_sequence(x), layers.split_sequence(x, **EACH)
    assert_right(as_one, WHOLE)
    assert_right(each, EACH)
    assert_right(cp_part(x), WHOLE)
    assert_right(cp_part(x, [0, 8]), EACH)
    documents = x.clone().requires_grad_().split([8, 24])
    assert_right(torch.cat([layers.split_sequence(one) for one in documents]), EACH)
    assert_right(layers.split_sequence(x).copy_(each), EACH)

    # From one cut to the other, through the other rank.
    part = layers.split_sequence(x.clone().requires_grad_())
    gathered = mappings.gather_from_sequence_parallel_region(part, group=context.group("cp"))
    places = [None, None]
    dist.all_gather_object(places, cp_part(torch.arange(32)))
    assert_right(cp_part(gathered[torch.cat(places).argsort()], [0, 8]), EACH)

    one = torch.tensor([0, 0, 32])  # so both cuts are the same
    layer(layers.split_sequence(x, cu_seqlens_q=one), cu_seqlens=one)
    layer(as_one, cu_seqlens_q=one)
    layer(each, cu_seqlens_q=torch.tensor([0, 8, 8, 32]))

    file = io.BytesIO()
    torch.save(each, file)
    assert_right(torch.load(io.BytesIO(file.getvalue()), weights_only=True), EACH)


@pytest.mark.gpu
@on_ranks(2, backend="nccl")
def test_the_check_does_not_wait_for_a_gpu(rank):
    start(cp=2)
    layer = transformer(device="cuda", params_dtype=torch.float32)
    x, ends = draw(32, 16).float().cuda(), ENDS.cuda()
    run = partial(layer, layers.split_sequence(x, cu_seqlens_q=ends), **EACH)
    run()
    with null_gpu.counting_host_waits() as waits:
        run()
    assert not waits
    with pytest.raises(ps.ArgumentError, match="document by document"):
        layer(layers.split_sequence(x, **EACH), **WHOLE)


@pytest.mark.parametrize("tp", [1, slow(2)])
def test_the_cut_is_followed_through_embeddings_and_into_other_layers(tp):
    def body(rank):
        start(tp=tp, cp=2)
        split = {"sequence_parallel": True, **DOUBLE}
        layer = transformer(set_parallel_mode=True, sequence_parallel=True)
        ours = layers.VocabParallelEmbedding(8, 16, **split)
        frozen = layers.VocabParallelEmbedding(8, 16, **split).requires_grad_(False)
        torchs = nn.Embedding(8, 16, dtype=torch.float64)
        dropout = layers.Dropout(0.5, sequence_parallel=True)
        moe = layers.MoE(16, 8, 2, aux_loss_coeff=0.1, **split)
        whole_layer = transformer()

        def balanced(tokens, **keywords):
            with layers.Balancer(moe).step(32):
                moe(ours(tokens), **keywords)

        def dropped(tokens, cu_seqlens=None, cu_seqlens_q=None):
            x = dropout(ours(tokens), cu_seqlens_q=cu_seqlens_q)
            layer(x, cu_seqlens=cu_seqlens, cu_seqlens_q=cu_seqlens_q)

        for call in (
            lambda tokens, **keywords: layer(ours(tokens[:, None]) * 4, **keywords),
            lambda tokens, **keywords: layer(frozen(tokens), **keywords),
            lambda tokens, **keywords: whole_layer(F.dropout(torchs(tokens) + 1), **keywords),
            lambda tokens, **keywords: dropout(
                ours(tokens), cu_seqlens_q=keywords.get("cu_seqlens_q")
            ),
            dropped,
            balanced,
        ):
            assert_refuses_only_the_other_cut(call, torch.arange(32) % 8)

        tokens = layers.split_sequence(torch.arange(32)[:, None] % 8, **EACH)
        with pytest.raises(ps.ArgumentError, match="document by document"):
            layers.GPT(8, 16, 1, 2)(tokens, **WHOLE)
        # Looking must not unpack what a checkpoint has dropped, nor what a backward pass has freed.
        runs = []
        x = layers.checkpoint(lambda: runs.append(1) or torchs(tokens))
        whole_layer(x, **EACH)
        x = torchs(tokens)
        x.sum().backward()
        whole_layer(x, **EACH)
        assert len(runs) == 1

    run_ranks(2 * tp, body)
