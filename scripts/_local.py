"""Starting ranks on this machine, and speaking for them when the watchdog ends them."""

import importlib
import os
import signal
import socket
import tempfile
import threading
from collections.abc import Callable
from datetime import timedelta
from functools import partial
from multiprocessing.connection import Connection, wait

import torch
import torch.distributed as dist

from parallel_state import ArgumentError, LaunchInfo
from parallel_state._groups import device_arguments
from parallel_state._watchdog import HangReport

from ._failure import RankFailed, explain, show_cursor
from ._host import check_local_ranks
from ._processes import Child, Died, started
from ._watch import CommandWatch, message_of

Worker = Callable[[torch.device], int]


class _LocalWatch(CommandWatch):
    """Hands its report to the parent process, which ends the ranks and knows best why one died."""

    def __init__(self, rank: int, timeout: timedelta, parent: Connection) -> None:
        super().__init__(LaunchInfo("local", rank), timeout.total_seconds())
        self._parent = parent

    def say(self, report: HangReport) -> None:
        pass

    def end(self, report: HangReport) -> None:
        if report.trouble != "died" and self.rank <= 1:  # rank 1 speaks for a frozen rank 0
            self._parent.send(report)
        threading.Event().wait()


def run_local_ranks(world_size: int, worker: Worker, timeout: timedelta) -> int:
    """Run `worker` on each of `world_size` new processes, and return the highest status."""
    check_local_ranks(world_size)
    for module in ("torch._dynamo", "torch.distributed.pipelining"):  # optimisers import the first
        importlib.import_module(module)
    on_gpus = torch.cuda.device_count() >= world_size
    with tempfile.TemporaryDirectory(prefix="parallel-state-") as folder:
        store = os.path.join(folder, "store")
        work = partial(_rank_main, world_size, store, on_gpus, timeout, worker)
        try:
            with started(range(world_size), work) as ranks:
                return _supervise(ranks)
        finally:
            show_cursor()


def _supervise(ranks: list[Child]) -> int:
    """A rank sends its status when all have finished, or what went wrong."""
    signals: list[int] = []

    def pass_on(number: int, _frame: object) -> None:
        """The ranks may want to save first."""
        signals.append(number)
        for child in ranks:
            child.process.terminate()

    signal.signal(signal.SIGTERM, pass_on)
    ready = wait([child.connection for child in ranks])
    outcomes = []
    for child in ranks:  # a death comes first, as it explains the others' errors
        if child.connection not in ready:
            continue
        try:
            outcomes.append(child.receive())
        except Died as cause:
            if signals:
                raise KeyboardInterrupt from None
            raise RankFailed(f"rank {child.rank} {cause}; the others were stopped.") from None
    outcome = outcomes[0]
    if isinstance(outcome, HangReport):
        message = "\n".join([message_of(outcome).removeprefix("error: "), outcome.details]).rstrip()
        raise (ArgumentError if outcome.exit_status == 2 else RankFailed)(message)
    if isinstance(outcome, Exception):
        raise outcome
    return outcome


def _rank_main(
    world_size: int,
    store: str,
    on_gpus: bool,
    timeout: timedelta,
    worker: Worker,
    rank: int,
    parent: Connection,
) -> int | Exception:
    try:
        loopback = next(name for _, name in socket.if_nameindex() if name.startswith("lo"))
        os.environ.update(GLOO_SOCKET_IFNAME=loopback, NCCL_SOCKET_IFNAME=loopback)
        torch.set_num_threads(max(1, torch.get_num_threads() // world_size))
        device = torch.device("cuda", rank) if on_gpus else torch.device("cpu")
        if on_gpus:
            torch.cuda.set_device(device)
        backend = "nccl" if on_gpus else "gloo"
        dist.init_process_group(
            backend,
            store=dist.FileStore(store, world_size),
            rank=rank,
            world_size=world_size,
            timeout=timeout,
            **device_arguments(backend, device),
        )
        return _LocalWatch(rank, timeout, parent).run(partial(worker, device), "127.0.0.1")
    except Exception as error:  # before the watchdog ran
        return explain(f"rank {rank}", error)
