"""What the layers promise beyond their numbers."""

import copy
import pickle

import pytest
import torch
import torch.distributed as dist
from torch import nn

import fp8
import layers
import parallel_state as ps
from layers import mappings
from layers._backends.native import Backend
from layers._ops import collectives
from parallel_state import _torch_private
from tests.fp8_tests.common import assert_equal
from tests.layer_tests import cases, dense
from tests.layer_tests.cases import BATCH, FFN, HEADS, HIDDEN, LENGTH, draw, own
from tests.ranks import on_ranks, run_ranks

PARALLEL = {"set_parallel_mode": True, "sequence_parallel": True}


def shard(tp, rank=0):
    return ps.ParallelContext.offline(ps.Layout(tp, tp=tp), rank)


def block(x, **arguments):
    return layers.TransformerLayer(16, 16, 2)(x, **arguments)


X = torch.ones(4, 2, 16)


@pytest.mark.parametrize(
    ("action", "message"),
    [
        (
            lambda: layers.Linear(8, 6, parallel_mode="column", context=shard(4)),
            "out_features=6 is not divisible by tp=4",
        ),
        (
            lambda: layers.LayerNormMLP(8, 6, set_parallel_mode=True, context=shard(4)),
            "ffn_hidden_size=6",
        ),
        (
            lambda: layers.TransformerLayer(
                24, 8, 12, num_gqa_groups=3, **PARALLEL, context=shard(2)
            ),
            "neither split nor",
        ),
        (lambda: layers.TransformerLayer(16, 8, 8, num_gqa_groups=3), "num_gqa_groups=3"),
        (
            lambda: layers.TransformerLayer(16, 8, 2, sequence_parallel=True, context=shard(2)),
            "set_parallel_mode=True",
        ),
        (lambda: layers.TransformerLayer(16, 8, 2, hidden_dropout=1.5), "hidden_dropout=1.5"),
        (lambda: layers.LayerNormLinear(8, 8, parallel_mode="row"), "parallel_mode='row'"),
        (lambda: layers.LayerNormMLP(8, 8, activation="swish"), "activation='swish'"),
        (
            lambda: layers.Linear(8, 8, symmetric_ar_type="two_shot"),
            "does not implement .* symmetric_ar_type='two_shot'",
        ),
        (lambda: layers.Linear(8, 8, param_dtype=torch.half), "Did you mean 'params_dtype'"),
        (lambda: layers.Linear(8, 8, tp_size=2), "tp_size=2"),
        (lambda: layers.Linear(8, 8)(X), r"takes 8 features .* \(4, 2, 16\)"),
        (lambda: layers.Linear(16, 8)(X.to("meta")), "is on cpu, but its input is on meta"),
        (lambda: layers.RMSNorm(16, device="meta")(X), "to_empty"),
        (lambda: layers.Linear(16, 8)(X.bfloat16()), "torch.autocast"),
        (
            lambda: layers.VocabParallelEmbedding(11, 4)(torch.tensor([[3, 11]])),
            r"token 11 at index \[0, 1\]",
        ),
        (lambda: layers.VocabParallelEmbedding(11, 4)(torch.tensor([-1])), "token -1"),
        (lambda: layers.VocabParallelEmbedding(11, 4)(torch.ones(1)), "torch.int64"),
        (lambda: layers.vocab_parallel_cross_entropy(X, torch.full((4, 2), 16)), "target 16"),
        (
            lambda: layers.vocab_parallel_cross_entropy(X, torch.zeros(2, 4).long()),
            "one target for each row",
        ),
        (lambda: block(X, attention_mask=torch.ones(2, 1, 1, 4)), "Pass booleans"),
        (lambda: block(X, self_attn_mask_type="padding"), "needs attention_mask"),
        (lambda: block(X, cu_seqlens=torch.tensor([0, 3, 2])), "cu_seqlens entry 2"),
        (lambda: block(X, rotary_pos_emb=layers.RotaryPositionEmbedding(8)(3)), "4 positions"),
        (
            lambda: layers.clip_grad_norm_(layers.Linear(4, 4).parameters(), 1.0),
            "Pass the module itself",
        ),
    ],
)
def test_bad_input_gets_a_clear_error(action, message):
    with pytest.raises(ps.ArgumentError, match=message):
        action()


