"""Amaxes between real ranks."""

import copy
import math
from datetime import timedelta
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

import fp8
import layers
import parallel_state as ps
from tests.fp8_tests.common import (
    DELAYED,
    RECIPES,
    assert_equal,
    both_modes,
    draw,
    fp8_state,
    history,
    train_once,
    two_layers,
)
from tests.ranks import on_ranks


def assert_same_on_all_ranks(value, group=None):
    everyones = [None] * dist.get_world_size(group)
    dist.all_gather_object(everyones, value, group)
    for theirs in everyones:
        assert_equal(theirs, value)


@pytest.mark.parametrize(
    "algorithm", ["max", lambda history: history.max(0).values], ids=["max", "callable"]
)
@on_ranks(2)
def test_two_identical_models_trained_in_turn_end_with_equal_histories(rank, algorithm):
    recipe = fp8.DelayedScaling(
        fp8_format=fp8.Format.HYBRID, amax_history_len=4, amax_compute_algo=algorithm
    )
    x = torch.full((64, 64), 100.0) if rank else torch.arange(64 * 64.0).view(64, 64)
    models = []
    for _ in range(2):
        first, second = (
            layers.Linear(64, 64, bias=False, init_method=lambda w: w.fill_(4)) for _ in range(2)
        )
        model = DistributedDataParallel(nn.Sequential(first, nn.ReLU(), second))
        optimizer = torch.optim.SGD(model.parameters())
        for _ in range(2):
            optimizer.zero_grad()
            with fp8.fp8_autocast(enabled=True, fp8_recipe=recipe):
                output = model(x)
            output.sum().backward()
            optimizer.step()
        models.append(model.module)
    assert_equal(fp8_state(models[0]), fp8_state(models[1]))
    assert history(models[0][0])[-2:, :2].flatten().tolist() == pytest.approx(
        [4095, 4, 4095, 4280.416], abs=1e-3
    )


@pytest.mark.parametrize("axis", ["tp", "cp"])
@on_ranks(2)
def test_sequence_shards_get_one_scale_and_a_group_without_their_axis_is_refused(rank, axis):
    ps.create_context(ps.Layout(2))  # the layer's context counts, not the first or the latest
    context = ps.create_context(ps.Layout(2, **{axis: 2}))
    layer = layers.Linear(16, 16, parallel_mode="column", sequence_parallel=True, context=context)
    train_once(layer, torch.full((4, 16), 100.0**rank))
    assert history(layer)[-1, 0] == 100
    assert_same_on_all_ranks(fp8_state(layer))
    refused = pytest.raises(ps.ArgumentError, match=f"omits rank {1 - rank}, .* along {axis}")
    with refused, fp8.autocast(recipe=DELAYED, amax_reduction_group=context.group("dp")):
        layer(torch.ones(4, 16))
    with refused:
        fp8.Fp8Manager(layer, DELAYED, amax_reduction_group=context.group("dp"))


@on_ranks(2)
def test_sharding_changes_no_cast_where_the_blocks_allow(rank):
    ps.initialize_model_parallel(2)
    for name in ("delayed", "block", "mxfp8"):
        results = []
        for parallel in (True, False):
            layer = layers.LayerNormMLP(
                32, 256, set_parallel_mode=parallel, sequence_parallel=parallel, name="mlp"
            )
            x = (
                (draw(6, 4, 32).chunk(2)[rank] if parallel else draw(6, 4, 32))
                .clone()
                .requires_grad_()
            )
            outputs = [train_once(layer, x, RECIPES[name]) for _ in range(2)]
            whole = [outputs[1], x.grad, layer.fc1_weight.grad]
            results.append(whole if parallel else [tensor.chunk(2)[rank] for tensor in whole])
        for found, expected in zip(*results, strict=True):
            assert (found - expected).norm() < 1e-5 * expected.norm(), name


