"""Real groups: their members, their number and their lifetime."""

import gc
import os
import time
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import Shard, distribute_tensor

import parallel_state as ps
from parallel_state import _torch_private
from parallel_state._groups.build_groups import can_build_alone
from tests.ranks import fake_world, on_ranks

EVERY_OPTION = {
    "context_parallel_size": 4,
    "hierarchical_context_parallel_sizes": [2, 2],
    "hybrid_context_parallel": True,
    "expert_model_parallel_size": 2,
    "num_distributed_optimizer_instances": 2,
    "create_all_gather_group": True,
}


def reached(group):
    """Who really takes part in a collective on `group`."""
    votes = torch.zeros(dist.get_world_size())
    votes[dist.get_rank()] = 1
    dist.all_reduce(votes, group=group)
    return votes.nonzero().flatten().tolist()


def groups_held():
    return len(dist.distributed_c10d._world.pg_names)


def resources():
    gc.collect()
    return groups_held(), len(os.listdir("/proc/self/task")), len(os.listdir("/proc/self/fd"))


def settle_to(baseline):
    """A joined thread can stay in /proc for a moment."""
    deadline = time.monotonic() + 5
    while resources() != baseline and time.monotonic() < deadline:
        time.sleep(0.05)
    return resources()


def check_every_role(context):
    for name in context.roles:
        ranks = context.members(name)
        assert reached(context.group(name)) == list(ranks), name


def assert_pairs_time_out(context, milliseconds):
    """Reduce on each group of two ranks, which the other rank does not enter."""
    groups = {context.group(name) for name in context.roles if context.size(name) == 2}
    assert len(groups) >= 3
    for work in [dist.all_reduce(torch.ones(1), group=group, async_op=True) for group in groups]:
        with pytest.raises(RuntimeError, match=f"Timed out waiting {milliseconds}ms"):
            work.wait()


def take_route(route):
    """With "own groups" a rank builds only those. With the others, all ranks build every group."""
    os.environ["TORCH_DIST_INIT_BARRIER"] = str(int(route == "init barrier"))
    if route == "no counter":
        _torch_private.group_counter = lambda: None
    assert can_build_alone() == (route == "own groups")


@on_ranks(8)
def test_each_group_reaches_exactly_its_members(rank):
    context = ps.initialize_model_parallel(2, 2)

    def varying(*bits):  # TP is bit 0 of a rank, DP bit 1 and PP bit 2
        mask = sum(1 << bit for bit in bits)
        return [other for other in range(8) if other & ~mask == rank & ~mask]

    for group, expected in [
        (ps.get_tensor_model_parallel_group(), varying(0)),
        (ps.get_data_parallel_group(), varying(1)),
        (ps.get_data_parallel_group_gloo(), varying(1)),
        (ps.get_expert_data_parallel_group(), varying(1)),
        (ps.get_pipeline_model_parallel_group(), varying(2)),
        (ps.get_embedding_group(), varying(2)),
        (ps.get_model_parallel_group(), varying(0, 2)),
        (ps.get_amax_reduction_group(), varying(0, 1)),
        (ps.get_context_parallel_group(), varying()),
        (ps.get_intra_distributed_optimizer_instance_group(), varying(0, 1, 2)),
    ]:
        assert reached(group) == expected
    check_every_role(context)
    assert groups_held() <= 12


@on_ranks(8)
def test_optional_groups_reach_their_members(rank):
    check_every_role(ps.initialize_model_parallel(**EVERY_OPTION))
    inner, outer = ps.get_hierarchical_context_parallel_groups()
    assert reached(inner) == [rank & ~1, rank | 1] and reached(outer) == [rank & ~2, rank | 2]
    assert ps.get_data_parallel_group(
        True, independent_all_gather=True
    ) is not ps.get_data_parallel_group(True)


@pytest.mark.slow
@on_ranks(8, timeout=240)
def test_twenty_contexts_leak_nothing_and_spare_the_users_group(rank):
    users = dist.new_group()
    baseline = resources()
    for number in range(20):
        ps.initialize_model_parallel(*((2, 2), (1, 4))[number % 5 == 4])
        assert rank in reached(ps.get_amax_reduction_group())
        ps.destroy_model_parallel()
    assert settle_to(baseline) == baseline
    assert reached(users) == list(range(8))


@on_ranks(2)
def test_a_failure_half_way_leaves_nothing_behind(rank):
    baseline, real, calls = resources(), dist.new_group, []

    def fails_later(*args, **kwargs):
        calls.append(args)
        if len(calls) == 3:
            raise OSError("out of sockets")
        return real(*args, **kwargs)

    dist.new_group = fails_later
    with pytest.raises(OSError, match="out of sockets"):
        ps.initialize_model_parallel(2)
    assert not ps.is_initialized() and settle_to(baseline) == baseline
    check_every_role(ps.initialize_model_parallel(2))


