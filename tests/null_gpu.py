"""The tests' side of the null GPU.

`python -m tests.null_gpu [pytest arguments]` runs the GPU tests on it, with all values computed.
In any other process `GPU` is None, and these functions do nothing, except
`counting_launches`, which needs it.
"""

import os
import sys
from collections import Counter
from contextlib import closing, contextmanager
from multiprocessing import connection
from types import SimpleNamespace

import pytest
import torch

_VARIABLE = "TESTS_ARE_ON_THE_NULL_GPU"
GPU = None
if os.environ.get(_VARIABLE):
    from parallel_state_cli._dry_run.device import NullGpu
    from parallel_state_cli._dry_run.matcher import JobFailed, Matcher
    from parallel_state_cli._dry_run.recording import CommandKind

    GPU = NullGpu("all")


@contextmanager
def job(folder, world_size):
    """Gives what to wait for the ranks with. A hang or a mismatch among them fails the test."""
    if GPU is None:
        yield SimpleNamespace(wait=connection.wait, rank_has_ended=lambda rank: None)
        return
    with closing(Matcher(folder, range(world_size))) as matcher:
        try:
            yield matcher
        except JobFailed as failure:
            pytest.fail("\n".join(failure.args), pytrace=False)


def join(folder, rank, world_size):
    if GPU is not None:
        GPU.join(folder, rank, world_size, range(world_size))


def finish():
    """Wait for what this rank has launched, since it may never meet its peers."""
    if GPU is not None and torch.cuda.is_initialized():
        torch.cuda.synchronize()


@contextmanager
def counting_host_waits():
    """Gives a counter, which after the block holds its waits by "file: function"."""
    waits, before = Counter(), GPU and GPU.host_waits.copy()
    yield waits
    for line, count in (GPU.host_waits - before).items() if GPU else ():
        waits[f"{line.file}: {line.function}"] += count


@contextmanager
def counting_launches():
    """Gives a counter, which after the block holds its kernels by name."""
    launches, start = Counter(), len(GPU.log)
    yield launches
    commands = GPU.log.since(start)
    names = commands["name"][commands["kind"] == CommandKind.KERNEL]
    launches.update(GPU.log.kernel_names[name] for name in names)


def fail_on_problems():
    """The code under test may have caught the error that it got for one, and fallen back."""
    if GPU is not None and GPU.problems:
        problems = "\n".join(dict.fromkeys(GPU.problems))
        GPU.problems.clear()
        pytest.fail(problems, pytrace=False)


def main():
    from parallel_state_cli._dry_run.build import build, environment

    variables = {**environment(build(), is_simulated=False), _VARIABLE: "1"}
    os.execve(
        sys.executable, [sys.executable, "-m", "pytest", "-m", "gpu", *sys.argv[1:]], variables
    )


if __name__ == "__main__":
    main()