@on_ranks(2)
def test_current_scaling_gives_gathered_shards_one_scale(rank):
    ps.initialize_model_parallel(2)
    sharded = layers.Linear(
        16, 16, parallel_mode="column", sequence_parallel=True, init_method=nn.init.ones_
    )
    x = draw(8, 16) * torch.tensor([1.0] * 4 + [100.0] * 4)[:, None]
    with fp8.autocast():
        torch.testing.assert_close(
            sharded(x.chunk(2)[rank]), layers.Linear(16, 8, init_method=nn.init.ones_)(x)
        )
    with pytest.raises(ps.ArgumentError, match="reduce_amax=True"):
        train_once(sharded, x, fp8.DelayedScaling(reduce_amax=False))


@both_modes
@on_ranks(4)
def test_amaxes_never_cross_pipeline_stages(rank, managed):
    ps.initialize_model_parallel(1, 2)
    stage = ps.get_pipeline_model_parallel_rank()
    model = nn.Sequential(*(layers.Linear(16, 16) for _ in range(1 + 2 * stage)))
    manager = fp8.Fp8Manager(model, DELAYED) if managed else None
    pipeline = layers.Pipeline(
        layers.data_parallel(model),
        lambda y, _: y.sum(),
        microbatches=2,
        activation_shape=(4, 1, 16),
    )
    batches = [torch.full((4, 1, 16), 100.0 * (rank % 2 + 1))] * 2
    with fp8.autocast(recipe=DELAYED):
        pipeline.step(batches, batches)
    if manager:
        manager.update()
    amax = history(model[0])[-1, 0]
    if stage == 0:
        assert amax == 200
    else:
        assert 0 < amax < 100
    assert_same_on_all_ranks(fp8_state(model), ps.get_data_parallel_group())
    with pytest.raises(ps.ArgumentError, match="beyond this pipeline stage"):
        fp8.Fp8Manager(model, DELAYED, amax_reduction_group=dist.group.WORLD)


@on_ranks(2)
def test_idle_experts_keep_their_history_under_a_manager(rank):
    ps.initialize_model_parallel()
    experts = nn.ModuleList(layers.Linear(16, 16, expert_index=index) for index in range(3))
    manager = fp8.Fp8Manager(experts, DELAYED)
    train_once(experts[rank], torch.full((4, 16), 5.0 + rank))
    train_once(experts[2], torch.empty(0, 16))
    manager.update()
    assert [history(expert)[:, 0].tolist() for expert in experts] == [
        [0, 0, 0, 5],
        [0, 0, 0, 6],
        [0, 0, 0, 0],
    ]
    assert not history(experts[2]).any()
    assert_same_on_all_ranks(fp8_state(experts))


@on_ranks(4)
def test_distinct_experts_never_share_a_scale_and_one_all_reduce_serves_all(rank):
    ps.initialize_model_parallel(expert_model_parallel_size=2)
    index = ps.get_expert_model_parallel_rank()
    model = nn.ModuleList(
        [
            layers.Linear(16, 16),
            layers.LayerNormMLP(16, 16),
            layers.Linear(16, 16, expert_index=index),
        ]
    )
    manager, groups, real = fp8.Fp8Manager(model, DELAYED), [], dist.all_reduce
    dist.all_reduce = lambda tensor, op, group: groups.append(group) or real(tensor, op, group)
    for layer in [*model, *model]:
        train_once(layer, torch.full((4, 16), 1.0 + rank))
    manager.update()
    assert groups == [ps.get_amax_reduction_group(with_context_parallel=True)]
    assert history(model[0])[-1, 0] == 4 and history(model[2])[-1, 0] == 3 + index


@pytest.mark.parametrize("difference", ["other layer", "a copy", "no layer", "other backward"])
@on_ranks(2)
def test_without_a_manager_different_layers_are_an_error_that_points_to_one(rank, difference):
    first = layers.Linear(16, 16)
    pair = [
        first,
        {"a copy": copy.deepcopy(first), "no layer": nn.Tanh()}.get(
            difference, layers.Linear(16, 16)
        ),
    ]
    with pytest.raises(ps.AgreementError, match="different FP8 layers.*Fp8Manager"):
        with fp8.autocast(recipe=DELAYED):
            outputs = [
                layer(torch.ones(4, 16))
                for layer in (pair if "backward" in difference else [pair[rank]])
            ]
        outputs[rank].sum().backward()
    assert "scaling_bwd" not in first.fp8_meta or (first.fp8_meta["scaling_bwd"].scale == 1).all()


