"""`InferenceParams`: decoding step by step gives what one pass over each whole sequence does."""

import copy

import pytest
import torch
from torch.nn.utils.rnn import pad_sequence

import fp8
import layers
import parallel_state as ps
from tests.layer_tests.cases import draw
from tests.ranks import on_ranks
from tests.training.common import CLOSE, VOCAB, alone, chunks_of_gpt, gpt, start

HIDDEN = 32
# Sequences begin, end and change places, an id is used again, and a prompt comes in two parts.
RAGGED = [
    {"a": 5, "b": 2},
    {"a": 1, "b": 3, "c": 4},
    {"c": 1, "a": 1},
    {"b": 3, "c": 1, "a": 2},
    {"b": 1, "c": 1, "a": 1},
]
UNIFORM = [dict.fromkeys(range(2), count) for count in (5, 1, 3, 1)]


def decode(run_step, run_whole, values, steps=RAGGED, **tolerances):
    """`run_step` takes a cache and each sequence's new values, and gives each one's results."""
    cache = layers.InferenceParams(3, 10)
    histories = {}
    for number, step in enumerate(steps):
        cache.pre_step(step)
        new = [values(count, 10 * number + row) for row, count in enumerate(step.values())]
        pairs = zip(step, new, strict=True)
        histories = {key: torch.cat([histories.get(key, x[:0]), x]) for key, x in pairs}
        for key, found in zip(step, run_step(cache, new), strict=True):
            expected = run_whole(histories[key][:, None])[-step[key] :, 0]
            torch.testing.assert_close(found, expected, **(tolerances or CLOSE))


def padded(new, extra=0):
    """As [sequence, batch, ...], with NaN for padding where that is possible."""
    filler = torch.nan if new[0].is_floating_point() else 0
    longer = new[0].new_full((max(map(len, new)) + extra, *new[0].shape[1:]), filler)
    return pad_sequence([*new, longer], padding_value=filler)[:, : len(new) + (extra > 0)]


def unpadded(y, new):
    return [y[: len(x), row] for row, x in enumerate(new)]


def hidden_states(count, seed):
    return draw(count, HIDDEN, seed=seed)


def tokens(count, seed):
    return torch.randint(VOCAB, (count,), generator=torch.Generator().manual_seed(seed))


def block(**options):
    options = {"num_gqa_groups": 2, "params_dtype": torch.float64, "name": "block", **options}
    layer = layers.TransformerLayer(HIDDEN, 16, 4, init_method=layers.normal_init(0.3), **options)
    return layer.eval().requires_grad_(False)


ANGLES = layers.RotaryPositionEmbedding(8)(10)
OPTIONS = [
    ({}, {}),
    ({"window_size": (2, 0), "qk_norm_type": "RMSNorm"}, {}),
    ({"softcap": 1.0, "self_attn_mask_type": "padding_causal"}, {}),
    ({"num_gqa_groups": 4}, {"core_attention_bias_type": "alibi", "rotary_pos_emb": None}),
]


@pytest.mark.parametrize("steps", [RAGGED, UNIFORM], ids=["ragged", "uniform"])
@pytest.mark.parametrize("order", ["sbhd", "bshd", "thd"])
@pytest.mark.parametrize(("options", "arguments"), OPTIONS)
def test_a_layer_in_each_format(steps, order, options, arguments):
    layer, whole = block(attn_input_format=order, **options), block(**options)
    arguments = {"rotary_pos_emb": ANGLES, **arguments}

    def run_step(cache, new):
        if order == "thd":
            y = layer(torch.cat([*new, new[0]]), inference_params=cache, **arguments)
            return y[: -len(new[0])].split([len(x) for x in new])
        swap = (lambda x: x.transpose(0, 1)) if order == "bshd" else (lambda x: x)
        x = swap(padded(new, extra=len(new) % 2))
        return unpadded(swap(layer(x, inference_params=cache, **arguments)), new)

    decode(run_step, lambda x: whole(x, None, "causal", **arguments), hidden_states, steps)


