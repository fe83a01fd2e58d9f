"""The library's watchdog as the commands use it, and their handling of Ctrl-C and SIGTERM."""

import os
import signal
import socket
import sys
import threading
import traceback
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from multiprocessing.connection import Connection

from parallel_state import ArgumentError, LaunchInfo, ParallelStateError
from parallel_state._preemption import STOP_SIGNALS, is_listening_for_stop
from parallel_state._watchdog import HangReport, RankFailure, RankMonitor, exit_now

from ._processes import RankFailed


class JobMonitor(RankMonitor):
    """One rank's watchdog. Every failure ends the job, with the status that the manual gives.

    Args:
        parent: The pipe to the command, if that has started this rank. The command then ends the
            ranks, and reports a death itself, since it can name the signal.
    """

    KINDS_WITH_DETAILS = ("silent", "stalled")  # a death or a traceback says enough
    SHARED_ERROR_SECONDS = None

    def __init__(
        self, launch: LaunchInfo, timeout_seconds: float, parent: Connection | None = None
    ) -> None:
        # Shorter than a collective's own timeout, which cannot name the rank.
        super().__init__(0.75 * timeout_seconds, rank=launch.rank)
        self._parent = parent
        # Each torchrun has a log of its own. Under the other launchers all ranks write to one.
        self._prints_for_node = launch.launcher == "torchrun" and launch.local_rank == 0

    def run(self, work: Callable[[], int], address: str | None) -> int:
        """Run `work`, and return the highest status of all ranks. If one fails, the job ends."""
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

    def print_report(self, report: HangReport) -> None:
        if self._parent is not None and report.kind == "died":
            return
        lines = [report.headline and f"parallel-state: {_headline(report)}", report.details]
        with suppress(OSError):  # the job must end even if nobody reads its output
            show_cursor()
            os.write(2, "".join(f"{line}\n" for line in lines if line).encode(errors="replace"))

    def receive_report(self, report: HangReport) -> None:
        if self._prints_for_node:
            self.print_report(report)

    def should_report_alone(self) -> bool:
        return self._prints_for_node or self.rank <= 1  # rank 1 reports a lost rank 0

    def end(self, report: HangReport) -> None:
        if self._parent is None:
            exit_now(report.exit_status)
        # Another rank might have the job killed before the report is printed.
        if report.kind != "died" and self.should_report_alone():
            self._parent.send(report.exit_status)
        threading.Event().wait()


def explain(who: str, error: BaseException) -> ParallelStateError:
    """The error to show the user in place of `error`, which the rank named by `who` raised."""
    if isinstance(error, ArgumentError):
        return ArgumentError(str(error))
    is_expected = isinstance(error, ParallelStateError | OSError)
    detail = str(error) if is_expected else "".join(traceback.format_exception(error)).rstrip()
    return RankFailed(f"{who} failed, so the others were stopped: {detail}")


def show_cursor() -> None:
    """Show the terminal's cursor, which a progress bar that was killed leaves hidden."""
    if sys.stdout.isatty():
        os.write(1, b"\x1b[?25h")


def _headline(report: HangReport) -> str:
    if report.kind == "stopped":
        return report.headline
    if report.kind in ("died", "silent"):
        return f"error: {report.headline}; the others were stopped."
    return f"error: {report.headline}"


@contextmanager
def stopping_on_signals(monitor: RankMonitor) -> Iterator[None]:
    """Have Ctrl-C and SIGTERM end the whole job, even while the main thread is in a collective."""

    def listen() -> None:
        while number := reader.recv(1):
            if number[0] == signal.SIGINT:
                monitor.stop(
                    HangReport("stopped", "interrupted; every rank has been stopped.", "", 130)
                )
            elif number[0] in STOP_SIGNALS and not is_listening_for_stop():
                name = signal.Signals(number[0]).name
                cause = f"was sent {name}, by a user, the launcher or the scheduler"
                headline = f"error: {monitor.name} {cause}; the others were stopped."
                monitor.stop(HangReport("stopped", headline, exit_status=143))

    with ExitStack() as stack:
        reader, writer = map(stack.enter_context, socket.socketpair())
        thread = threading.Thread(target=listen, name="signals", daemon=True)
        thread.start()
        stack.callback(thread.join)
        stack.callback(writer.close)
        # Python runs handlers only in the main thread, but it writes each signal's number here at
        # once.
        writer.setblocking(False)
        stack.callback(signal.set_wakeup_fd, signal.set_wakeup_fd(writer.fileno()))
        for number in (signal.SIGINT, *STOP_SIGNALS):
            stack.callback(signal.signal, number, signal.signal(number, lambda *_: None))
        yield
