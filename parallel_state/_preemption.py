"""`stop_requested`: turning a scheduler's signal to any rank into one answer on all ranks."""

import atexit
import multiprocessing
import os
import signal
import sys
import threading
from contextlib import suppress
from datetime import timedelta
from functools import partial
from types import FrameType
from typing import Any, NamedTuple, TextIO

import torch
import torch.distributed as dist

from ._errors import StateError
from ._groups import current, peers_of
from ._peers import Peers, collective_device, world_group
from ._waits import waiting

# Open MPI passes SIGUSR1 on without killing the ranks a second later, as it does after SIGTERM.
STOP_SIGNALS = (signal.SIGTERM, signal.SIGUSR1)
_PATIENCE_AT_EXIT = timedelta(seconds=5)


def stop_requested() -> bool:
    """Whether SIGTERM or SIGUSR1 has reached any rank. Every rank calls it, once a step.

    From the first call on, those signals no longer end the process, so that the loop can save.
    All ranks get the same answer at the same call. Each call starts to collect the ranks' signals
    and the next one gives the result, so a rank waits only for one that is a whole step behind.

    Example:
        if stop_requested():
            checkpoints.save(step, model, optimizer)
            break
    """
    _request.listen()
    if not dist.is_initialized() or dist.get_world_size() == 1:
        return _request.is_signalled
    return _request.is_agreed()


def ignore_stop_signals(_worker_id: int = 0) -> None:
    """A `worker_init_fn` with which a `DataLoader`'s workers outlive the signal to stop.

    Torchrun signals a rank's children too, as may Slurm, and a loader raises if a worker dies. The
    worker's own rank can still end it. The workers must be forked.
    """
    if not hasattr(signal, "sigwaitinfo"):  # as on macOS
        return
    # A spawned worker has threads that would take the signal, and a fork server dies of it.
    if (method := multiprocessing.get_start_method()) != "fork":
        raise StateError(
            f"ignore_stop_signals() cannot shield a worker that was started by {method!r}. Give "
            "the DataLoader multiprocessing_context='fork'."
        )

    def end_if_the_rank_asks() -> None:
        while signal.sigwaitinfo(STOP_SIGNALS).si_pid != os.getppid():
            pass
        os._exit(0)

    signal.pthread_sigmask(signal.SIG_BLOCK, STOP_SIGNALS)
    threading.Thread(target=end_if_the_rank_asks, daemon=True).start()


def is_listening_for_stop() -> bool:
    """Whether this process has called `stop_requested`, and so will stop by itself."""
    return bool(_request.earlier_handlers)


class _Reduction(NamedTuple):
    """The largest of the ranks' flags, on its way to this host."""

    flag: torch.Tensor
    arrival: dist.Work | torch.cuda.Event

    def result(self) -> bool:
        with waiting("wait"):
            if isinstance(self.arrival, dist.Work):
                self.arrival.wait()
            elif not self.arrival.query():
                self.arrival.synchronize()
        return bool(self.flag)


class _StopRequest:
    """This process's signal handler, and its part in the ranks' agreement."""

    def __init__(self) -> None:
        self.is_signalled = False
        self.earlier_handlers: dict[int, Any] = {}
        self._reduction: _Reduction | None = None

    def listen(self) -> None:
        """Take the signals, and again if a handler has been set since. That one still runs."""
        if threading.current_thread() is not threading.main_thread():
            if self.earlier_handlers:
                return
            raise StateError(
                "stop_requested() was first called on another thread, but only the main thread can "
                "take signals. Call it there once, on every rank, before the loop starts."
            )
        if not self.earlier_handlers:
            os.register_at_fork(after_in_child=self._reset)
            atexit.register(self._finish)
        for number in STOP_SIGNALS:
            handler = signal.getsignal(number)
            if not (isinstance(handler, partial) and handler.func == self._on_signal):
                self.earlier_handlers.setdefault(number, handler)
                signal.signal(number, partial(self._on_signal, handler))

    def is_agreed(self) -> bool:
        """Whether any rank had been signalled by its last call."""
        peers = _all_ranks()
        with peers.step_call("stop_requested()"):
            if self._reduction is not None and self._reduction.result():
                return True
            self._reduction = _start_reduction(self.is_signalled, peers)
        return False

    def _on_signal(self, earlier: object, number: int, frame: FrameType | None) -> None:
        if not self.is_signalled:
            sys.stdout = _BrokenPipeGuard(sys.stdout)
            sys.stderr = _BrokenPipeGuard(sys.stderr)
        self.is_signalled = True
        if callable(earlier):
            earlier(number, frame)

    def _finish(self) -> None:
        """Let the last reduction end. Gloo's thread would abort the process after Python's end."""
        if self._reduction is not None and isinstance(self._reduction.arrival, dist.Work):
            with suppress(RuntimeError):
                self._reduction.arrival.wait(_PATIENCE_AT_EXIT)

    def _reset(self) -> None:
        """Give a forked process its earlier handlers, or `terminate()` could not end it."""
        for number, handler in self.earlier_handlers.items():
            signal.signal(number, handler or signal.SIG_DFL)  # None stands for one set from C
        self.is_signalled, self.earlier_handlers, self._reduction = False, {}, None


_request = _StopRequest()


def _all_ranks() -> Peers:
    """The world, over the current context's groups if it can: NCCL has connected those anyway."""
    peers = peers_of(current())
    return peers if peers.scope and peers.size == dist.get_world_size() else Peers.of(world_group())


def _start_reduction(is_signalled: bool, peers: Peers) -> _Reduction:
    device = collective_device(world_group())
    flag = torch.full((), is_signalled, dtype=torch.int32, device=device)
    if device.type == "cuda":
        flag = peers.all_reduce(flag, dist.ReduceOp.MAX).to("cpu", non_blocking=True)
        return _Reduction(flag, torch.cuda.current_stream(device).record_event())
    return _Reduction(flag, dist.all_reduce(flag, dist.ReduceOp.MAX, async_op=True))


class _BrokenPipeGuard:
    """A stream that ignores a broken pipe, since the signal for `train | tee` also ends `tee`."""

    def __init__(self, stream: TextIO) -> None:
        self._stream = stream

    def write(self, text: str) -> int:
        with suppress(BrokenPipeError):
            self._stream.write(text)
        return len(text)

    def flush(self) -> None:
        with suppress(BrokenPipeError):
            self._stream.flush()

    def __getattr__(self, name: str) -> object:
        return getattr(self._stream, name)
