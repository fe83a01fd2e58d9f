"""`stop_requested`. `tests/cluster/test_preemption.py` has it under real launchers."""

import multiprocessing
import signal
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch.distributed as dist
from torch.utils.data import DataLoader

import parallel_state as ps
from tests.ranks import on_ranks, run_ranks
from tests.training.common import start


def answers(rank, number=signal.SIGTERM):
    """Five calls, before the third of which the last rank is signalled."""
    found = []
    for call in range(5):
        if call == 2 and rank == dist.get_world_size() - 1:
            signal.raise_signal(number)
        found.append(ps.stop_requested())
    return found


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGUSR1])
@pytest.mark.parametrize("sizes", [None, {"tp": 2, "pp": 2}])
def test_all_ranks_learn_of_one_ranks_signal_at_the_same_call(number, sizes):
    def body(rank):
        if sizes is not None:
            start(**sizes)
        return answers(rank, number)

    assert run_ranks(4, body) == [[False, False, False, True, True]] * 4


@pytest.mark.gpu
@on_ranks(4, backend="nccl")
def test_all_ranks_learn_of_one_ranks_signal_on_nccl(rank):
    start(pp=2)
    assert answers(rank) == [False, False, False, True, True]


@on_ranks(2)
def test_a_call_does_not_wait_for_the_other_ranks(rank):
    start()
    store = dist.group.WORLD.get_group_store()
    for call in range(3):
        if rank == 1:  # it makes each call only after rank 0 has returned from it
            store.wait([f"returned from {call}"])
        assert not ps.stop_requested()
        store.set(f"returned from {call}", "")


@on_ranks(2)
def test_a_signal_outlives_a_change_of_layout(rank):
    start(tp=2)
    ps.stop_requested()
    if rank:
        signal.raise_signal(signal.SIGTERM)
    assert not ps.stop_requested()
    start(pp=2)
    assert ps.stop_requested()


@on_ranks(1, backend=None)
def test_one_process_keeps_its_own_handler_and_can_still_end_its_children(rank):
    seen = []
    signal.signal(signal.SIGUSR1, lambda number, _: seen.append(number))
    with ThreadPoolExecutor() as pool, pytest.raises(ps.StateError, match="main thread"):
        pool.submit(ps.stop_requested).result()
    assert not ps.stop_requested()

    multiprocessing.current_process().daemon = False  # so that it may have children
    fork = multiprocessing.get_context("fork")
    has_started = fork.Event()
    child = fork.Process(target=lambda: has_started.set() or time.sleep(60))
    child.start()
    has_started.wait()
    child.terminate()
    child.join()
    assert child.exitcode == -signal.SIGTERM and not ps.stop_requested()

    signal.raise_signal(signal.SIGUSR1)
    assert ps.stop_requested() and seen == [signal.SIGUSR1]


@on_ranks(1, backend=None)
def test_a_later_handler_does_not_turn_it_off(rank):
    seen = []
    ps.stop_requested()
    signal.signal(signal.SIGTERM, lambda number, _: seen.append(number))
    assert not ps.stop_requested()
    signal.raise_signal(signal.SIGTERM)
    assert ps.stop_requested() and seen == [signal.SIGTERM]


@pytest.mark.slow
def test_workers_that_cannot_be_shielded_are_refused():
    options = {"worker_init_fn": ps.ignore_stop_signals, "multiprocessing_context": "spawn"}
    with pytest.raises(ps.StateError, match="multiprocessing_context='fork'"):
        next(iter(DataLoader(range(2), num_workers=1, **options)))
