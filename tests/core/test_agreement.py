"""A rank that differs, fails or stays away is named, and nothing hangs."""

import os
import time
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist

import parallel_state as ps
from parallel_state._groups import default_seed
from parallel_state._peers import CallLog, Proposal, RollCall, missing_ranks
from tests.core.test_groups import groups_held, reached
from tests.ranks import on_ranks, run_ranks


@pytest.mark.parametrize(
    ("odd", "message"),
    [
        (
            {"tensor_model_parallel_size": 4},
            r"tensor_model_parallel_size \(tp\): 2 on ranks 0-2; 4 on rank 3",
        ),
        (
            {"tensor_model_parallel_size": 3},
            r"\(tp\): 2 on ranks 0-2; 3 on rank 3(.|\n)*not divisible",
        ),
        ({"order": "dp-tp"}, "order: tp-cp-ep-dp-pp on ranks 0-2; dp-tp on rank 3"),
        (
            {"create_gloo_process_groups": False},
            "create_gloo_process_groups: True on ranks 0-2; False on rank 3",
        ),
        (
            {"get_embedding_ranks": lambda ranks: []},
            r"get_embedding_ranks: \[\(0,\)\] on ranks 0-2; \[\] on rank 3",
        ),
    ],
)
@on_ranks(4)
def test_a_rank_that_differs_is_named_on_every_rank(rank, odd, message):
    with pytest.raises(ps.AgreementError, match=message):
        ps.initialize_model_parallel(
            **{"tensor_model_parallel_size": 2, **(odd if rank == 3 else {})}
        )
    assert groups_held() == 1
    ps.initialize_model_parallel(2)
    assert len(reached(ps.get_tensor_model_parallel_group())) == 2


@on_ranks(2)
def test_equal_settings_may_be_spelt_differently(rank):
    spelt = {"expert_tensor_parallel_size": 2, "distributed_timeout_minutes": 30.0, "use_fp8": True}
    assert ps.initialize_model_parallel(2, **(spelt if rank else {})).layout == ps.Layout(2, tp=2)


@on_ranks(2)
def test_a_layout_that_is_bad_everywhere_is_a_layout_error(rank):
    with pytest.raises(ps.LayoutError, match="not divisible"):
        ps.initialize_model_parallel(3)
    with pytest.raises(ps.ArgumentError, match="Did you mean 'share_communicators'"):
        ps.create_context(ps.Layout(2), share_communicator=False)
    with pytest.raises(ps.LayoutError, match="ascending"):
        ps.create_context(ps.Layout(2), ranks=[1, 0])
    with pytest.raises(ps.LayoutError, match="given 2 ranks"):
        ps.create_context(ps.Layout(4))


@on_ranks(2)
def test_one_ranks_own_failure_reaches_the_others(rank):
    def choose(ranks):
        return [ranks[0]] if rank == 0 else 1 / 0

    with pytest.raises([ps.AgreementError, ZeroDivisionError][rank], match="division by zero"):
        ps.initialize_model_parallel(get_embedding_ranks=choose)


@on_ranks(4)
def test_missing_ranks_are_named_in_a_warning_and_then_in_the_error(rank):
    assert timedelta(minutes=1) == missing_ranks.WARN_AFTER
    missing_ranks.WARN_AFTER = timedelta(seconds=0.5)
    dist.barrier()
    expected = pytest.raises(ps.AgreementError, match="After 3 s, ranks 2-3 of 4 had not arrived")
    if rank < 2:
        with pytest.warns(RuntimeWarning, match="still waiting for ranks 2-3"), expected:
            ps.initialize_model_parallel(distributed_timeout_minutes=0.05)
    dist.barrier()
    if rank >= 2:  # a late rank reads the same verdict
        with expected:
            ps.initialize_model_parallel(distributed_timeout_minutes=0.05)
    assert ps.initialize_model_parallel().layout.dp == 4


def test_a_dead_store_is_an_error_not_a_wait(port):
    def body(rank):
        store = dist.TCPStore("127.0.0.1", port, 2, rank == 0)
        if rank == 0:
            # Rank 1 is waiting now; returning closes the store.
            store.wait(["parallel_state/0/world of 2/1/count"])
            return
        with pytest.raises(ps.AgreementError, match="lost the store"):
            RollCall(CallLog(store, 1), range(2), "world of 2", "test").hold(
                Proposal({}), timedelta(minutes=5)
            )

    run_ranks(2, body, backend=None)


@on_ranks(2)
def test_ranks_with_other_histories_and_routes(rank):
    if rank == 0:
        dist.new_group([0])  # a mistake, after which torch's counters differ
    torch.manual_seed(100 + rank)
    time.sleep(0.5 * rank)
    assert default_seed(ps.initialize_model_parallel(2)) == 100
    assert reached(ps.get_tensor_model_parallel_group()) == [0, 1]
    os.environ["TORCH_DIST_INIT_BARRIER"] = str(rank)
    with pytest.raises(ps.AgreementError, match="TORCH_DIST_INIT_BARRIER"):
        ps.create_context(ps.Layout(2))
