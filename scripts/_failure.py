"""The one message that a failed job leaves, whoever started its ranks."""

import os
import sys
import traceback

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


def show_cursor() -> None:
    """A progress bar that was killed leaves the cursor hidden."""
    if sys.stdout.isatty():
        os.write(1, b"\x1b[?25h")