@on_ranks(2)
def test_the_order_of_layers_may_differ(rank):
    pair = [layers.Linear(16, 16) for _ in range(2)]
    with fp8.autocast(recipe=DELAYED):
        for index in (rank, 1 - rank):
            pair[index](torch.full((4, 16), 10.0 * index + rank))
    assert [history(layer)[-1, 0] for layer in pair] == [1, 11]


@on_ranks(2)
def test_the_order_of_amax_groups_may_differ(rank):
    pair = [layers.Linear(16, 16) for _ in range(2)]
    groups = [dist.new_group(timeout=timedelta(seconds=20)) for _ in pair]
    with fp8.autocast(recipe=DELAYED):
        for index in (rank, 1 - rank):
            with fp8.autocast(recipe=DELAYED, amax_reduction_group=groups[index]):
                pair[index](torch.full((4, 16), 10.0 * index + rank))
    assert [history(layer)[-1, 0] for layer in pair] == [1, 11]


@on_ranks(2)
def test_a_copy_of_a_manager_keeps_its_group(rank):
    own = [dist.new_group([member]) for member in range(2)][rank]
    model = two_layers()
    original = fp8.Fp8Manager(model, DELAYED, amax_reduction_group=own)
    twin, manager = copy.deepcopy((model, original))
    train_once(twin, torch.full((2, 16), rank + 1.0))
    manager.update()
    assert history(twin[0])[-1, 0] == rank + 1
    assert not history(model[0]).any()


@pytest.mark.parametrize("reduce_amax", [True, False])
@on_ranks(2)
def test_an_overflow_on_one_rank_gives_one_verdict_and_a_clean_state(rank, reduce_amax):
    model, recipe = two_layers(), fp8.DelayedScaling(amax_history_len=4, reduce_amax=reduce_amax)
    manager = fp8.Fp8Manager(model, recipe)
    for culprit, value in [
        (0, math.nan),
        (1, math.nan),
        (0, math.inf),
        (1, -math.inf),
        (0, 0.0),
        (1, 1e-40),
        (0, 1.0),
    ]:
        y = train_once(
            model,
            torch.full((4, 16), value if rank == culprit or math.isfinite(value) else 1.0),
            recipe,
        )
        verdict = manager.update()
        assert (
            verdict.dtype == torch.bool
            and verdict == (not math.isfinite(value)) == manager.overflowed
        )
        assert y.isfinite().all() == (math.isfinite(value) or rank != culprit)
        assert all(t.isfinite().all() and (t >= 0).all() for t in fp8_state(model).values())
        if reduce_amax:
            assert_same_on_all_ranks(fp8_state(model))


@on_ranks(2)
def test_an_overflow_without_a_manager_keeps_the_old_scale(rank):
    layer = layers.Linear(16, 16)
    for value in (2.0, math.nan if rank else 1.0):
        train_once(layer, torch.full((4, 16), value))
    assert (
        history(layer)[:, 0].tolist() == [0, 0, 0, 2]
        and layer.fp8_meta["scaling_fwd"].scale[0] == 224
    )


@on_ranks(2)
def test_uneven_token_counts_and_ddps_buffer_broadcast_touch_no_amax(rank):
    layer = layers.Linear(16, 16)
    layer.register_buffer("counter", torch.zeros(1))
    model, manager = DistributedDataParallel(layer), fp8.Fp8Manager(layer, DELAYED)
    for counts in [(0, 1), (15, 17), (17, 0)]:
        # The largest amax comes first, so a broadcast before the second would lose it.
        for microbatch in (1, 0):
            train_once(model, torch.full((counts[rank], 16), 1.0 + rank + microbatch))
        manager.update()
        assert (
            history(layer)[-1, 0] == (3 if counts[1] else 2) and layer.weight.grad.isfinite().all()
        )


