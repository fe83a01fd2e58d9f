"""Whole layers with attention: on every layout, recomputed, in FP8 and compiled."""

import contextlib
import copy
from functools import partial
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from torch.utils.checkpoint import (
    CheckpointPolicy,
    checkpoint,
    create_selective_checkpoint_contexts,
)

import fp8
import layers
import parallel_state as ps
from layers._ops.attention import tiled
from parallel_state import _torch_private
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


class Largest(TorchDispatchMode):
    """The most elements of any result, also inside our operators."""

    numel = 0

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        inner = {"attention": tiled._forward, "attention_backward": tiled._backward}
        if operation.namespace == "parallel_state":
            with self:
                return inner[operation.__name__.partition(".")[0]]._init_fn(*args)
        result = operation(*args, **(kwargs or {}))
        sizes = (x.numel() for x in tree_leaves(result) if isinstance(x, torch.Tensor))
        self.numel = max([self.numel, *sizes])
        return result


@on_ranks(2)
def test_no_tensor_grows_with_the_square_of_the_length(rank):
    length = 4096
    calls = [
        ({}, {}),
        ({"attention_dropout": 0.1}, {}),
        ({"window_size": (2000, 0)}, {}),
        ({}, {"cu_seqlens": torch.tensor([0, 100, 3000])}),
        ({}, {"attention_mask": torch.arange(length)[None] > 3000}),
    ]
    for cp, kind in ((1, None), (2, "all_gather"), (2, "p2p")):
        ps.destroy_model_parallel()
        ps.initialize_model_parallel(context_parallel_size=cp)
        for options, arguments in calls:
            x = torch.ones(length // cp, 1, 1, 8, requires_grad=True)
            attention = layers.DotProductAttention(1, 8, cp_comm_type=kind, **options)
            with Largest() as largest:
                attention(x, x, x, **arguments).sum().backward()
            assert x.numel() <= largest.numel <= 64 * length, (kind, options, arguments)


def test_one_process_with_a_window_matches_the_dense_layer():
    layer = cases.build_transformer(window_size=(3, 0), params_dtype=torch.float64)
    weights, x = cases.randomize(layer), draw(cases.LENGTH, 2, cases.HIDDEN)
    too_early = torch.ones(cases.LENGTH, cases.LENGTH, dtype=torch.bool).tril(-4)
    expected = dense.transformer(x, weights, cases.HEADS, mask=too_early)
    assert_near(layer(x), expected.detach(), 1e-11, "window")


@on_ranks(4)
def test_a_program_with_groups_of_its_own_and_no_context(rank):
    """In the style of Transformer Engine's guide to parallelism."""
    import layers as te

    tp_group, _ = dist.new_subgroups_by_enumeration([[0, 1], [2, 3]])
    cp_group, _ = dist.new_subgroups_by_enumeration([[0, 2], [1, 3]])
    options = {"hidden_dropout": 0.0, "attention_dropout": 0.0, "name": "layer", "device": "cpu"}
    whole = te.TransformerLayer(HIDDEN, 64, 4, **options)
    layer = te.TransformerLayer(
        HIDDEN, 64, 4, set_parallel_mode=True, tp_group=tp_group, sequence_parallel=True, **options
    )
    layer.set_tensor_parallel_group(tp_group)
    layer.set_context_parallel_group(cp_group, dist.get_process_group_ranks(cp_group), None, "p2p")
    layer = copy.deepcopy(layer)
    model = torch.nn.parallel.DistributedDataParallel(layer, process_group=cp_group)

    def mine(x):
        chunks = x.chunk(4)
        return torch.cat([chunks[rank // 2], chunks[3 - rank // 2]]).chunk(2)[rank % 2]

    x = draw(16, 2, HIDDEN).float()
    whole(x).square().sum().backward()
    y = te.checkpoint(model.module, mine(x), use_reentrant=False, tp_group=tp_group)
    torch.testing.assert_close(y, mine(whole(x)))
    model(mine(x), attention_mask=None).square().sum().backward()
    for name in ("layernorm_mlp.layer_norm_weight", "self_attention.proj.bias"):
        torch.testing.assert_close(
            2 * layer.get_parameter(name).grad, whole.get_parameter(name).grad
        )

    recipe = fp8.DelayedScaling(fp8_format=fp8.Format.HYBRID, amax_history_len=16)
    with te.autocast(enabled=True, recipe=recipe, amax_reduction_group=dist.group.WORLD):
        y = model(mine(x))
    y.sum().backward()
    assert 0 < (y - mine(whole(x))).abs().max() < 0.05
    for tool in (partial(layers.clip_grad_norm_, max_norm=1.0), layers.full_state_dict):
        with pytest.raises(ps.ParallelStateError):
            tool(layer)
    with pytest.raises(ps.LayoutError, match="Pass tp_group to its constructor"):
        whole.set_tensor_parallel_group(tp_group)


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


# What `seeded_sums` gives on release 81d2251.
ONE_PROCESS = [0.438826388, 0.46629762, 0.482898153]
TWO_RANKS = [[0.261589293, 0.273353997, 0.264741862], [0.175154151, 0.185745609, 0.220785975]]


def seeded_sums():
    """Of a layer's results with dropout from torch's generator, on this rank's tokens."""
    x = layers.split_sequence(draw(8, 2, 8))
    padding = torch.arange(8) >= torch.tensor([[8], [5]])
    sums = []
    for arguments in ({}, {"attention_mask": padding}, {"cu_seqlens": torch.tensor([0, 3, 8])}):
        ps.manual_seed(1)
        layer = layers.TransformerLayer(
            8, 8, 2, num_gqa_groups=1, attention_dropout=0.5, params_dtype=torch.float64, name="l"
        )
        sums.append((layer(x, **arguments) - x).abs().sum().item())
    return sums


@on_ranks(2)
def test_short_sequences_keep_their_seeded_dropout(rank):
    assert seeded_sums() == pytest.approx(ONE_PROCESS, rel=1e-8)
    ps.initialize_model_parallel(context_parallel_size=2)
    assert seeded_sums() == pytest.approx(TWO_RANKS[rank], rel=1e-8)


@on_ranks(2)
def test_dropout_follows_tes_cut(rank):
    def dropped():
        bounds = torch.tensor([0, 4, 16])
        x = layers.split_sequence(torch.ones(16, 8), cu_seqlens_q=bounds)
        with ps.rng.batch(step=0, first_sample=0):
            return layers.Dropout(0.5, name="dropout")(x, cu_seqlens_q=bounds)

    ps.initialize_model_parallel(context_parallel_size=2)
    ps.manual_seed(0)
    assert torch.equal(dropped(), cp_part(alone(dropped), [0, 4]))


def test_a_decoders_lengths_hide_none_of_the_encoders_tokens():
    layer = layers.TransformerLayer(8, 8, 2, layer_type="decoder").eval()
    x, encoded = draw(6, 2, 8).float(), draw(6, 2, 8, seed=1).float()
    padded = layer(x, encoder_output=encoded, cu_seqlens_q=torch.tensor([0, 6, 8]))
    torch.testing.assert_close(padded[:2], layer(x, encoder_output=encoded)[:2])


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("value", [torch.nan, torch.inf])
def test_an_overflow_in_one_document_shows_there_alone(dtype, value):
    q, k = (draw(64, 1, 1, 8, seed=seed).to(dtype) for seed in range(2))
    q[1] = value
    y = layers.DotProductAttention(1, 8)(q, k, k, cu_seqlens=torch.tensor([0, 32]))
    assert y[1].isnan().all() and y[2:].isfinite().all()


@on_ranks(2)
def test_ranks_that_would_communicate_in_different_ways_are_named(rank):
    ps.initialize_model_parallel(context_parallel_size=2)
    for fsdp in (False, True):
        model = layers.GPT(16, 16, 2, 2, cp_comm_type=["p2p", "a2a"][rank])
        with pytest.raises(ps.AgreementError, match="cp_comm_type") as raised:
            layers.data_parallel(model, fsdp=fsdp)
        assert "p2p" in str(raised.value) and "a2a" in str(raised.value)
    layers.data_parallel(layers.GPT(16, 16, 2, 2, cp_comm_type=[None, "all_gather"][rank]))


@pytest.mark.parametrize(
    ("capability", "head_size", "expected"),
    [((8, 9), 192, True), ((8, 6), 256, False), ((12, 0), 200, False), ((9, 0), 256, True)],
)
def test_flash_attention_is_not_chosen_where_its_backward_pass_could_refuse(
    capability, head_size, expected
):
    """Torch says yes to all of these for as long as no gradient is asked for."""
    with (
        mock.patch("torch.cuda.get_device_capability", return_value=capability),
        mock.patch("torch.backends.cuda.can_use_flash_attention", return_value=True),
        mock.patch.object(torch.Tensor, "is_cuda", True),
    ):
        q = torch.zeros(4, 1, 2, head_size, dtype=torch.bfloat16)
        assert _torch_private.has_flash_attention(q, q, q) == expected
