"""The library's watchdog, as the commands use it: one message for a bad end, whatever the cause."""

import os
import signal
import socket
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import Any, TextIO

from parallel_state import ArgumentError, LaunchInfo
from parallel_state._watchdog import HangReport, RankFailure, RankMonitor, exit_now

from ._failure import explain, show_cursor

# The second is the one that Open MPI passes on without killing the ranks a second later.
_STOP_SIGNALS = (signal.SIGTERM, signal.SIGUSR1)


class CommandWatch(RankMonitor):
    """Every failure ends the job, and gives the status that the command documents."""

    DETAILED = ("silent", "stalled")  # a death or a traceback says enough
    SPARES_SECONDS = None

    def __init__(self, launch: LaunchInfo, timeout_seconds: float) -> None:
        # Shorter than a collective's own timeout, which cannot name the rank.
        super().__init__(0.75 * timeout_seconds, rank=launch.rank)
        # Each torchrun has a log of its own. Under the other launchers all ranks write to one.
        self._heads_a_log = launch.launcher == "torchrun" and launch.local_rank == 0

    def run(self, work: Callable[[], int], address: str | None) -> int:
        """The highest status of all ranks' `work`. If one fails, this process ends instead."""
        with self.connected(address):
            try:
                status = work()
                sys.stdout.flush()
            except Exception as error:
                return self.leave(1, error=error)
            return self.leave(status)

    def describe(self, error: BaseException) -> RankFailure:
        explained = explain(self.name, error)
        status = 2 if isinstance(explained, ArgumentError) else 1
        return super().describe(error)._replace(text=str(explained), exit_status=status)

    def say(self, report: HangReport) -> None:
        show_cursor()
        lines = [report.headline and f"parallel-state: {message_of(report)}", report.details]
        os.write(2, "".join(f"{line}\n" for line in lines if line).encode(errors="replace"))

    def hear(self, report: HangReport) -> None:
        if self._heads_a_log:
            self.say(report)

    def speaks_alone(self) -> bool:
        return self._heads_a_log or self.rank <= 1  # rank 1 speaks for a lost rank 0

    def end(self, report: HangReport) -> None:
        exit_now(report.exit_status)


def message_of(report: HangReport) -> str:
    if report.trouble == "stopped":
        return report.headline
    if report.trouble in ("died", "silent"):
        return f"error: {report.headline}; the others were stopped."
    return f"error: {report.headline}"


class _Forgiving:
    """A stream whose reader may be gone: the signal for `train | tee` ends both."""

    def __init__(self, stream: TextIO) -> None:
        self._stream = stream

    def write(self, text: str) -> int:
        with suppress(BrokenPipeError):
            self._stream.write(text)
        return len(text)

    def flush(self) -> None:
        with suppress(BrokenPipeError):
            self._stream.flush()

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)


class SigtermNote:
    """In its block, SIGTERM and SIGUSR1 only set `has_come`, and the command stops when ready."""

    has_come = False

    def __call__(self, *_: object) -> None:
        if not self.has_come:
            sys.stdout = _Forgiving(sys.stdout)
            sys.stderr = _Forgiving(sys.stderr)
        self.has_come = True

    def __enter__(self) -> "SigtermNote":
        self._before = {number: signal.signal(number, self) for number in _STOP_SIGNALS}
        return self

    def __exit__(self, *_: object) -> None:
        # Launchers repeat the signal, which must not cut short the end that it asked for.
        if not self.has_come:
            for number, handler in self._before.items():
                signal.signal(number, handler)

    @classmethod
    def is_in_place(cls) -> bool:
        return isinstance(signal.getsignal(signal.SIGTERM), cls)


@contextmanager
def stopping_on_signals(watch: RankMonitor) -> Iterator[None]:
    """Have Ctrl-C and SIGTERM end the whole job, even while the main thread is in a collective."""

    def listen() -> None:
        while number := bell.recv(1):
            if number[0] == signal.SIGINT:
                watch.stop(
                    HangReport("stopped", "interrupted; every rank has been stopped.", "", 130)
                )
            elif number[0] in _STOP_SIGNALS and not SigtermNote.is_in_place():
                name = signal.Signals(number[0]).name
                cause = f"was sent {name}, by a user, the launcher or the scheduler"
                headline = f"error: {watch.name} {cause}; the others were stopped."
                watch.stop(HangReport("stopped", headline, exit_status=143))

    with ExitStack() as stack:
        bell, ringer = map(stack.enter_context, socket.socketpair())
        thread = threading.Thread(target=listen, name="signals", daemon=True)
        thread.start()
        stack.callback(thread.join)
        stack.callback(ringer.close)
        # Python runs handlers only in the main thread, but it writes each signal's number here at
        # once.
        ringer.setblocking(False)
        stack.callback(signal.set_wakeup_fd, signal.set_wakeup_fd(ringer.fileno()))
        for number in (signal.SIGINT, *_STOP_SIGNALS):
            stack.callback(signal.signal, number, signal.signal(number, lambda *_: None))
        yield
