"""`reshard` with models that share memory, that differ unseen, or that change between calls."""

from unittest import mock

import pytest
import torch
from torch import nn

import layers
import parallel_state as ps
from parallel_state._peers import Peers
from tests.checkpoints.models import Block, adam, assert_same, layout, snapshot, train
from tests.ranks import on_ranks


def column(seed):
    ps.manual_seed(seed)
    return layers.Linear(8, 8, bias=False, parallel_mode="column")


@on_ranks(4)
def test_two_sources_are_not_mixed_into_one_target(rank):
    pairs = [ps.create_context(ps.Layout(2, tp=2), ranks=pair) for pair in ([0, 1], [2, 3])]
    with ps.use(pairs[rank // 2]):
        source = column(rank // 2)
    with layout(4):
        target = column(2)
    with pytest.raises(ps.ArgumentError, match=r"got another source from ranks 2\W+3"):
        layers.reshard(source, target)
    layers.reshard(source if rank < 2 else None, target)
    with ps.use(None):
        assert_same(snapshot(target), snapshot(column(0)))


@on_ranks(2)
def test_a_plan_notices_replicas_that_have_diverged(rank):
    with layout(2):
        source, target = column(0), column(1)
    plan = layers.reshard(source, target)
    first = snapshot(source)
    source.weight.detach().mul_(1 - 2 * rank)
    with pytest.raises(ps.AgreementError, match="weight on ranks 0-1.*taken for a replica"):
        plan()
    source.weight.detach().copy_(first["weight"] * (1 + 1e-3 * rank))
    target.weight.detach().zero_()
    with ps.allow("weights"), pytest.warns(match="holds only the first"):
        plan()
    assert_same(snapshot(target), first)


@on_ranks(2)
def test_a_repeated_call_checks_its_plan_with_two_all_reduces(rank):
    with layout(2):
        source = column(0)
    with layout(2, tp=2):
        target = column(1)
    plan = layers.reshard(source, target)
    source.weight.detach().add_(1)
    with (
        mock.patch.object(Peers, "run", side_effect=AssertionError("planned anew")),
        mock.patch("torch.distributed.all_reduce", wraps=torch.distributed.all_reduce) as spy,
    ):
        plan()
    assert spy.call_count == 2
    assert_same(layers.full_state_dict(target), snapshot(source))


@on_ranks(2)
def test_a_plan_moves_optimizer_state_that_appears_later(rank):
    with layout(2, tp=2):
        source = Block(params_dtype=torch.float64)
    with layout(2):
        target = Block(params_dtype=torch.float64)
    optimizers = {"source_optimizer": adam(source), "target_optimizer": adam(target, lr=1.0)}
    plan = layers.reshard(source, target, **optimizers)
    for step in (0, 2):
        with ps.use(source.layer._config.coordinates.context):
            train(source, optimizers["source_optimizer"], [step])
            plan()
            expected = train(source, optimizers["source_optimizer"], [step + 1, step + 2])
        with ps.use(target.layer._config.coordinates.context):
            found = train(target, optimizers["target_optimizer"], [step + 1, step + 2])
        assert found == pytest.approx(expected, abs=1e-11)


@on_ranks(2)
def test_a_target_may_be_the_source_or_a_view_of_it(rank):
    with layout(2, tp=2):
        model = Block()
        optimizer = adam(model)
        train(model, optimizer, range(1))
        before = snapshot(model)
        layers.reshard(model, model, source_optimizer=optimizer, target_optimizer=optimizer)
        assert_same(snapshot(model), before)
        shard, expected = column(0), layers.full_state_dict(column(0))
    with layout(2):
        whole = column(1)
    shard.weight.data = whole.weight.data.chunk(2)[rank].copy_(shard.weight.data)
    layers.reshard(shard, whole)
    assert_same(snapshot(whole), expected)


def test_a_target_that_would_overwrite_what_is_still_to_be_read_is_refused():
    one, other = nn.Linear(2, 2), nn.Linear(2, 2)
    source = nn.Sequential(one, other)
    before = snapshot(source)
    with pytest.raises(ps.ArgumentError, match=r"target's 0\.weight .* source's 1\.weight"):
        layers.reshard(source, nn.Sequential(other, one))
    assert_same(snapshot(source), before)
