"""Saving in the background, and reporting its failure. A process has one such save at most."""

import atexit
import multiprocessing.util
import os
import sys
import threading
from collections.abc import Callable
from contextlib import nullcontext

from parallel_state._launch import fail_at_exit
from parallel_state._peers import StoreTransport


class PendingSave:
    """A save that runs in a thread, as `save_checkpoint(blocking=False)` returns it."""

    def __init__(
        self, work: Callable[[], object], _transport: StoreTransport | None = None
    ) -> None:
        self._work = work
        self._transport = _transport
        self._failure: Exception | None = None
        # An event, since Python takes a thread for finished once Ctrl-C has interrupted its `join`.
        self._ended = threading.Event()
        # Python waits for the thread before it exits, since it is no daemon.
        threading.Thread(target=self._run, name="save_checkpoint", daemon=False).start()
        _unreported.append(self)
        if multiprocessing.parent_process() is not None:  # a forked one runs no `atexit` function
            self._at_exit = multiprocessing.util.Finalize(None, _exit_child, exitpriority=-100)

    def done(self) -> bool:
        """Whether `wait` would end at once. Other ranks may learn of it a moment later."""
        return self._ended.is_set()

    def wait(self) -> None:
        """Return once the checkpoint is whole, or raise why it is not.

        Every rank gets the same answer, and need not ask at the same time.
        """
        with self._transport.awaited() if self._transport else nullcontext():
            self._ended.wait()
        if self in _unreported:
            _unreported.remove(self)
        if hasattr(self, "_at_exit"):
            self._at_exit.cancel()
        if self._failure is not None:
            raise self._failure

    def _run(self) -> None:
        try:
            self._work()
        except Exception as failure:
            # The frames of its tracebacks would keep the copy of the state alive.
            failure.__context__ = failure.__cause__ = None
            self._failure = failure.with_traceback(None)
        finally:
            del self._work  # so that the copy of the state goes with the thread
            self._ended.set()


_unreported: list[PendingSave] = []
os.register_at_fork(after_in_child=_unreported.clear)  # no thread there would end the save


def finish_pending_save() -> None:
    """Wait for the save in the background, and raise its failure, unless its `wait` has."""
    for save in _unreported[:]:
        save.wait()


def failure_of_pending_save() -> Exception | None:
    """Wait for the save in the background, and return its failure, unless `wait` has raised it."""
    try:
        finish_pending_save()
    except Exception as failure:
        return failure
    return None


def _report_failure() -> bool:
    """At exit, wait for the save and print its failure. Returns whether there was one."""
    for save in _unreported:
        if save._transport is not None:
            save._transport.is_process_exiting = True
    if failure := failure_of_pending_save():
        print(f"parallel-state: the last save in the background failed: {failure}", file=sys.stderr)
    return failure is not None


@atexit.register
def _exit() -> None:
    if _report_failure():
        fail_at_exit()


def _exit_child() -> None:
    error = sys.exc_info()[1]  # with which the process is ending, if any
    succeeds = error is None or (isinstance(error, SystemExit) and not error.code)
    if _report_failure() and succeeds:
        raise SystemExit(1)
