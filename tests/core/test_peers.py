"""`Peers`, and what a context tells of its groups."""

import logging
from unittest import mock

import pytest
import torch
import torch.distributed as dist

import parallel_state as ps
from parallel_state._groups import peers_of
from parallel_state._peers import Peers
from tests.ranks import on_ranks


def test_a_context_knows_its_groups_without_processes_and_whatever_the_setters_say():
    context = ps.ParallelContext.offline(ps.Layout(12, tp=2, pp=3), rank=5)
    with ps.use(context):
        ps.set_tensor_model_parallel_world_size(4)
        assert (context.size("tp"), context.members("tp")) == (2, (4, 5))
    assert context.members("pp") == (1, 5, 9)
    assert (context.size(), list(context.members())) == (12, list(range(12)))
    assert context.is_offline and "amax" in context.roles and "embedding" not in context.roles
    with pytest.raises(ps.NotInitializedError, match="rank 5, which is not a member"):
        context.members("embedding")
    with pytest.raises(ps.ArgumentError, match="Did you mean 'tp_cp'"):
        context.size("tp-cp")


@pytest.mark.parametrize("order", ["tp-cp-ep-dp-pp", "pp-tp-dp"])
@on_ranks(5)
def test_values_come_in_the_order_of_the_ranks(rank, order):
    members = [0, 2, 3, 4]
    context = ps.create_context(ps.Layout(4, tp=2, pp=2, order=order), ranks=members)
    if context is None:
        return
    assert context.global_rank == rank
    for role in (None, "tp", "pp", "dp"):
        peers = peers_of(context, role)
        expected = members if role is None else dist.get_process_group_ranks(context.group(role))
        assert list(peers.members) == expected and expected[peers.rank] == rank
        assert peers.all_gather({"rank": rank}) == [{"rank": one} for one in expected]
        assert peers.gather(rank) == (expected if rank == expected[0] else None)
        assert peers.broadcast(rank) == expected[0]
        assert peers.all_reduce(torch.tensor(rank)) == sum(expected)
        assert peers.all_equal("text") and peers.all_equal(str(rank)) == (len(expected) == 1)
        assert peers.run(lambda: rank, sum) == sum(expected)


@pytest.mark.parametrize("in_background", [False, True])
@on_ranks(3)
def test_a_failure_on_one_rank_is_the_same_error_on_all(rank, in_background):
    def work():
        if rank == 1:
            raise ps.ArgumentError("Bad.")

    peers = Peers.of(dist.group.WORLD)
    transport = peers.background_transport("a test", "scope") if in_background else None
    with pytest.raises(ps.ArgumentError, match=r"^Bad. \(Seen on rank 1.\)$"):
        peers.run(work, transport=transport)
    with pytest.raises(ps.ParallelStateError, match="ZeroDivisionError"):
        peers.run(lambda: 0, lambda zeros: 1 / sum(zeros))


@on_ranks(3)
def test_settings_are_compared_among_the_ranks_that_have_them(rank):
    peers = Peers.of(dist.group.WORLD)
    equal, unequal = ({"size": size} if rank else {} for size in (8, 8 * rank))
    peers.agree("call()", equal)
    peers.require_equal("call()", peers.all_gather(equal), "Fix it.")
    message = r"call\(\) failed.\nThe ranks disagree:\n  size: 8 on rank 1; 16 on rank 2\n"
    with pytest.raises(ps.AgreementError, match=message + "Pass the same settings"):
        peers.agree("call()", unequal)
    with pytest.raises(ps.AgreementError, match=message + "Fix it."):
        peers.require_equal("call()", peers.all_gather(unequal), "Fix it.")


@on_ranks(2)
def test_the_first_rank_logs_the_layout(rank):
    logger = logging.getLogger("parallel_state")
    logger.setLevel(logging.INFO)
    with mock.patch.object(logger, "handle") as handle:
        ps.initialize_model_parallel(2)
    messages = [call.args[0].getMessage() for call in handle.call_args_list]
    assert len(messages) == (0 if rank else 1)
    assert all("tp=2" in message and "on gloo" in message for message in messages)