@on_ranks(2)
def test_the_amax_group_exists_without_an_fp8_flag(rank):
    for options in ({}, {"use_fp8": False}, {"use_fp8": True}):
        ps.initialize_model_parallel(**options)
        assert reached(ps.get_amax_reduction_group()) == [0, 1]
        ps.destroy_model_parallel()


@on_ranks(4)
def test_only_roles_of_one_lane_share_a_communicator(rank):
    group = ps.initialize_model_parallel(context_parallel_size=4).group
    assert group("cp") is group("tp_cp") and group("tp") is group("pp") is group("dp_gloo")
    same_ranks = [group(name) for name in ("cp", "dp_cp", "amax", "dp_cp_gloo")]
    assert len(set(same_ranks)) == 4
    ps.destroy_model_parallel()
    context = ps.initialize_model_parallel(context_parallel_size=4, share_communicators=False)
    assert len({context.group(name) for name in context._table.roles}) == len(context._table.roles)


@pytest.mark.slow
@pytest.mark.parametrize("route", ["own groups", "init barrier", "no counter"])
@on_ranks(4)
def test_the_users_later_groups_still_work(rank, route):
    take_route(route)
    # Only ranks 0 and 3 have an embedding group.
    check_every_role(ps.initialize_model_parallel(1, 4))
    pair = [rank & ~1, rank | 1]
    assert (
        reached(dist.new_group(pair, timedelta(seconds=20), use_local_synchronization=True)) == pair
    )
    assert reached(dist.new_group(timeout=timedelta(seconds=20))) == [0, 1, 2, 3]
    ps.destroy_model_parallel()
    assert groups_held() == 3


@on_ranks(1, backend=None)
def test_a_rank_creates_only_its_own_groups(rank):
    fake_world(54321, 131072)
    real, created = dist.new_group, []
    dist.new_group = lambda ranks, *args, **kwargs: (
        created.append(ranks) or real(ranks, *args, **kwargs)
    )
    ps.initialize_model_parallel(8, 16, context_parallel_size=2)
    assert 10 < len(created) < 25 and all(54321 in ranks for ranks in created)


@on_ranks(3)
def test_layouts_on_subsets_of_ranks(rank):
    alone = ps.create_context(ps.Layout(1), ranks=[0])
    pair = ps.create_context(ps.Layout(2, tp=2), ranks=[1, 2])
    assert (alone is None, pair is None, ps.current()) == (rank != 0, rank == 0, None)
    with ps.use(alone or pair) as context:
        check_every_role(context)
        assert ps.get_tensor_model_parallel_src_rank() == min(rank, 1)
        assert ps.get_tensor_model_parallel_rank() == max(rank - 1, 0)
        assert context.device_mesh("tp").mesh.tolist() == ([0] if rank == 0 else [1, 2])
    assert reached(dist.new_group()) == [0, 1, 2]


@on_ranks(4)
def test_two_contexts_side_by_side(rank):
    first, second = ps.initialize_model_parallel(2), ps.create_context(ps.Layout(4, tp=4))
    with pytest.raises(KeyError), ps.use(second):
        assert ps.get_tensor_model_parallel_world_size() == 4
        raise KeyError
    assert ps.current() is first and ps.get_tensor_model_parallel_world_size() == 2
    ps.destroy_model_parallel()
    check_every_role(second)


@pytest.mark.slow
@on_ranks(2)
def test_the_timeout_reaches_every_group_of_each_new_context(rank):
    for layout in (ps.Layout(2, tp=2), ps.Layout(2, pp=2), ps.Layout(2)):
        context = ps.create_context(layout, distributed_timeout_minutes=1.5 / 60)
        if rank == 0:  # rank 1 skips them all
            assert_pairs_time_out(context, milliseconds=1500)
        dist.barrier()
        context.destroy()


@on_ranks(2)
def test_the_timeout_can_be_shortened_later(rank):
    ps.initialize_model_parallel(2)
    other = dist.new_group()
    ps.update_pg_timeout(timedelta(milliseconds=300))
    if rank == 0:
        with pytest.raises(RuntimeError, match="Timed out waiting 300ms"):
            reached(ps.get_tensor_model_parallel_group())
    dist.barrier(other)


@on_ranks(2)
def test_a_timeout_that_is_no_timedelta_does_not_spoil_the_context(rank):
    context = ps.initialize_model_parallel(2)
    with pytest.raises(ps.ArgumentError, match="timeout=60 is not valid"):
        ps.update_pg_timeout(60)
    context.barrier("after a refusal")
    ps.update_pg_timeout(60.0)
    context.barrier("after seconds")
    assert _torch_private.timeout_of(context.group("tp")) == timedelta(minutes=1)


