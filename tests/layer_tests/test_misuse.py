"""Reasonable programs that must get the right result or an error, never a quiet wrong one."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint as torch_checkpoint

import fp8
import layers
import parallel_state as ps
from tests.fp8_tests.common import DELAYED, assert_equal, draw, fp8_state, history
from tests.ranks import on_ranks


@on_ranks(2)
def test_a_model_from_before_initialisation_is_not_left_unsynchronised(rank):
    early = layers.Linear(4, 4)
    with pytest.raises(ps.NotInitializedError):
        layers.data_parallel(early)
    ps.initialize_model_parallel()
    for tool in (layers.data_parallel, layers.check_replicas, layers.GradientSync):
        with pytest.raises(ps.NotInitializedError, match="built before initialization"):
            tool(early)


@on_ranks(2)
def test_several_pipelines_may_serve_one_model(rank):
    ps.initialize_model_parallel(2)
    norm, x = layers.LayerNorm(4, sequence_parallel=True), [draw(2, 1, 4, seed=rank)]
    pipelines = [
        layers.Pipeline(norm, lambda y, _: y.sum()[None], microbatches=1, deferred=d)
        for d in (True, False, True)
    ]
    for pipeline in pipelines:
        norm.zero_grad()
        pipeline.step(x, x)
        assert (norm.bias.grad == 4).all()
    first = layers.GradientSync(norm, deferred=True)
    layers.GradientSync(norm)
    with pytest.raises(ps.StateError, match="taken over"):
        first.finish()


@on_ranks(2)
def test_padding_reaches_neither_the_loss_nor_the_gradients(rank):
    whole, tokens = layers.VocabParallelEmbedding(11, 8, name="e"), torch.arange(11)[:, None]
    expected = F.cross_entropy(whole.logits(whole(tokens))[:, 0], tokens[:, 0])
    expected.backward()
    ps.initialize_model_parallel(2)
    torch.use_deterministic_algorithms(True)  # fills empty tensors with NaN
    sharded = layers.VocabParallelEmbedding(11, 8, device="meta").to_empty(device="cpu")
    layers.load_full_state_dict(sharded, whole.state_dict())
    loss = layers.vocab_parallel_cross_entropy(sharded.logits(sharded(tokens)), tokens).mean()
    loss.backward()
    torch.testing.assert_close(
        [loss, layers.clip_grad_norm_(sharded, 9.0)], [expected, whole.weight.grad.norm()]
    )


def test_clipping_finds_the_gradient_where_the_backward_pass_left_it():
    bypassed, used = (layers.Linear(4, 4, bias=False, fuse_wgrad_accumulation=True) for _ in "ab")
    for layer in (bypassed, used):
        layer.weight.main_grad = torch.zeros(4, 4)
        layer.weight.grad_added_to_main_grad = False
    F.linear(torch.ones(2, 4), bypassed.weight).sum().backward()
    used(torch.ones(2, 4)).sum().backward()
    used.fuse_wgrad_accumulation = False
    assert layers.clip_grad_norm_(bypassed, 99.0) == layers.clip_grad_norm_(used, 99.0) == 8


def test_a_main_grad_that_nothing_fills_does_not_hide_the_gradient():
    fused, plain = (
        layers.LayerNormLinear(4, 4, name="a", fuse_wgrad_accumulation=fuse)
        for fuse in (True, False)
    )
    for parameter in fused.parameters():
        parameter.main_grad = torch.zeros_like(parameter)
        parameter.grad = torch.zeros_like(parameter)
    for layer in (fused, plain):
        layer(draw(3, 4)).sum().backward()
    torch.testing.assert_close(
        layers.clip_grad_norm_(fused, 1.0), layers.clip_grad_norm_(plain, 1.0)
    )


@on_ranks(2)
def test_a_weight_in_two_wrappers_is_summed_once_and_only_while_they_live(rank):
    ps.initialize_model_parallel()
    first, second = layers.Linear(4, 4, bias=False), layers.Linear(4, 4, bias=False)
    second.weight = first.weight
    wrappers = [layers.data_parallel(layer) for layer in (first, second)]
    sum(wrapper(torch.ones(1, 4)).sum() for wrapper in wrappers).backward()
    assert (first.weight.grad == 4).all()
    del wrappers
    first.zero_grad()
    first(torch.ones(1, 4)).sum().backward()
    assert (first.weight.grad == 1).all()


@on_ranks(4)
def test_fsdp_keeps_a_users_shard_marks_and_an_evaluation_hides_no_gradient(rank):
    ps.initialize_model_parallel(2)
    model = nn.Linear(4, 4, bias=False)
    vars(model.weight).update(tensor_model_parallel=True, partition_dim=0)
    layers.data_parallel(model, fsdp=True)(torch.ones(1, 4)).clone().sum().backward()
    with torch.no_grad():
        model(torch.ones(1, 4))
    assert layers.clip_grad_norm_(model, 99.0) == pytest.approx((32 * 2**2) ** 0.5)
    assert layers.full_state_dict(model)["weight"].shape == (8, 4)


class Transposing(nn.Linear):
    def forward(self, x):
        return super().forward(x).transpose(0, 1)


@on_ranks(2)
def test_pipeline_stages_may_return_views_but_not_tie_within_a_rank(rank):
    ps.manual_seed(0)
    ps.initialize_model_parallel(1, 2)
    stages, x = [Transposing(4, 4) for _ in range(2)], [draw(3, 3, 4)] * 2
    pipeline = layers.Pipeline(stages[rank], torch.dist, microbatches=2, activation_shape=(3, 3, 4))
    torch.testing.assert_close(
        pipeline.step(x, x).float(), 2 * torch.dist(stages[1](stages[0](x[0])), x[0])
    )
    with pytest.raises(
        ps.ArgumentError, match="Chunks 0 and 1 of this rank both have 'same.weight'"
    ):
        layers.GradientSync([layers.Linear(4, 4, name="same") for _ in range(2)])


@on_ranks(4)
def test_experts_that_could_be_counted_wrongly_are_pointed_out(rank):
    ps.initialize_model_parallel(2, expert_tensor_parallel_size=1)
    with pytest.warns(UserWarning, match="same tokens"):
        layers.GradientSync(nn.Sequential(layers.Linear(4, 4), layers.Linear(4, 4, expert_index=0)))
    foreign = nn.Linear(4, 4)
    foreign.weight.allreduce = False
    with (
        ps.use(ps.create_context(ps.Layout(4, ep=2))),
        pytest.raises(ps.ArgumentError, match="expert_index="),
    ):
        layers.data_parallel(foreign)


def test_experts_get_different_names_whatever_numbers_the_name_has():
    names = [
        layers.Linear(4, 4, name="blocks.0.ffn.1", expert_index=index).name for index in range(3)
    ]
    assert (
        len(set(names)) == 3
        and layers.Linear(4, 4, name="experts.2.up", expert_index=2).name == "experts.2.up"
    )


def test_a_gpt_does_not_reset_a_module_of_torchs_that_was_added_to_it():
    model = layers.GPT(11, 8, 1, 2)
    model.head = nn.Linear(8, 2)
    loaded = copy.deepcopy(model.head.state_dict())
    model.reset_parameters()
    assert_equal(model.head.state_dict(), loaded)


def test_initial_values_are_never_left_unset():
    with pytest.raises(ps.ArgumentError, match="Fill it in place"):
        layers.Linear(4, 4, init_method=torch.ones_like)
    late = layers.GPT(11, 8, 2, 2, device="meta").to_empty(device="cpu")
    late.reset_parameters()
    assert_equal(late.state_dict(), layers.GPT(11, 8, 2, 2).state_dict())


@on_ranks(2)
def test_two_models_with_the_same_names_keep_their_own_amaxes(rank):
    pair = [layers.Linear(16, 16, name="same") for _ in range(2)]
    with fp8.autocast(recipe=DELAYED):
        for index in (rank, 1 - rank):
            pair[index](torch.full((4, 16), 100.0**index))
    assert [history(layer)[-1, 0] for layer in pair] == [1, 100]


def test_an_exception_after_the_backward_pass_leaves_no_amax():
    layer = layers.Linear(16, 16)
    manager = fp8.Fp8Manager(layer, DELAYED)
    before = fp8_state(layer)
    with pytest.raises(KeyError, match="planted"), fp8.autocast(recipe=DELAYED):
        layer(draw(4, 16)).sum().backward()
        raise KeyError("planted")
    manager.update()
    assert_equal(fp8_state(layer), before)


def test_compiled_dropout_draws_anew_for_each_call_and_one_graph_serves_all_layers():
    def twice(layer, x):
        return torch.stack([layer._after_mlp(x, True), layer._after_mlp(x, True)])

    compiled, x = torch.compile(twice, fullgraph=True, backend="aot_eager"), torch.ones(4, 2, 8)
    for index, name in enumerate(["first", "a.much.longer.name"]):
        layer = layers.TransformerLayer(8, 8, 2, hidden_dropout=0.5, name=name)
        with (
            torch.compiler.set_stance("fail_on_recompile" if index else "default"),
            ps.rng.batch(1, 0),
        ):
            found = compiled(layer, x)
        with ps.rng.batch(1, 0):
            assert_equal(found, twice(layer, x))
        assert not torch.equal(*found)


@pytest.mark.slow
def test_a_compiled_layer_is_recomputed_exactly_by_ours_and_refused_under_torchs():
    layer, x = layers.Linear(16, 16), draw(4, 16).requires_grad_()
    eager = copy.deepcopy(layer)
    compiled = torch.compile(layer, fullgraph=True, backend="aot_eager")
    with fp8.autocast():
        outputs = [
            eager(x),
            layers.checkpoint(compiled, x),
            torch_checkpoint(compiled, x, use_reentrant=True),
        ]
    for y in outputs[:2]:
        y.square().sum().backward()
    torch.testing.assert_close(layer.weight.grad, eager.weight.grad)
    with pytest.raises(ps.StateError, match=r"layers\.checkpoint"):
        outputs[2].sum().backward()


def test_inductor_compiles_the_mask_of_eager_mode():
    drop, x = layers.TransformerLayer(8, 8, 2, hidden_dropout=0.5)._after_mlp, torch.ones(4, 2, 8)
    masks = []
    for function in (
        torch.compile(lambda x: drop(x, True), fullgraph=True),
        lambda x: drop(x, True),
    ):
        with ps.rng.batch(1, 6):
            masks.append(function(x))
    assert_equal(*masks)


@on_ranks(2)
def test_data_parallel_can_find_unused_parameters(rank):
    ps.initialize_model_parallel()
    layer = layers.Linear(4, 4)
    layer.spare = nn.Parameter(torch.ones(1))
    model = layers.data_parallel(layer, find_unused_parameters=True)
    for _ in range(2):
        model(torch.full((1, 4), 1.0 + rank)).sum().backward()
    assert (layer.weight.grad == 6).all() and layer.spare.grad is None
