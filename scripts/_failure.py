"""The one message that a failed job leaves, whoever started its ranks."""

import multiprocessing
import os
import signal
import sys
import traceback
from multiprocessing.process import BaseProcess

from parallel_state import ArgumentError, ParallelStateError


class RankFailed(ParallelStateError):
    """A rank died or raised."""


def explain(who: str, error: BaseException) -> ParallelStateError:
    """What to tell the user of `error`, which the rank described by `who` raised."""
    if isinstance(error, ArgumentError):
        return ArgumentError(str(error))
    is_expected = isinstance(error, ParallelStateError | OSError)
    detail = str(error) if is_expected else "".join(traceback.format_exception(error)).rstrip()
    return RankFailed(f"{who} failed, so the others were stopped: {detail}")


def cause_of_death(process: BaseProcess) -> str:
    """The rest of a sentence about a rank that has gone without a word."""
    process.join(5)
    code = process.exitcode or 0
    if code >= 0:
        return f"exited with status {code} before it had finished"
    hint = " (by a user, or for lack of memory)" if code == -signal.SIGKILL else ""
    return f"was killed by {signal.Signals(-code).name}{hint}"


def die_with_parent() -> None:
    """For a thread of a rank, so that none outlives a parent that is killed."""
    if parent := multiprocessing.parent_process():
        parent.join()
        os._exit(1)


def show_cursor() -> None:
    """A progress bar that was killed leaves the cursor hidden."""
    if sys.stdout.isatty():
        os.write(1, b"\x1b[?25h")