@pytest.mark.parametrize("is_dry_run", [False, True])
@on_ranks(2)
def test_managers_with_different_recipes_are_named(rank, is_dry_run):
    ps._peers.peers.IS_SIMULATED = is_dry_run
    with pytest.raises(ps.AgreementError, match="margin: 0 on rank 0; 1 on rank 1"):
        fp8.Fp8Manager(two_layers(), fp8.DelayedScaling(margin=rank))


@pytest.mark.parametrize("gives_group", [False, True], ids=["default group", "given group"])
@both_modes
@on_ranks(2)
def test_no_step_after_the_first_lists_the_ranks_of_the_amax_group(rank, managed, gives_group):
    """Listing them takes time in proportion to their number."""
    ps.initialize_model_parallel()
    group = dist.new_group() if gives_group else None
    model = two_layers()
    manager = fp8.Fp8Manager(model, DELAYED, amax_reduction_group=group) if managed else None

    def step():
        with fp8.autocast(recipe=DELAYED, amax_reduction_group=group):
            y = model(torch.full((4, 16), 1.0 + rank))
        y.sum().backward()
        if manager:
            manager.update()

    step()
    with mock.patch.object(dist, "get_process_group_ranks", side_effect=AssertionError):
        step()
    assert history(model[0])[:, 0].tolist() == [0, 0, 2, 2]


@on_ranks(2)
def test_a_group_that_served_one_layer_is_still_refused_for_one_that_is_split(rank):
    context = ps.initialize_model_parallel(2)
    whole = layers.Linear(16, 16)
    split = layers.Linear(16, 16, parallel_mode="column")
    fp8.Fp8Manager(whole, DELAYED, amax_reduction_group=context.group("dp"))
    with pytest.raises(ps.ArgumentError, match=f"omits rank {1 - rank}"):
        fp8.Fp8Manager(split, DELAYED, amax_reduction_group=context.group("dp"))


@on_ranks(2)
def test_a_group_that_this_rank_is_not_in_is_refused(rank):
    groups = [dist.new_group([member]) for member in range(2)]
    foreign = groups[1 - rank]
    refused = pytest.raises(ps.ArgumentError, match="not a process group that this rank is in")
    with refused:
        fp8.Fp8Manager(two_layers(), DELAYED, amax_reduction_group=foreign)
    with refused, fp8.autocast(recipe=DELAYED, amax_reduction_group=foreign):
        pass


@both_modes
@on_ranks(2)
def test_a_reference_inside_use_none_keeps_its_own_amaxes(rank, managed):
    def amax_after(steps, **options):
        with ps.use(None):
            layer = layers.Linear(16, 16, **options)
            manager = fp8.Fp8Manager(layer, DELAYED) if managed else None
            for _ in range(steps):
                train_once(layer, torch.full((4, 16), 1.0 + rank))
                train_once(nn.Tanh(), torch.ones(1, requires_grad=True))
        if manager:
            manager.update()
        return history(layer)[-1, 0]

    assert amax_after(1 + rank) == 1 + rank
    assert amax_after(1, parallel_mode="column", tp_group=dist.group.WORLD) == 2
    context = ps.initialize_model_parallel()
    assert amax_after(1 + rank) == 1 + rank
    assert amax_after(1, context=context) == 2


@on_ranks(2)
def test_a_rank_where_a_layer_never_ran_does_not_give_the_stored_scale(rank):
    ps.initialize_model_parallel()
    layer = layers.Linear(16, 16)
    manager = fp8.Fp8Manager(layer, fp8.DelayedScaling(reduce_amax=False))
    train_once(layer, torch.full((4 * rank, 16), 2.0), manager.recipe)
    manager.update()
    assert layers.full_state_dict(layer)["fp8_meta.scaling_fwd.scale"][[0, 2]].tolist() == [224, 1]