@on_ranks(4)
def test_the_mesh_serves_dtensor_and_fsdp_in_each_new_context(rank):
    whole = torch.arange(32.0).view(4, 8)
    for order in ("tp-cp-ep-dp-pp", "dp-tp", "tp-cp-ep-dp-pp"):
        context = ps.initialize_model_parallel(2, order=order)
        held = groups_held()
        mesh = context.device_mesh()
        assert mesh.mesh_dim_names == ("pp", "dp", "cp", "tp")
        assert mesh["tp"].get_local_rank() == ps.get_tensor_model_parallel_rank()
        sharded = distribute_tensor(whole, mesh["dp", "tp"], [Shard(0), Shard(1)])
        assert torch.equal((sharded * 2).full_tensor(), whole * 2)

        layer = fully_shard(torch.nn.Linear(8, 4, bias=False), mesh=context.device_mesh("dp_cp"))
        layer(whole[ps.get_data_parallel_rank()]).sum().backward()
        assert torch.equal(layer.weight.grad.full_tensor(), whole[:2].mean(0).expand(4, 8))
        assert groups_held() == held
        with pytest.raises(ps.LayoutError, match="overlap"):
            context.device_mesh("dp", "dp_cp")
        ps.destroy_model_parallel()


@pytest.mark.slow
@on_ranks(4)
def test_a_quick_rank_may_destroy_what_it_has_just_built(rank):
    for _ in range(5):
        context = ps.initialize_model_parallel(2)
        context.release()
        context.restore()
        ps.destroy_model_parallel()
        ps.initialize_model_parallel().destroy()
        assert groups_held() == 1


@pytest.mark.parametrize("route", ["own groups", "init barrier"])
@on_ranks(4)
def test_a_part_of_the_world_leaves_the_other_ranks_uninitialized(rank, route):
    take_route(route)
    context = ps.initialize_model_parallel(2, rank_offset=1, local_world_size=2)
    assert ps.is_initialized() == (context is not None) == (rank in (1, 2))
    if context is not None:
        assert reached(ps.get_tensor_model_parallel_group()) == [1, 2]
    assert reached(dist.new_group()) == [0, 1, 2, 3]


@on_ranks(4)
def test_parts_of_the_world_initialize_side_by_side_or_alone(rank):
    for _ in range(2):
        part = {"rank_offset": rank & 2, "local_world_size": 2}
        check_every_role(ps.initialize_model_parallel(*[(2, 1), (1, 2)][rank // 2], **part))
        ps.destroy_model_parallel()
    if rank < 3:
        check_every_role(ps.initialize_model_parallel(3, local_world_size=3))
    assert reached(dist.new_group()) == [0, 1, 2, 3]
    ps.destroy_model_parallel()
    with pytest.raises(ps.LayoutError, match="select ranks 2 to 5, but the world has 4"):
        ps.initialize_model_parallel(rank_offset=2)


@pytest.mark.slow
@pytest.mark.parametrize("route", ["own groups", "init barrier"])
@on_ranks(4)
def test_all_gather_groups_can_be_added_and_belong_to_the_context(rank, route):
    take_route(route)
    context = ps.initialize_model_parallel(expert_model_parallel_size=2)
    dense, none = ps.create_all_gather_groups()
    again, expert = ps.create_all_gather_groups(True, timedelta(minutes=2))
    assert none is None and again is dense is not context.group("dp_cp")
    assert reached(dense) == [0, 1, 2, 3] and reached(expert) == [rank & 1, rank | 2]
    context.release()
    context.restore()
    check_every_role(context)
    assert "expert_param_all_gather" in context.roles
    ps.destroy_model_parallel()
    assert groups_held() == 1


@on_ranks(1)
def test_teardown_callbacks_run_in_megatrons_order_while_the_groups_exist(rank):
    calls, failing = [], set()

    def register(stage, name):
        def callback():
            calls.append(name + "!" * (not ps.is_initialized()))
            if name in failing:
                raise OSError(name)

        for _ in range(2):
            ps.register_model_parallel_teardown(stage, callback)

    register(ps.TeardownStage.RESET_STATE, "d")
    register(ps.TeardownStage.RELEASE_COMMUNICATION, "c")
    register(ps.TeardownStage.RELEASE_COMMUNICATION, "b")
    register(ps.TeardownStage.VALIDATE, "a")
    ps.initialize_model_parallel()
    for names, first, expected in (({"a"}, "a", "a"), ({"b", "d"}, "b", "abcd")):
        failing, calls = names, []
        with pytest.raises(OSError, match=first):
            ps.destroy_model_parallel()
        assert "".join(calls) == expected and ps.is_initialized()
    failing, calls = set(), []
    ps.destroy_model_parallel()
    assert "".join(calls) == "abcd" and not ps.is_initialized()
