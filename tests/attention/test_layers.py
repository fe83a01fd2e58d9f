"""Whole layers with attention: on every layout, recomputed, in FP8 and compiled."""

import contextlib
from functools import partial

import pytest
import torch
import torch.distributed as dist
from torch.utils.checkpoint import (
    CheckpointPolicy,
    checkpoint,
    create_selective_checkpoint_contexts,
)

import fp8
import layers
import parallel_state as ps
from tests.attention.cases import CP_COMM_TYPES, cp_part
from tests.layer_tests import cases, dense
from tests.layer_tests.cases import assert_near, draw, own
from tests.ranks import on_ranks, run_ranks
from tests.training.common import alone, whole_gradients

LENGTH, HIDDEN = 48, 32
TES = [0, 16, 40]
# The constructor's options, the call's, and TE's cut if it applies.
VARIANTS = [
    ({"window_size": (5, 0), "num_gqa_groups": 1}, {"cu_seqlens": torch.tensor([0, 7, 30])}, None),
    (
        {"attn_input_format": "thd", "num_gqa_groups": 2, "rotary_pos_interleaved": True},
        {"cu_seqlens_q": torch.tensor([0, 11, 35]), "cu_seqlens_q_padded": torch.tensor(TES)},
        TES,
    ),
    (
        {"layer_type": "decoder", "fuse_qkv_params": True, "num_gqa_groups": 1}
        | {"apply_residual_connection_post_layernorm": True},
        {"checkpoint_core_attention": True},
        None,
    ),
    ({"attn_input_format": "bshd", "output_layernorm": True}, {}, None),
    ({"parallel_attention_mlp": True, "window_size": (0, 0)}, {}, None),
]


def step(variant, kind, *, is_split=True, through=None, recipe=None):
    """The whole output, input gradient and weights' gradients of one layer with dropout."""
    options, arguments, cuts = variant
    context = ps.current()
    ps.manual_seed(0)
    layer = layers.TransformerLayer(
        *(HIDDEN, 16, 8),
        set_parallel_mode=True,
        sequence_parallel=is_split,
        cp_comm_type=kind,
        params_dtype=torch.float64 if recipe is None else torch.float32,
        name="layer",
        **options,
    )
    cases.randomize(layer)
    manager = recipe and fp8.Fp8Manager(layer, recipe)
    order = options.get("attn_input_format")

    def mine(x):
        x = own(cp_part(x, cuts), 0 if is_split else None).to(next(layer.parameters()))
        return {"thd": x[:, 0], "bshd": x.transpose(0, 1), None: x}[order]

    interleaved = options.get("rotary_pos_interleaved", False)
    angles = layers.RotaryPositionEmbedding(4, interleaved=interleaved)(LENGTH)
    arguments = arguments | {"rotary_pos_emb": angles}
    if "layer_type" in options:
        arguments["encoder_output"] = mine(draw(24, 2, HIDDEN, seed=2))
    x = mine(draw(LENGTH, 2, HIDDEN)).requires_grad_()
    region = fp8.autocast(recipe=recipe) if manager else contextlib.nullcontext()
    with ps.rng.batch(step=1, first_sample=0), region:
        y = layer(x, **arguments) if through is None else through(layer, x, **arguments)
    y.backward(mine(draw(LENGTH, 2, HIDDEN, seed=1)))
    if context is not None and context.layout.cp > 1:
        for parameter in layer.parameters():
            dist.all_reduce(parameter.grad, group=context.group("cp"))
    return y.detach(), x.grad, whole_gradients(layer), mine


def assert_as_alone(variant, kind, tolerance=1e-10, **options):
    y, grad, weights, mine = step(variant, kind, **options)
    options.pop("through", None)
    whole_y, whole_grad, expected, _ = alone(step, variant, kind, **options)

    def part(x):
        order = variant[0].get("attn_input_format")
        return mine({"thd": x[:, None], "bshd": x.transpose(0, 1), None: x}[order]).double()

    what = variant[0], kind, options
    assert_near(y, part(whole_y), tolerance, what)
    assert_near(grad, part(whole_grad), tolerance, what)
    for name in filter(lambda name: "fp8_meta" not in name, expected):
        assert_near(weights[name], expected[name].double(), tolerance, (what, name), floor=1.0)


@pytest.mark.slow
@pytest.mark.parametrize(("tp", "levels"), [(2, [2, 1]), (1, [2, 2])])
def test_a_layer_with_dropout_computes_what_one_process_does(tp, levels):
    def body(rank):
        ps.initialize_model_parallel(
            tp, context_parallel_size=4 // tp, hierarchical_context_parallel_sizes=levels
        )
        for kind in CP_COMM_TYPES:
            for variant in VARIANTS:
                assert_as_alone(variant, kind)
            assert_as_alone(VARIANTS[0], kind, is_split=False, through=layers.checkpoint)
            # FP8 itself is off by 0.05 or more.
            recipe = fp8.DelayedScaling()
            assert_as_alone(VARIANTS[1], kind, 2e-3, recipe=recipe, through=layers.checkpoint)

    run_ranks(4, body, timeout=300)