@on_ranks(2)
def test_bad_input_is_refused_on_every_rank(rank):
    ps.initialize_model_parallel(2)
    with pytest.raises(ps.ArgumentError, match="token 11"):  # a row of padding on rank 1
        layers.VocabParallelEmbedding(11, 4)(torch.tensor([11]))
    with pytest.raises(ps.ArgumentError, match="multiple of 2 positions"):
        layers.Linear(8, 8, parallel_mode="row", sequence_parallel=True)(torch.ones(3, 2, 4))
    group = ps.get_tensor_model_parallel_group()
    accepted = layers.Linear(8, 8, parallel_mode="row", tp_group=group, tp_size=2)
    assert accepted.weight.shape == (8, 4)


def test_a_second_derivative_is_refused_rather_than_wrong():
    x = X.clone().requires_grad_()
    with pytest.raises(ps.StateError, match="second derivative"):
        torch.autograd.grad(layers.LayerNormMLP(16, 16)(x).sum(), x, create_graph=True)


def test_outputs_may_be_changed_in_place():
    model = nn.Sequential(layers.LayerNorm(16), nn.ReLU(True), layers.Linear(16, 16), nn.ReLU(True))
    y = model(draw(4, 2, 16).float())
    y.sum().backward()
    assert y._base is None and model[0].weight.grad.any()


def test_rotary_angles_and_flat_packed_input_match_the_formula():
    layer, x, bounds = cases.build_transformer(), draw(LENGTH, 1, HIDDEN), [0, 10, LENGTH]
    expected = dense.transformer(x, cases.randomize(layer), HEADS, bounds=bounds, rotary_span=4)
    angles = layers.RotaryPositionEmbedding(8, 0.5)(14)
    found = layer(x[:, 0].float(), rotary_pos_emb=angles, cu_seqlens=torch.tensor(bounds))
    cases.assert_near(found, expected[:, 0].detach(), 1e-5, "packed")


@on_ranks(2)
def test_the_backward_pass_gathers_again_and_overlaps_its_collectives(rank):
    ps.initialize_model_parallel(2)
    layer = layers.Linear(16, 8, parallel_mode="column", sequence_parallel=True)
    saved = []
    events = []
    with torch.autograd.graph.saved_tensors_hooks(
        lambda t: saved.append(tuple(t.shape)) or t, lambda t: t
    ):
        y = layer(torch.ones(5, 1, 16, requires_grad=True))
    assert saved == [(5, 16), (4, 16)]

    def spy(owner, name, label):
        real = getattr(owner, name)
        setattr(
            owner,
            name,
            lambda *args, **kwargs: events.append(label(args, kwargs)) or real(*args, **kwargs),
        )

    for name in ("all_gather", "reduce_scatter"):
        spy(
            _torch_private,
            name,
            lambda _, kwargs, name=name: f"{name} async={kwargs.get('async_op')}",
        )
    for name in ("input_gradient", "weight_gradient"):
        spy(Backend, name, lambda *_, name=name: name)
    spy(collectives.AsyncResult, "wait", lambda args, _: f"wait for {len(args[0].result)} rows")
    y.sum().backward()
    assert events == [
        "all_gather async=True",
        "input_gradient",
        "reduce_scatter async=True",
        "wait for 10 rows",
        "weight_gradient",
        "wait for 5 rows",
    ]


@on_ranks(2)
def test_axes_of_size_one_do_not_communicate(rank):
    ps.initialize_model_parallel()
    model = layers.GPT(11, 16, 1, 2, sequence_parallel=True, dropout=0.1)
    tokens = torch.ones(4, 2).long()
    with torch.profiler.profile() as profile, fp8.autocast():
        model.loss(model(tokens), tokens).sum().backward()
    names = {event.name for event in profile.events()}
    assert "aten::mm" in names and not [name for name in names if "c10d" in name or "gloo" in name]


@pytest.mark.slow
@pytest.mark.parametrize(("tp", "use_fp8"), [(1, False), (2, True)])
def test_a_whole_model_compiles_into_one_graph(tp, use_fp8):
    def body(rank):
        ps.initialize_model_parallel(tp)
        model = layers.GPT(11, 16, 1, 2, sequence_parallel=True, dropout=0.25)
        tokens = torch.arange(16).view(8, 2) % 11

        def loss_of(tokens):
            return model.loss(model(tokens), tokens).sum()

        results = []
        for function in (torch.compile(loss_of, fullgraph=True, backend="aot_eager"), loss_of):
            for step in (1, 2):
                stance = torch.compiler.set_stance("default" if step == 1 else "fail_on_recompile")
                with stance, ps.rng.batch(step, 4), fp8.autocast(use_fp8):
                    loss = function(tokens)
                loss.backward()
                results.append([loss, *(parameter.grad for parameter in model.parameters())])
                model.zero_grad()
        torch.testing.assert_close(results[:2], results[2:], rtol=1e-4, atol=1e-5)
        assert results[0][0] != results[1][0]

    run_ranks(tp, body, timeout=300)


