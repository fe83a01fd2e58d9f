"""`run_ranks` must not hide a failure."""

import os

import pytest
import torch
import torch.distributed as dist

from tests.ranks import run_ranks


def test_results_come_back_by_rank():
    assert run_ranks(3, lambda rank, base: base + dist.get_rank(), 10) == [10, 11, 12]


@pytest.mark.slow
def test_a_hang_fails_with_each_ranks_stack():
    def waits_for_the_other(rank):
        dist.recv(torch.zeros(1), 1 - rank)

    with pytest.raises(pytest.fail.Exception) as failure:
        run_ranks(2, waits_for_the_other, timeout=4)
    assert str(failure.value).count("in waits_for_the_other") == 2


def test_a_failed_assertion_and_a_dead_rank_are_reported():
    def goes_wrong(rank):
        assert rank == 0
        os._exit(3)

    with pytest.raises(pytest.fail.Exception) as failure:
        run_ranks(2, goes_wrong)
    assert "rank 0 died" in str(failure.value) and "assert 1 == 0" in str(failure.value)
