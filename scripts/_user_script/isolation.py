"""A run of the script in a process tree of its own, which leaves nothing behind."""

import os
import signal
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from multiprocessing.connection import Connection, wait
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

from parallel_state import ParallelStateError

from .._processes import ChildDied, RankFailed, child_processes
from . import sandbox

_T = TypeVar("_T")
_SECONDS_TO_END = 5.0
# The sandbox has no network, for which a tracker would wait. Without a sandbox, it would report.
_NO_TRACKERS = {
    "WANDB_MODE": "disabled",
    "SWANLAB_MODE": "disabled",
    "COMET_START_ONLINE": "0",
    "CLEARML_OFFLINE_MODE": "1",
    "NEPTUNE_MODE": "debug",
}


class _LastMessage(NamedTuple):
    value: Any


def run_isolated(
    work: Callable[[Connection], _T],
    *,
    writable: Path | None,
    is_silent: bool,
    on_message: Callable[[Any], None] = lambda _: None,
) -> _T:
    """Call `work`, which forks the ranks, in a supervisor process. Returns its result.

    Args:
        work: It gets a pipe, whose messages go to `on_message`.
        writable: The one folder that the sandbox may change. With None there is no sandbox.
        is_silent: Nothing that the processes print is shown.

    Raises:
        RankFailed: The supervisor has died. Any other error of ours is that of `work`.
    """
    prepare = partial(_isolate, writable, is_silent)
    with child_processes([0], lambda _, parent: _LastMessage(work(parent)), prepare) as (
        supervisor,
    ):
        try:
            while not isinstance(message := supervisor.receive(), _LastMessage):
                if isinstance(message, ParallelStateError):
                    raise message
                on_message(message)
        except ChildDied as cause:
            raise RankFailed(f"The script's supervisor {cause}.") from None
        finally:
            supervisor.process.terminate()  # it ends its ranks, and waits for them
            wait([supervisor.connection], _SECONDS_TO_END)
            with suppress(ProcessLookupError):  # and these are the script's own children
                os.killpg(supervisor.process.pid or 0, signal.SIGKILL)
    return message.value


def _isolate(writable: Path | None, is_silent: bool) -> None:
    os.setsid()  # a session can be killed as one
    os.environ.update(_NO_TRACKERS, GLOO_SOCKET_IFNAME="lo", NCCL_SOCKET_IFNAME="lo")
    os.environ.pop("MLFLOW_TRACKING_URI", None)  # it then keeps to local files
    if writable is not None:
        sandbox.enter(writable)
        os.environ["HF_HUB_OFFLINE"] = "1"  # so that it goes to its cache without trying again
    if is_silent:
        for descriptor in (1, 2):
            os.dup2(os.open(os.devnull, os.O_WRONLY), descriptor)