def test_a_model_built_on_meta_gets_the_same_values_later():
    options = {
        "num_gqa_groups": 1,
        "activation": "swiglu",
        "name": "block",
        "context": shard(2, 1),
        **PARALLEL,
    }
    with torch.device("meta"):
        late = layers.TransformerLayer(16, 32, 4, **options)
    assert all(parameter.is_meta for parameter in late.parameters())
    late.to_empty(device="cpu").reset_parameters()
    assert_equal(late.state_dict(), layers.TransformerLayer(16, 32, 4, **options).state_dict())
    for model in (late, copy.deepcopy(late)):
        mlp = model.layernorm_mlp
        marks = [
            (w.tensor_model_parallel, w.partition_dim, w.partition_stride) for w in mlp.parameters()
        ]
        assert marks == [(False, -1, 1)] * 2 + [(True, 0, 2)] * 2 + [(True, 1, 1), (False, -1, 1)]


def test_a_model_without_a_context_can_be_pickled():
    layer = layers.TransformerLayer(16, 16, 2).eval()
    assert_equal(pickle.loads(pickle.dumps(layer))(X), layer(X))


@pytest.mark.parametrize(
    "options", [{}, {"fuse_qkv_params": True}, {"num_gqa_groups": 1, "fuse_qkv_params": True}]
)
@on_ranks(2)
def test_main_grad_accumulates_in_place_of_grad(rank, options):
    ps.initialize_model_parallel(2)
    layer = cases.build_transformer(
        fuse_wgrad_accumulation=True, params_dtype=torch.float64, **PARALLEL, **options
    )
    weights, matrices = cases.randomize(layer), [p for p in layer.parameters() if p.dim() == 2]
    with pytest.raises(ps.StateError, match="Set weight.main_grad"):
        layer(own(draw(LENGTH, BATCH, HIDDEN), 0)).sum().backward()
    layer.zero_grad()
    for matrix in matrices:
        matrix.main_grad = torch.full_like(matrix, 99.0)
    for microbatch in range(2):
        x = draw(LENGTH, BATCH, HIDDEN, seed=microbatch)
        layer(own(x, 0), is_first_microbatch=microbatch == 0).square().sum().backward()
        dense.transformer(x, weights, HEADS, **options).square().sum().backward()
    assert all(matrix.grad is None for matrix in matrices)
    cases.assert_gradients(layer, weights, 1e-11, options, "main_grad")
    expected = torch.nn.utils.get_total_norm([weight.grad for weight in weights.values()])
    cases.assert_near(layers.clip_grad_norm_(layer, 1.0), expected, 1e-11, "norm")


@pytest.mark.parametrize("use_fp8", [False, True])
@pytest.mark.parametrize("bias", [False, True])
def test_a_backward_pass_that_stops_at_fc2_leaves_fc1s_main_grad_alone(use_fp8, bias):
    layer = layers.LayerNormMLP(16, 16, bias=bias, fuse_wgrad_accumulation=True)
    for weight in (layer.fc1_weight, layer.fc2_weight):
        weight.main_grad = torch.zeros_like(weight)
    with fp8.autocast(use_fp8):
        layer(draw(4, 16).float()).sum().backward(inputs=[layer.fc2_weight])
    assert layer.fc2_weight.main_grad.any() and not layer.fc1_weight.main_grad.any()


def test_main_grad_is_not_rounded_to_bf16():
    layer = layers.Linear(1, 1, fuse_wgrad_accumulation=True, params_dtype=torch.bfloat16)
    layer.weight.main_grad, layer.weight.grad_added_to_main_grad = torch.zeros(1, 1), False
    layer(torch.ones(257, 1).bfloat16()).sum().backward()
    assert layer.weight.main_grad == 257 and layer.weight.grad_added_to_main_grad