@pytest.mark.slow
@on_ranks(2)
def test_compiled_whole_and_under_a_selective_checkpoint(rank):
    ps.initialize_model_parallel(context_parallel_size=2)

    def compiled(layer, x, **arguments):
        return torch.compile(layer, backend="aot_eager", fullgraph=True)(x, **arguments)

    def selective(layer, x, **arguments):
        def policy(context, operation, *args, **kwargs):
            is_kept = "attention" in operation.name() or "mm" in operation.name()
            return CheckpointPolicy.MUST_SAVE if is_kept else CheckpointPolicy.PREFER_RECOMPUTE

        contexts = partial(create_selective_checkpoint_contexts, policy)
        return checkpoint(layer, x, use_reentrant=False, context_fn=contexts, **arguments)

    for variant, kind in ((VARIANTS[0], "p2p"), (VARIANTS[1], "a2a")):
        assert_as_alone(variant, kind, through=compiled)
        assert_as_alone(variant, kind, through=selective)


def test_a_compiled_checkpoint_hands_every_keyword_to_its_function():
    def function(x, factor, debug=False, **options):
        return x.sin() * factor * (2 if debug else 1)

    def run(x, factor):
        return layers.checkpoint(function, x, factor=factor, debug=True, use_reentrant=False)

    inputs = draw(3).requires_grad_(), draw(3, seed=1).requires_grad_()
    y = torch.compile(run, backend="aot_eager", fullgraph=True)(*inputs)
    expected = function(*inputs, debug=True)
    torch.testing.assert_close(y, expected)
    torch.testing.assert_close(*(torch.autograd.grad(z.sum(), inputs) for z in (y, expected)))


@on_ranks(2)
def test_a_packed_document_does_not_feel_a_change_in_another(rank):
    ps.initialize_model_parallel(
        context_parallel_size=2, hierarchical_context_parallel_sizes=[1, 2]
    )
    x = draw(16, 1, 8).float()
    changed = x.clone()
    changed[2, 0, 0] = -9
    in_second = layers.split_sequence(torch.arange(16)) >= 5
    for kind in CP_COMM_TYPES:
        layer = layers.TransformerLayer(8, 8, 2, cp_comm_type=kind).eval()
        before, after = (
            layer(layers.split_sequence(tokens), cu_seqlens=torch.tensor([0, 5, 16]))
            for tokens in (x, changed)
        )
        assert torch.equal(before[in_second], after[in_second]) and before.isfinite().all()
        assert not torch.equal(before[~in_second][-1], after[~in_second][-1])


def test_one_process_with_a_window_matches_the_dense_layer():
    layer = cases.build_transformer(window_size=(3, 0), params_dtype=torch.float64)
    weights, x = cases.randomize(layer), draw(cases.LENGTH, 2, cases.HIDDEN)
    too_early = torch.ones(cases.LENGTH, cases.LENGTH, dtype=torch.bool).tril(-4)
    expected = dense.transformer(x, weights, cases.HEADS, mask=too_early)
    assert_near(layer(x), expected.detach(), 1e-11, "window")


@on_ranks(2)
def test_verify_takes_each_format_and_cut(rank):
    ps.initialize_model_parallel(context_parallel_size=2)
    bounds = torch.tensor([0, 4, 16])

    def packed(model):
        x = layers.split_sequence(draw(16, 8).float(), cu_seqlens_q=bounds)
        assert ps.get_context_parallel_world_size() == 1 or torch.equal(
            x, cp_part(draw(16, 8).float(), [0, 4])
        )
        with ps.rng.batch(step=0, first_sample=0):
            model(x, cu_seqlens_q=bounds).square().sum().backward()

    def batch_first(model):
        with ps.rng.batch(step=0, first_sample=0):
            model(layers.split_sequence(draw(4, 16, 8).float(), 1)).square().sum().backward()

    for order, run in (("thd", packed), ("bshd", batch_first)):
        build = partial(layers.TransformerLayer, 8, 8, 2, attn_input_format=order, name="layer")
        assert "matches one process" in layers.verify(
            lambda build=build: layers.data_parallel(build()), run
        )


def test_a_decoders_lengths_hide_none_of_the_encoders_tokens():
    layer = layers.TransformerLayer(8, 8, 2, layer_type="decoder").eval()
    x, encoded = draw(6, 2, 8).float(), draw(6, 2, 8, seed=1).float()
    padded = layer(x, encoder_output=encoded, cu_seqlens_q=torch.tensor([0, 6, 8]))
    torch.testing.assert_close(padded[:2], layer(x, encoder_output=encoded)[:2])
