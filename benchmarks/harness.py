"""Fresh processes, interleaved timing and the table."""

import importlib
import logging
import multiprocessing
import os
import random
import statistics
import tempfile
import time
import warnings
from collections.abc import Callable, Iterable, Mapping
from concurrent import futures
from contextlib import nullcontext
from itertools import accumulate
from pathlib import Path
from types import ModuleType
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

_SERVER = multiprocessing.get_context("forkserver")
_SERVER.set_forkserver_preload(["torch._dynamo", "torch.distributed.tensor", "layers"])


class Row(NamedTuple):
    work: str
    ours: str
    peer: str
    ratio: float | None = None  # above 1, we are ahead
    target: float | None = None


def print_table(rows: Iterable[Row]) -> None:
    print("| Work | Ours | Peer | Ratio | Target |\n|---|---|---|---|---|")
    for row in rows:
        ratio = ""
        if row.ratio is not None:
            ratio = f"{row.ratio:,.0f}x" if row.ratio >= 20 else f"{row.ratio:.2f}x"
        target = ""
        if row.target is not None and row.ratio is not None:
            target = f"{row.target:g}x, {'met' if row.ratio >= row.target else '**missed**'}"
        print(f"| {row.work} | {row.ours} | {row.peer} | {ratio} | {target} |", flush=True)


def duration(seconds: float) -> str:
    unit, size = next(
        (u, s) for u, s in (("s", 1), ("ms", 1e-3), ("us", 1e-6), ("ns", 1e-9)) if seconds >= s
    )
    return f"{seconds / size:.3g} {unit}"


def versus(work: str, times: Mapping[str, float], peer: str, target: float | None = None) -> Row:
    return Row(
        work,
        duration(times["ours"]),
        f"{peer}: {duration(times[peer])}",
        times[peer] / times["ours"],
        target,
    )


def race(
    contenders: Mapping[str, Callable[[], object]],
    rounds: int,
    calls: int = 1,
    wait: Callable[[], object] = object,
) -> dict[str, float]:
    """Each one's median seconds a call. They take turns, so that a busy moment costs all alike.

    The order changes, because a GPU's clock depends on the power that the one before has drawn.
    """
    samples: dict[str, list[float]] = {name: [] for name in contenders}
    order = random.Random(0)  # the same on every rank
    for _ in range(rounds + 1):
        for name, contender in order.sample(list(contenders.items()), len(contenders)):
            wait()
            start = time.perf_counter()
            for _ in range(calls):
                contender()
            wait()
            samples[name].append((time.perf_counter() - start) / calls)
    # The first warms up.
    return {name: statistics.median(times[1:]) for name, times in samples.items()}


def with_peak_memory(function: Callable[[], object]) -> tuple[float, float]:
    """The seconds that `function` takes, and the megabytes that it adds to the resident peak."""

    def megabytes(field: str) -> float:
        return int(Path("/proc/self/status").read_text().split(f"{field}:")[1].split()[0]) / 1024

    Path("/proc/self/clear_refs").write_text("5")  # resets the peak
    before = megabytes("VmRSS")
    start = time.perf_counter()
    function()
    return time.perf_counter() - start, megabytes("VmHWM") - before


def peak_tensor_megabytes(function: Callable[[], object]) -> float:
    """The most that torch's CPU allocator holds for `function` at once, kernels' buffers included.

    Unlike resident memory, it is exact for small sizes too.
    """
    os.environ["KINETO_LOG_LEVEL"] = "6"  # silent
    with torch.profiler.profile(profile_memory=True) as profile:
        function()
    results: Any = profile.profiler.kineto_results
    changes = [event for event in results.events() if event.name() == "[memory]"]
    changes.sort(key=lambda event: event.start_ns())
    return max(accumulate(event.nbytes() for event in changes)) / 1e6


def on_ranks(world_size: int | None, function: Callable[..., Any], *args: Any) -> Any:
    """Rank 0's result of `function` on new one-thread Gloo ranks. None is one plain process."""
    with (
        tempfile.TemporaryDirectory() as folder,
        futures.ProcessPoolExecutor(world_size or 1, _SERVER) as pool,
    ):
        calls = [
            pool.submit(_rank_main, rank, world_size, folder, function, args)
            for rank in range(world_size or 1)
        ]
        done, waiting = futures.wait(calls, return_when=futures.FIRST_EXCEPTION)
        for process in multiprocessing.active_children() if waiting else []:
            process.kill()  # it would wait for the rank that failed
        for call in done:
            call.result()
        return calls[0].result()


def _rank_main(
    rank: int, world_size: int | None, folder: str, function: Callable[..., Any], args: Any
) -> Any:
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)
    if world_size is None:
        return function(*args)
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    # A TCP store, as under a launcher. A file tells the others its port.
    port_file = dist.FileStore(f"{folder}/port", world_size)
    if rank == 0:
        store = dist.TCPStore("127.0.0.1", 0, world_size, True, wait_for_workers=False)
        port_file.set("port", str(store.port))
    else:
        store = dist.TCPStore("127.0.0.1", int(port_file.get("port")), world_size)
    dist.init_process_group("gloo", store=store, rank=rank, world_size=world_size)
    result = function(*args)
    dist.barrier()
    return result


def fake_world(rank: int, world_size: int) -> None:
    from torch.testing._internal.distributed.fake_pg import FakeStore

    dist.init_process_group("fake", rank=rank, world_size=world_size, store=FakeStore())


def megatron(module: str = "parallel_state") -> ModuleType:
    return importlib.import_module(f"megatron.core.{module}")


def without_cuda() -> None:
    """Take out what Megatron asks of CUDA, for the rest of this process."""
    cuda: Any = torch.cuda
    cuda.current_device = lambda: "cpu"
    cuda.Stream = cuda.current_stream = cuda.synchronize = _NoStream
    cuda.stream = nullcontext


class _NoStream:
    """Every method does nothing, and gives something of which that is true too."""

    def __getattr__(self, name: str) -> Callable[..., "_NoStream"]:
        return lambda *_: self


def deepspeed() -> ModuleType:
    """Set up for this rank, on a CPU."""
    os.environ.update(DS_ACCELERATOR="cpu", LOCAL_RANK=str(dist.get_rank()))
    module = importlib.import_module("deepspeed")
    module.ops.__compatible_ops__["deepspeed_shm_comm"] = False  # so that both use Gloo
    module.utils.logger.setLevel(logging.ERROR)
    return module