def test_multihead_attention_in_transformer_engines_words():
    attention = layers.MultiheadAttention(HIDDEN, 4, qkv_format="bshd").double().eval()
    cache = layers.InferenceParams(2, 10, 4, 8, torch.float64, qkv_format="bshd")
    x = draw(2, 6, HIDDEN)
    expected = attention(x, rotary_pos_emb=ANGLES)
    for _ in range(2):
        for begin, end in ((0, 4), (4, 5), (5, 6)):
            cache.pre_step({7: end - begin, 3: end - begin})
            assert cache.get_seqlens_pre_step().tolist() == [begin, begin]
            y = attention(
                x[:, begin:end],
                attn_mask_type="padding_causal",
                rotary_pos_emb=ANGLES,
                cu_seqlens_q=torch.arange(3) * (end - begin),
                cu_seqlens_kv=torch.arange(3) * end,
                inference_params=cache,
            )
            torch.testing.assert_close(y, expected[:, begin:end], **CLOSE)
        cache.reset()
    with pytest.raises(ps.StateError, match="cached keys have no gradients"):
        y.sum().backward()


@pytest.mark.slow
def test_a_compiled_layer_decodes_too():
    layer = block()
    compiled = torch.compile(layer, backend="eager")

    def run_step(cache, new):
        return unpadded(compiled(padded(new), rotary_pos_emb=ANGLES, inference_params=cache), new)

    decode(run_step, lambda x: layer(x, rotary_pos_emb=ANGLES), hidden_states)


def test_a_decoder_with_a_bias_by_position():
    layer, memory, bias = block(layer_type="decoder"), draw(7, 2, HIDDEN), draw(1, 4, 10, 10)

    def run(x, stop, **arguments):
        own = bias[:, :, stop - len(x) : stop, :stop]
        arguments |= {"core_attention_bias_type": "post_scale_bias", "core_attention_bias": own}
        return layer(x, encoder_output=memory, rotary_pos_emb=ANGLES, **arguments)

    x, cache = draw(6, 2, HIDDEN, seed=1), layers.InferenceParams(2, 10)
    for begin, end in ((0, 4), (4, 5), (5, 6)):
        cache.pre_step(dict.fromkeys("ab", end - begin))
        found = run(x[begin:end], end, inference_params=cache)
        torch.testing.assert_close(found, run(x, 6)[begin:end], **CLOSE)


@pytest.mark.parametrize("recipe", [fp8.DelayedScaling(), fp8.MXFP8BlockScaling()], ids=type)
def test_in_fp8_with_scales_that_do_not_depend_on_other_tokens(recipe):
    layer = block()

    def run_step(cache, new):
        return unpadded(layer(padded(new).nan_to_num(), inference_params=cache), new)

    plain = layer(hidden_states(4, 0)[:, None])
    with fp8.autocast(recipe=recipe):
        assert not torch.allclose(layer(hidden_states(4, 0)[:, None]), plain, rtol=1e-3)
        decode(run_step, layer, hidden_states, rtol=1e-5, atol=1e-5)


