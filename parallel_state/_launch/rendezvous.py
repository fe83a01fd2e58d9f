"""Reaching the store through which ranks find each other, without ever waiting in silence.

Torch's own client retries for the whole timeout whatever the fault, and waits for ever on a port
where something other than a store listens.
"""

import errno
import ipaddress
import math
import os
import socket
import threading
import time
import warnings
from collections.abc import Iterator
from concurrent.futures import Future, wait
from contextlib import contextmanager, suppress
from datetime import timedelta

import torch.distributed as dist

from .._errors import LaunchError
from .._log import log_once
from . import mpi
from .detect import LaunchInfo, job_name, with_job_port
from .sockets import listen

WARN_AFTER_SECONDS = 20.0
_UNREACHABLE_AFTER_SECONDS = 30.0  # enough for a new pod's name to reach DNS
_ATTEMPT_SECONDS = 5.0
_JOB = "parallel_state/launch/job"
_WORLDS = "parallel_state/launch/worlds"  # how many worlds the store has served
_HEARTBEAT = "parallel_state/launch/heartbeat"


class Deadline:
    """The time that joining may still take."""

    def __init__(self, limit: timedelta) -> None:
        self.limit = limit
        self._start = time.monotonic()
        self._warned = False

    @property
    def spent(self) -> float:
        return time.monotonic() - self._start

    @property
    def left(self) -> float:
        return self.limit.total_seconds() - self.spent

    def pause(self, problem: str, advice: str, patience: float = math.inf) -> None:
        """Wait before another try. Warn once when `problem` has lasted, and raise if time is up.

        Args:
            patience: The seconds after which to give up, if no longer wait can cure `problem`.
        """
        if self.left <= 0 or self.spent > patience:
            raise LaunchError(
                f"init_distributed gave up after {self.spent:.0f} s: {problem}. {advice}"
            )
        if self.spent > WARN_AFTER_SECONDS and not self._warned:
            self._warned = True
            message = (
                f"init_distributed is still waiting, for up to {self.left:.0f} s more: {problem}. "
                f"{advice}"
            )
            warnings.warn(message, RuntimeWarning, stacklevel=2)
        time.sleep(min(0.01 + self.spent / 20, 1.0))


class Rendezvous:
    """This process's connection to its job's store. It outlives a world, so another can follow."""

    def __init__(self, info: LaunchInfo, deadline: Deadline) -> None:
        listener = None
        if info.launcher == "mpi" and not (info.master_addr and info.master_port):
            info, listener = _ask_rank_zero(info, deadline)
        if not (info.master_addr and info.master_port):
            raise LaunchError(
                f"This is rank {info.rank} of {info.world_size} ({info.reasons['launcher']}), but "
                f"{'MASTER_PORT' if info.master_addr else 'MASTER_ADDR'} is not set. On every "
                "rank, set MASTER_ADDR to the host of rank 0 and MASTER_PORT to a port that is "
                "free there."
            )
        self.info = info
        self._address = (info.master_addr, info.master_port)
        self._world_number = 0
        self._launcher_hosts = (
            info.launcher == "torchrun" and os.environ.get("TORCHELASTIC_USE_AGENT_STORE") == "True"
        )
        if info.rank == 0 and not self._launcher_hosts:
            self._store = self._serve(listener or _listen_as_master(info), deadline)
        else:
            self._store = self._connect(deadline)

    @contextmanager
    def new_world(self, deadline: Deadline) -> Iterator[dist.Store]:
        """Yield a part of the store that no earlier world has used.

        Meet all ranks in it before the block ends. After a restart, torchrun's store still holds
        the last attempt's keys, and its nodes may disagree on how many restarts there were. So rank
        0 picks the number, and proves by a heartbeat that it is current.
        """
        if self.info.rank != 0:
            self._world_number = self._await_heartbeat(deadline)
            yield self._claim_rank()
            return
        self._world_number = self._store.add(_WORLDS, 1)
        met = threading.Event()
        # A client serves one thread at a time.
        client = self._store.clone()  # type: ignore[attr-defined]
        heartbeat = threading.Thread(target=_send_heartbeats, args=(client, met), daemon=True)
        heartbeat.start()
        try:
            yield self._claim_rank()
        finally:
            met.set()
            heartbeat.join()

    def _claim_rank(self) -> dist.Store:
        store = dist.PrefixStore(f"parallel_state/launch/{self._world_number}", self._store)
        if store.add(f"taken/{self.info.rank}", 1) > 1:
            raise LaunchError(
                f"Two processes say that they are rank {self.info.rank} (from "
                f"{self.info.reasons['rank']}) at {self._where()}. Give each process its own rank, "
                "and each job its own MASTER_PORT."
            )
        return store

    def _await_heartbeat(self, deadline: Deadline) -> int:
        """The number of the new world, once rank 0 has shown that it is alive and in it."""
        before = self._store.add(_HEARTBEAT, 0)
        while True:
            if self._store.add(_HEARTBEAT, 0) != before:
                number = self._store.add(_WORLDS, 0)
                if number > self._world_number:
                    return number
            deadline.pause(
                f"rank {self.info.rank} reached {self._where()}, but rank 0 has not joined",
                "Read the log of rank 0, or raise join_timeout_minutes.",
            )

    def _serve(self, listener: socket.socket, deadline: Deadline) -> dist.TCPStore:
        bound = listener.getsockname()[0]
        host = "127.0.0.1" if ipaddress.ip_address(bound).is_unspecified else bound
        store = dist.TCPStore(
            host,
            self._address[1],
            is_master=True,
            timeout=deadline.limit,
            wait_for_workers=False,
            master_listen_fd=listener.detach(),
        )
        store.set(_JOB, job_name(self.info, os.environ))
        return store

    def _connect(self, deadline: Deadline) -> dist.TCPStore:
        self._await_listener(deadline)
        outcome: Future[dist.TCPStore] = Future()

        def connect() -> None:
            try:
                outcome.set_result(dist.TCPStore(*self._address, timeout=deadline.limit))
            except Exception as error:
                outcome.set_exception(error)

        threading.Thread(target=connect, daemon=True).start()
        advice = "Another program may hold that port: set MASTER_PORT to a free one."
        while not wait([outcome], 0.5).done:
            deadline.pause(
                f"what listens at {self._where()} does not answer as torch's store does", advice
            )
        if error := outcome.exception():
            raise LaunchError(
                f"What listens at {self._where()} is not torch's store. {advice}"
            ) from error
        store = outcome.result()
        ours = job_name(self.info, os.environ)
        if ours and store.check([_JOB]) and (theirs := store.get(_JOB).decode()) not in (ours, ""):
            raise LaunchError(
                f"{self._where()} belongs to {theirs}, and this is {ours}. Set another MASTER_PORT."
            )
        return store

    def _await_listener(self, deadline: Deadline) -> None:
        while True:
            try:
                socket.create_connection(self._address, _ATTEMPT_SECONDS).close()
                return
            except (OSError, UnicodeError) as error:
                problem = (
                    f"rank {self.info.rank} on {socket.gethostname()} cannot reach "
                    f"{self._where()}: {getattr(error, 'strerror', None) or error}"
                )
                is_refused = isinstance(error, ConnectionRefusedError)
            # A refusal is normal while rank 0 is still starting. No wait cures the other faults.
            if is_refused and not self._launcher_hosts:
                advice = (
                    "Rank 0 is late or dead, or it runs on another host: read its log, and check "
                    "MASTER_ADDR."
                )
                deadline.pause(problem, advice)
            else:
                advice = "Check that name, the route to it and its firewall, or set MASTER_ADDR."
                deadline.pause(problem, advice, _UNREACHABLE_AFTER_SECONDS)

    def _where(self) -> str:
        reasons = self.info.reasons
        host, port = self._address
        return f"{host}:{port} (address: {reasons['master_addr']}; port: {reasons['master_port']})"


