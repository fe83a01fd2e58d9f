"""Starting ranks on this machine, and speaking for them when the watchdog ends them."""

import importlib
import multiprocessing
import os
import signal
import socket
import sys
import tempfile
import threading
from collections.abc import Callable
from datetime import timedelta
from functools import partial
from multiprocessing.connection import Connection, wait
from multiprocessing.process import BaseProcess
from typing import Any

import torch
import torch.distributed as dist

from parallel_state import ArgumentError, LaunchInfo
from parallel_state._runtime import Report, device_arguments

from ._failure import RankFailed, cause_of_death, die_with_parent, explain, show_cursor
from ._host import check_local_ranks
from ._watch import CommandWatch, message_of

Worker = Callable[[torch.device], int]


class _LocalWatch(CommandWatch):
    """Hands its report to the parent process, which ends the ranks and knows best why one died."""

    def __init__(self, rank: int, timeout: timedelta, parent: Connection) -> None:
        super().__init__(LaunchInfo("local", rank), timeout.total_seconds())
        self._parent = parent

    def say(self, report: Report) -> None:
        pass

    def end(self, report: Report) -> None:
        if report.trouble != "died" and self.rank <= 1:  # rank 1 speaks for a frozen rank 0
            self._parent.send(report)
        threading.Event().wait()


def run_local_ranks(world_size: int, worker: Worker, timeout: timedelta) -> int:
    """Run `worker` on each of `world_size` new processes, and return the highest status."""
    check_local_ranks(world_size)
    # Forking spares each rank the import of torch. It is safe because this process has computed
    # nothing.
    starter: Any = multiprocessing.get_context("fork" if sys.platform == "linux" else "spawn")
    for module in ("torch._dynamo", "torch.distributed.pipelining"):  # optimisers import the first
        importlib.import_module(module)
    on_gpus = torch.cuda.device_count() >= world_size
    ranks: list[tuple[BaseProcess, Connection]] = []
    on_terminate = signal.signal(signal.SIGTERM, signal.default_int_handler)
    with tempfile.TemporaryDirectory(prefix="parallel-state-") as folder:
        try:
            for rank in range(world_size):
                reader, writer = starter.Pipe(duplex=False)
                place = rank, world_size, os.path.join(folder, "store"), on_gpus
                process = starter.Process(
                    target=_rank_main, args=(*place, timeout, worker, writer), daemon=True
                )
                process.start()
                ranks.append((process, reader))
                writer.close()
            return _supervise(ranks)
        finally:
            for process, _ in ranks:
                process.kill()
            for process, _ in ranks:
                process.join()
            signal.signal(signal.SIGTERM, on_terminate)
            show_cursor()


def _supervise(ranks: list[tuple[BaseProcess, Connection]]) -> int:
    """A rank sends its status when all have finished, or what went wrong."""
    signals: list[int] = []

    def pass_on(number: int, _frame: object) -> None:
        """The ranks may want to save first."""
        signals.append(number)
        for process, _ in ranks:
            process.terminate()

    signal.signal(signal.SIGTERM, pass_on)
    ready = wait([reader for _, reader in ranks])
    outcomes = []
    for rank, (process, reader) in enumerate(ranks):
        if reader not in ready:
            continue
        try:
            outcomes.append(reader.recv())
        except EOFError:
            if signals:
                raise KeyboardInterrupt from None
            cause = cause_of_death(process)
            raise RankFailed(f"rank {rank} {cause}; the others were stopped.") from None
    outcome = outcomes[0]
    if isinstance(outcome, Report):
        message = "\n".join([message_of(outcome).removeprefix("error: "), outcome.details]).rstrip()
        raise (ArgumentError if outcome.exit_status == 2 else RankFailed)(message)
    if isinstance(outcome, Exception):
        raise outcome
    return outcome


def _rank_main(
    rank: int,
    world_size: int,
    store: str,
    on_gpus: bool,
    timeout: timedelta,
    worker: Worker,
    report: Connection,
) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the parent ends us, and speaks for all
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    threading.Thread(target=die_with_parent, daemon=True).start()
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
        report.send(_LocalWatch(rank, timeout, report).run(partial(worker, device), "127.0.0.1"))
    except Exception as error:  # before the watchdog ran
        report.send(explain(f"rank {rank}", error))
    threading.Event().wait()  # until the parent ends us, so that no peer fails of our leaving
