"""Real Gloo ranks for tests, from a fork server that has imported torch already."""

import faulthandler
import functools
import inspect
import multiprocessing
import os
import signal
import tempfile
import time
import traceback
import warnings
from datetime import timedelta
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

from parallel_state import LayoutWarning
from tests import null_gpu, pickling

# Asking CUDA itself whether there is a GPU would leave it unusable in a fork.
os.environ["PYTORCH_NVML_BASED_CUDA_CHECK"] = "1"
_SERVER = multiprocessing.get_context("forkserver")
_SERVER.set_forkserver_preload(
    [
        "torch._dynamo",
        "torch.distributed.fsdp",
        "layers",
        "tests.ranks",
    ]
)
_GRACE_SECONDS = 1  # for the other ranks to fail too, once one has


def run_ranks(world_size, function, *args, timeout=120, backend="gloo", fork=False):
    """Call `function(rank, *args)` on new processes and return their results.

    A failure shows each rank's traceback, and a hang each rank's stack. `backend=None` leaves
    `torch.distributed` alone. With `fork`, the ranks are copies of this process, which spares them
    a slow import.
    """
    starter = multiprocessing.get_context("fork") if fork else _SERVER
    job = pickling.dumps((function, args))
    with tempfile.TemporaryDirectory() as name, null_gpu.job(Path(name), world_size) as network:
        folder, pipes = Path(name), [_SERVER.Pipe(duplex=False) for _ in range(world_size)]
        processes = [
            starter.Process(
                target=_rank_main, args=(rank, world_size, backend, folder, job, writer)
            )
            for rank, (_, writer) in enumerate(pipes)
        ]
        try:
            for process, (_, writer) in zip(processes, pipes, strict=True):
                process.start()
                writer.close()
            results, problems = _collect([reader for reader, _ in pipes], timeout, network)
            for rank in set(range(world_size)) - results.keys() - problems.keys():
                problems[rank] = (
                    f"was still running:\n{_stack(processes[rank], folder / f'stack{rank}')}"
                )
        finally:
            for process in filter(lambda process: process.pid, processes):
                process.kill()
                process.join()
    if problems:
        report = "\n".join(f"--- rank {rank} {text}" for rank, text in problems.items())
        source = inspect.getsourcefile(getattr(function, "func", function))  # cloudpickle drops it
        pytest.fail(report.replace("<dynamic-code>", source), pytrace=False)
    return [results[rank] for rank in range(world_size)]


def on_ranks(world_size, **options):
    """Run a test on every rank. Its first parameter is the rank; the others are pytest's."""

    def decorate(test):
        @functools.wraps(test)
        def wrapper(**arguments):
            run_ranks(world_size, functools.partial(test, **arguments), **options)

        signature = inspect.signature(test)
        wrapper.__signature__ = signature.replace(
            parameters=list(signature.parameters.values())[1:]
        )
        return wrapper

    return decorate


def take_a_gpu(rank, world_size):
    """This rank's GPU, which it shares if there are too few.

    NCCL refuses two ranks of one host on one GPU. Each then passes for a host of its own, and they
    talk over loopback.
    """
    count = torch.cuda.device_count()
    if world_size > count:
        os.environ.update(NCCL_HOSTID=f"rank{rank}", NCCL_SOCKET_IFNAME="lo", NCCL_NET="Socket")
    torch.cuda.set_device(rank % count)
    return torch.device("cuda", rank % count)


def fake_world(rank, world_size):
    """Make this process one rank of a world whose other ranks do not exist."""
    from torch.testing._internal.distributed.fake_pg import FakeStore

    if dist.is_initialized():
        dist.destroy_process_group()
    dist.init_process_group("fake", rank=rank, world_size=world_size, store=FakeStore())


def _collect(readers, timeout, network):
    results, problems = {}, {}
    waiting, deadline = (
        {reader: rank for rank, reader in enumerate(readers)},
        time.monotonic() + timeout,
    )
    while waiting and (ready := network.wait(list(waiting), max(0, deadline - time.monotonic()))):
        for reader in ready:
            try:
                passed, value = pickling.loads(reader.recv_bytes())
            except EOFError:
                passed, value = False, "died"
            if passed:  # otherwise the others' hang would hide its error
                network.rank_has_ended(waiting[reader])
            (results if passed else problems)[waiting.pop(reader)] = value
            if not passed:
                deadline = min(deadline, time.monotonic() + _GRACE_SECONDS)
    return results, problems


def _stack(process, path):
    os.kill(process.pid, signal.SIGUSR1)
    time.sleep(0.2)
    return path.read_text() if path.exists() else "(it had not started)"


def _rank_main(rank, world_size, backend, folder, job, writer):
    with (folder / f"stack{rank}").open("w") as stacks:
        faulthandler.register(signal.SIGUSR1, stacks)
        try:
            os.environ["GLOO_SOCKET_IFNAME"] = "lo"
            torch.set_num_threads(1)
            warnings.simplefilter("error", LayoutWarning)  # so every test checks for false alarms
            # Megatron-core 0.16.1 reads it, only to replace it.
            if not hasattr(torch.jit, "script"):
                torch.jit.script = None
            null_gpu.join(folder, rank, world_size)
            if backend == "nccl":
                take_a_gpu(rank, world_size)
            if backend is not None:
                store = dist.FileStore(str(folder / "store"), world_size)
                dist.init_process_group(
                    backend, None, timedelta(minutes=5), world_size, rank, store
                )
            function, args = pickling.loads(job)
            result = function(rank, *args)
            null_gpu.finish()
            outcome = pickling.dumps((True, result))
        except BaseException:  # pytest's own failures are not Exceptions
            outcome = pickling.dumps((False, f"failed:\n{traceback.format_exc()}"))
        writer.send_bytes(outcome)
        # Stay until killed, so that no peer loses a connection.
        multiprocessing.parent_process().join()