@on_ranks(2)
def test_full_state_goes_in_and_out_of_any_layout(rank):
    options = {
        "num_gqa_groups": 1,
        "activation": "swiglu",
        "fuse_qkv_params": True,
        "name": "block",
    }
    whole = layers.TransformerLayer(HIDDEN, FFN, HEADS, **options)
    with fp8.autocast(recipe=fp8.DelayedScaling()):
        whole(draw(4, 2, HIDDEN).float())
    state = whole.state_dict()
    assert_equal(layers.full_state_dict(whole), state)

    ps.initialize_model_parallel(2)
    sharded = layers.TransformerLayer(
        HIDDEN, FFN, HEADS, **PARALLEL, **{**options, "name": "other"}
    )
    before, key = copy.deepcopy(sharded.state_dict()), "layernorm_mlp.fc2_weight"
    for broken, message in [
        ({**state, key: state[key][:, :24]}, r"fc2_weight has shape \(96, 24\), not \(96, 48\)"),
        ({name: value for name, value in state.items() if name != key}, "fc2_weight is missing"),
        ({**state, "stray": state[key]}, "stray is not in the model"),
    ]:
        with pytest.raises(ps.ArgumentError, match=message):
            layers.load_full_state_dict(sharded, broken)
        assert_equal(sharded.state_dict(), before)
    layers.load_full_state_dict(sharded, state)
    assert_equal(layers.full_state_dict(sharded), state)


@on_ranks(2)
def test_mappings_and_their_transposes(rank):
    x, grad = (draw(2, 4, 6, seed=seed) for seed in (0, 1))  # each rank's tensor, stacked
    wide, tall = torch.cat(list(x), -1), torch.cat(list(x))
    assert mappings.copy_to_tensor_model_parallel_region(x, group=dist.new_subgroups(1)[0]) is x
    # None must not reach torch, where it means the world.
    with pytest.raises(ps.NotInitializedError):
        mappings.reduce_from_tensor_model_parallel_region(x)
    group = ps.initialize_model_parallel(2).group("tp")

    def check(function, given, result, incoming, outgoing, **arguments):
        given = given.clone().requires_grad_()
        found = function(input_=given, **arguments)
        found.backward(incoming)
        assert_equal([found, given.grad], [result, outgoing])

    check(mappings.copy_to_tensor_model_parallel_region, x[0], x[0], grad[rank], grad.sum(0))
    check(
        mappings.reduce_from_tensor_model_parallel_region,
        x[rank],
        x.sum(0),
        grad[0],
        grad[0],
        group=group,
    )
    check(mappings.scatter_to_tensor_model_parallel_region, wide, x[rank], x[rank], wide)
    check(mappings.gather_from_tensor_model_parallel_region, x[rank], wide, wide, x[rank])
    check(mappings.scatter_to_sequence_parallel_region, tall, x[rank], x[rank], tall)
    check(
        mappings.reduce_scatter_to_sequence_parallel_region,
        tall * (rank + 1),
        x[rank] * 3,
        x[rank],
        tall,
    )
    check(
        mappings.gather_from_sequence_parallel_region, x[rank], tall, tall * (rank + 1), x[rank] * 3
    )
    check(
        mappings.gather_from_sequence_parallel_region,
        x[rank],
        tall,
        tall,
        x[rank],
        tensor_parallel_output_grad=False,
    )
    received = torch.cat([x[0][:1], x[1][:1]]) if rank == 0 else torch.cat([x[0][1:], x[1][1:]])
    sizes = {"output_split_sizes_": [1 + 2 * rank] * 2, "input_split_sizes": [1, 3]}
    check(mappings.all_to_all, x[rank], received, received * 2, x[rank] * 2, group=group, **sizes)


@on_ranks(3)
def test_gathered_logits_have_the_true_vocabulary_and_its_gradient(rank):
    ps.initialize_model_parallel(tensor_model_parallel_size=3)
    ps.manual_seed(0)
    embedding = layers.VocabParallelEmbedding(7, 4, params_dtype=torch.float64)
    table = layers.full_state_dict(embedding)["weight"].requires_grad_()
    hidden = torch.randn(5, 2, 4, dtype=torch.float64, requires_grad=True)
    found = embedding.gather_logits(embedding.logits(hidden))
    expected = hidden @ table.T
    torch.testing.assert_close(found, expected)

    of_hidden, of_table = torch.autograd.grad(expected.logsumexp(-1).sum(), (hidden, table))
    found.logsumexp(-1).sum().backward()
    torch.testing.assert_close(hidden.grad, of_hidden)
    padded = torch.cat([of_table, of_table.new_zeros(2, 4)])
    torch.testing.assert_close(embedding.weight.grad, padded.chunk(3)[rank])
    with pytest.raises(ps.ArgumentError, match=r"holds 3 columns .* \(5, 2, 7\)"):
        embedding.gather_logits(found)