def _listen_as_master(info: LaunchInfo) -> socket.socket:
    try:
        return listen(info.master_addr or "", info.master_port or 0)
    except OSError as error:
        cause = f"{os.strerror(error.errno or 0)}."
        if error.errno == errno.EADDRINUSE:
            cause = (
                "It is in use, probably by another job or by what is left of an earlier run, or a "
                "second process takes itself for rank 0."
            )
        raise LaunchError(
            f"Rank 0 on {socket.gethostname()} cannot listen on port {info.master_port} "
            f"({info.reasons.get('master_port', 'any')}). {cause} Set MASTER_PORT to a free port."
        ) from None


def _ask_rank_zero(info: LaunchInfo, deadline: Deadline) -> tuple[LaunchInfo, socket.socket | None]:
    """Complete the master's address through MPI. Rank 0 also gets the socket holding its port."""
    if not mpi.is_installed():
        if info.master_addr:
            log_once("mpi4py is not installed, so the ranks work out their port from the job.")
            return with_job_port(info, os.environ), None
        raise LaunchError(
            f"This is rank {info.rank} of {info.world_size} under MPI, which does not say where "
            "rank 0 runs. Install mpi4py (parallel-state[mpi]), or set MASTER_ADDR to the host of "
            "rank 0 on every rank."
        )
    world = mpi.world("init_distributed", info.rank, info.world_size, deadline.limit)
    with mpi.deadline("init_distributed", info.rank, deadline.limit):
        hosts = world.gather(socket.gethostname())
        listener = None
        address: tuple[str | None, str, int] | str | None = None  # a string is an error
        if info.rank == 0:
            if not info.master_addr:
                info = _with_host_of_rank_zero(info, hosts or [])
            try:
                listener = _listen_as_master(info)
                address = info.master_addr, info.reasons["master_addr"], listener.getsockname()[1]
            except LaunchError as error:
                address = str(error)
        answer = world.bcast(address)
    if isinstance(answer, str):
        raise LaunchError(answer)
    host, reason, port = answer
    source = "a free port of rank 0, broadcast through MPI"
    if info.master_port:
        source = "MASTER_PORT"
    return info._with("master_addr", host, reason)._with("master_port", port, source), listener


def _with_host_of_rank_zero(info: LaunchInfo, hosts: list[str]) -> LaunchInfo:
    if len(set(hosts)) == 1:
        return info._with("master_addr", "127.0.0.1", "all ranks share this host")
    return info._with("master_addr", hosts[0], "the host of rank 0, broadcast through MPI")


def _send_heartbeats(store: dist.Store, met: threading.Event) -> None:
    with suppress(dist.DistError):  # the main thread reports a lost store
        while not met.wait(0.02):
            store.add(_HEARTBEAT, 1)
