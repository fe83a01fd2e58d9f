"""The watchdog reads NCCL's own flight recorder."""

import contextlib
import re
import time

import pytest
import torch
import torch.distributed as dist

import parallel_state as ps
from tests.ranks import run_ranks

pytestmark = pytest.mark.gpu


def reduce(group, x):
    dist.all_reduce(x, group=group)


def exchange(group, x):
    peer = 1 - group.rank()
    pairs = (dist.isend, x), (dist.irecv, torch.empty_like(x))
    for work in dist.batch_isend_irecv([dist.P2POp(*pair, peer, group) for pair in pairs]):
        work.wait()


def come_late(rank, communicate, folder):
    """Gives what the watchdog has said by the end of each step. In the second, rank 1 is late."""
    group, x = ps.initialize_model_parallel(2).group("tp"), torch.ones(4, device="cuda")
    communicate(group, x)
    said = []
    with (
        (folder / f"errors{rank}").open("w", buffering=1) as errors,
        contextlib.redirect_stderr(errors),
        ps.watchdog(2, abort=False),
    ):
        for step in range(2):
            while (step, rank) == (1, 1) and not (folder / "errors0").read_text():
                time.sleep(0.05)
            communicate(group, x)
            torch.cuda.synchronize()
            time.sleep(3 * (1 - step))  # a finished operation must not look like a hang
            said.append((folder / "errors0").read_text())
    return said


@pytest.mark.parametrize(("communicate", "name"), [(reduce, "all_reduce"), (exchange, "")])
def test_it_names_the_rank_that_is_late_and_no_other_time(communicate, name, tmp_path):
    before, after = run_ranks(2, come_late, communicate, tmp_path, backend="nccl", timeout=60)[0]
    assert not before
    assert re.search(rf"rank 0 has waited .*{name} on the 'tp' .*; rank 1 .* not entered", after)
    assert "in come_late" in after