@pytest.mark.gpu
@pytest.mark.parametrize("steps", [RAGGED, UNIFORM], ids=["ragged", "uniform"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_on_a_gpu(steps, dtype):
    for window in (None, (2, 0)):
        layer = block(device="cuda", params_dtype=dtype, window_size=window)

        def run(x, layer=layer, **arguments):
            return layer(x.to("cuda", dtype), rotary_pos_emb=ANGLES, **arguments)

        def run_step(cache, new, run=run):
            return unpadded(run(padded(new).nan_to_num(), inference_params=cache), new)

        tolerance = 1e-4 if dtype == torch.float32 else 0.1
        decode(run_step, run, hidden_states, steps, rtol=tolerance, atol=tolerance)


@on_ranks(4)
def test_a_gpt_under_tp_with_and_without_sequence_parallelism(rank):
    start(tp=4)
    for options in ({}, {"window_size": (3, 0)}, {"moe": {"num_experts": 4}}):
        whole = alone(gpt, **options).eval().requires_grad_(False)
        for is_split in (False, True):
            model = gpt(sequence_parallel=is_split, **options).eval().requires_grad_(False)

            def run_step(cache, new, model=model):
                logits = model(padded(new), inference_params=cache)
                assert len(logits) == max(map(len, new))
                return unpadded(model.embedding.gather_logits(logits), new)

            decode(run_step, whole, tokens)


@on_ranks(4)
def test_under_sequence_parallelism_a_layer_takes_all_new_tokens_or_its_part(rank):
    start(tp=4)  # with more ranks than KV heads
    whole = alone(block)
    layer = block(set_parallel_mode=True, sequence_parallel=True)

    def with_all(cache, new):
        return unpadded(layer(padded(new), rotary_pos_emb=ANGLES, inference_params=cache), new)

    def with_parts(cache, new):
        x = padded(new, extra=-max(map(len, new)) % 4)
        y = layer(x.chunk(4)[rank], rotary_pos_emb=ANGLES, inference_params=cache)
        return unpadded(layers.mappings.gather_from_sequence_parallel_region(y), new)

    for run_step in (with_all, with_parts):
        decode(run_step, lambda x: whole(x, rotary_pos_emb=ANGLES), hidden_states)


@on_ranks(4)
def test_a_pipeline_decodes_with_one_microbatch(rank):
    start(tp=2, pp=2)
    whole = alone(gpt, 4).eval().requires_grad_(False)
    (model,) = chunks_of_gpt(sequence_parallel=True)
    pipeline = layers.Pipeline(model, model.loss, microbatches=2)

    def run_step(cache, new):
        outputs = pipeline.predict([padded(new)], kwargs=[{"inference_params": cache}])
        logits = [outputs and model.embedding.gather_logits(outputs[0])]
        torch.distributed.broadcast_object_list(logits, src=3)
        return unpadded(logits[0], new)

    decode(run_step, whole, tokens)


def test_mistakes_are_named_and_leave_the_cache_as_it_was():
    layer, other, x = block(), block(), draw(3, 2, HIDDEN)
    cache = layers.InferenceParams(2, 4)
    with pytest.raises(ps.StateError, match="Call pre_step"):
        layer(x, inference_params=cache)
    cache.pre_step({"a": 2, "b": 2})
    for call, message in (
        (lambda: cache.pre_step({"a": 1, "b": 3}), "'b' would have 5 tokens"),
        (lambda: cache.pre_step(dict.fromkeys("abc", 1)), "max_batch_size=2"),
        (lambda: cache.pre_step({"a": 0}), r"step_dict\['a'\]=0"),
        (lambda: layer(x[:1], inference_params=cache), r"\[2, 2\], but the input has \[1, 2\]"),
        (lambda: layer(x, torch.ones(2, 3) < 0, inference_params=cache), "on the right"),
        (lambda: layer(x, inference_params={}), "is a builtins.dict"),
        (lambda: layers.InferenceParams(2, 4, is_paged=True), "is_paged"),
    ):
        with pytest.raises(ps.ArgumentError, match=message):
            call()
    layer(x[:2], inference_params=cache)
    with pytest.raises(ps.StateError, match="already run in this step"):
        layer(x[:2], inference_params=cache)
    cache.pre_step({"a": 1, "b": 1})
    with pytest.raises(ps.StateError, match="did not run in the last step"):
        other(x[2:], inference_params=cache)
    torch.testing.assert_close(layer(x[2:], inference_params=cache), layer(x)[2:], **CLOSE)


@on_ranks(2)
def test_context_parallelism_is_refused(rank):
    start(cp=2)
    cache = layers.InferenceParams(1, 4)
    cache.pre_step({0: 1})
    with pytest.raises(ps.LayoutError, match="a KV cache needs whole"):
        gpt()(torch.zeros(1, 1, dtype=torch.long), inference_params=cache)


def test_a_refused_call_can_be_made_again_and_a_copy_goes_on_alone():
    layer, x, cache = block(), draw(4, 2, HIDDEN), layers.InferenceParams(2, 4)
    cache.pre_step({"a": 3, "b": 3})
    with torch.inference_mode():
        layer(x[:3], inference_params=cache)
    copied = copy.deepcopy(cache)
    cache.pre_step({"b": 1, "a": 1})
    with pytest.raises(ps.ArgumentError, match="Pass both or neither"):
        layer(x[3:].flip(1), core_attention_bias_type="post_scale_bias", inference_params=cache)
    found = layer(x[3:].flip(1), inference_params=cache).flip(1)
    copied.pre_step({"a": 1, "b": 1})
    for y in (found, layer(x[3:], inference_params=copied)):
        torch.testing.assert_close(y, layer(x)[3:], **CLOSE)


@pytest.mark.parametrize(
    ("bounds", "padded_bounds"), [([0, 2, 5], None), ([0, 3], None), ([0, 3, 5], [0, 4, 8])]
)
def test_packed_tokens_must_lie_where_the_step_says(bounds, padded_bounds):
    layer, x, cache = block(attn_input_format="thd"), draw(8, HIDDEN), layers.InferenceParams(2, 4)
    cache.pre_step({"a": 3, "b": 2})
    with pytest.raises(ps.ArgumentError, match="differs from the counts"):
        layer(
            x,
            cu_seqlens_q=torch.tensor(bounds),
            cu_seqlens_q_padded=padded_bounds and torch.tensor(padded_bounds),
            inference_params=cache,
        )
    right = {"cu_seqlens_q": torch.tensor([0, 3, 5, 5])}
    found = layer(x, inference_params=cache, **right)
    torch.testing.assert_close(found[:5], layer(x, **right)[:5], **CLOSE)


@pytest.mark.parametrize(
    "arguments",
    [
        {"enc_dec_window_size": (1, 1)},
        {"enc_dec_attn_mask_type": "causal"},
        {"core_attention_bias_type": "alibi"},
    ],
)
def test_cross_attention_that_depends_on_the_queries_positions_is_refused(arguments):
    x, cache = draw(3, 1, HIDDEN), layers.InferenceParams(1, 4)
    cache.pre_step({0: 3})
    with pytest.raises(ps.ArgumentError, match="no causal mask, window or ALiBi"):
        block(layer_type="decoder")(x, encoder_output=x, inference_params=cache, **arguments)


def test_a_gradient_for_the_values_alone_is_refused_too():
    x, cache = draw(3, 1, 2, 4), layers.InferenceParams(1, 4)
    cache.pre_step({0: 3})
    y = layers.DotProductAttention(2, 4)(x, x, x.clone().requires_grad_(), inference_params=cache)
    with pytest.raises(ps.StateError, match="cached keys have no gradients"):
        y.sum().backward()


@on_ranks(2)
def test_a_gpt_scores_its_new_tokens_and_refuses_the_old_ones(rank):
    start(tp=2)
    model, x = gpt(sequence_parallel=True).eval(), tokens(4, 0)[:, None]
    cache = layers.InferenceParams(1, 4)
    cache.pre_step({0: 3})
    found = model(x[:3], target=x[1:], inference_params=cache)
    torch.testing.assert_close(found, model(x, target=x.roll(-1))[:3], **CLOSE)
    cache.pre_step({0: 1})
    with pytest.raises(ps.ArgumentError, match="4 rows of tokens"):
        model(x, inference_params=cache)
    with pytest.raises(ps.ArgumentError, match="is a builtins.dict"):
        model(x, inference_params={})
