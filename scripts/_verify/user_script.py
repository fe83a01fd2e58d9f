"""`verify SCRIPT`: comparing the script's run on several ranks with its run in one process.

Each run has a sandbox of its own, in which a supervisor forks the ranks. They leave their
recordings in a folder that all can write to.
"""

import importlib
import os
import random
import sys
import tempfile
import threading
import time
from collections import defaultdict
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from multiprocessing.connection import Connection, wait
from pathlib import Path
from typing import Any, Literal, NamedTuple, NoReturn

import numpy as np
import torch

import layers
from layers._checks.verify import Recorder, Recording, compare_runs, reference_of
from parallel_state import AgreementError, Layout, ParallelStateError
from parallel_state._validation import name_ranks

from .._processes import (
    Child,
    ChildDied,
    IdleTimer,
    RankFailed,
    child_processes,
    sigterm_as_interrupt,
    temporary_folder,
)
from .._user_script import Script, current_line, free_port, run_isolated, torchrun_variables

# "stopped" follows the last step to compare, and "asked" answers a request for the rank's line.
_Event = Literal["step", "failed", "ended", "stopped", "asked"]

_SEED = 0
_IDLE_SHARE = 0.05  # of the timeout; if no rank computes for so long, the script hangs
_LEAST_SECONDS = 5.0  # to wait for a rank that lags, or for its answer
_REFERENCE_ADVICE = (
    "\nIn this run no layout has model parallelism. If that is the cause, take the sizes from the "
    "accessors, and not from flags."
)


@dataclass(frozen=True)
class ScriptRun:
    """One run of the script.

    Attributes:
        timeout: The longest time without an optimiser step, in seconds.
        threads: Each rank's. Both runs have as many, since that decides the order of sums.
        is_reference: Every layout has only its replicas, of which there are `world`.
        reference: The files that the reference's ranks have left, if this run follows it.
        is_silent: The script's output is not shown.
    """

    script: Script
    world: int
    steps: int
    timeout: float
    tolerance: float | None
    allow_writes: bool
    threads: int = 1
    is_reference: bool = False
    reference: tuple[Path, ...] = ()
    is_silent: bool = False


class _RankMessage(NamedTuple):
    """A rank's message to its supervisor. Its recording is saved, except at "step" and "failed"."""

    event: _Event
    text: str = ""


def verify_script(run: ScriptRun, *, keep_dp: bool) -> int:
    """Print the result, and return the exit status."""
    for module in ("torch._dynamo", "torch.distributed.fsdp"):  # once, and not on each rank
        importlib.import_module(module)
    run = replace(run, threads=max(1, torch.get_num_threads() // run.world))
    on_gpus = torch.cuda.device_count() >= run.world
    if not on_gpus:
        os.environ["CUDA_VISIBLE_DEVICES"] = ""
    with sigterm_as_interrupt(), temporary_folder("verify-") as folder:
        try:
            result, status = _compare(run, folder, keep_dp, "GPU" if on_gpus else "CPU"), 0
        except (AgreementError, RankFailed) as finding:
            result, status = str(finding), 1
    print(f"\n{result}")
    return status


def _compare(run: ScriptRun, folder: Path, keep_dp: bool, device: str) -> str:
    replicas = 1
    if keep_dp:  # only the script knows how many there are
        trial = _load(_record(replace(run, steps=0, is_silent=True), folder))
        replicas = next((one.layout.dp for one in trial if one.layout), run.world)
    alone = replace(run, world=replicas, is_reference=True)

    print(f"== {run.script.target} {_describe(alone)} ({device})")
    files = _record(alone, folder)
    print(f"== {run.script.target} {_describe(run)} ({device})")
    recordings = _load(_record(replace(run, reference=files), folder))
    result = compare_runs(reference_of(_load(files), run.tolerance), recordings, run.tolerance)
    if replicas == run.world == 1:
        result += "\nBoth runs were one process. Raise --world."
    elif replicas == run.world:
        result += "\nBoth runs had this layout, so this shows only that its replicas agree."
    elif replicas > 1:
        result += "\nBoth runs had these replicas, so a fault of data parallelism would not show."
    return result


def _describe(run: ScriptRun) -> str:
    if run.world == 1:
        return "in one process"
    return f"on {run.world} {'replicas of one rank' if run.is_reference else 'ranks'}"


def _load(files: tuple[Path, ...]) -> list[Recording]:
    return [torch.load(file, weights_only=False, mmap=True) for file in files]


def _record(run: ScriptRun, folder: Path) -> tuple[Path, ...]:
    """Run the script, and return each rank's file."""
    own = Path(tempfile.mkdtemp(dir=folder))
    files = tuple(own / str(rank) for rank in range(run.world))
    writable = None if run.allow_writes else folder
    try:
        run_isolated(partial(_supervise, run, files), writable=writable, is_silent=run.is_silent)
    except RankFailed as failure:
        advice = _REFERENCE_ADVICE if run.is_reference else ""
        raise RankFailed(f"The script has failed {_describe(run)}.\n{failure}{advice}") from None
    return files


def _supervise(run: ScriptRun, files: tuple[Path, ...], _parent: Connection) -> None:
    """Start the ranks, and return once all have saved their recordings. Raises for a hang."""
    if not run.allow_writes:  # the usual cache is read-only
        os.environ["TRITON_CACHE_DIR"] = str(files[0].parents[1] / "triton")
    with child_processes(range(run.world), partial(_rank_main, run, files, free_port())) as ranks:
        running = {child.connection: child for child in ranks}
        events: dict[int, _Event] = {}
        start = last_step = time.monotonic()
        step_timeout = run.timeout
        idle = IdleTimer()
        while running:
            for connection in wait(list(running), 0.5):
                child = running[connection]  # type: ignore[index]
                message = _receive(child)
                last_step = time.monotonic()
                if message.event != "step":
                    events[child.rank] = message.event
                    del running[child.connection]
                if message.event == "stopped":
                    # A stage with no optimiser never stops, but waits for this rank.
                    step_timeout = max(_LEAST_SECONDS, last_step - start)
            now = time.monotonic()
            idle_seconds = min(idle.seconds(), now - last_step)
            is_idle = idle_seconds > max(_LEAST_SECONDS, _IDLE_SHARE * run.timeout)
            if running and (is_idle or now - last_step > step_timeout):
                places = _ask_where(list(running.values()))
                if "stopped" in events.values() and None not in places.values():
                    return  # the comparison finds any step that is missing
                raise RankFailed(_describe_hang(places, events, now - last_step, is_idle))


def _receive(child: Child) -> _RankMessage:
    try:
        message = child.receive()
    except ChildDied as cause:
        message = _RankMessage("failed", f"{cause}.")
    if isinstance(message, ParallelStateError):  # the reference leaves nothing to compare
        raise message
    if message.event == "failed":
        raise RankFailed(f"Rank {child.rank} {message.text}")
    return message


def _ask_where(children: list[Child]) -> dict[int, str | None]:
    """Have the ranks save their recordings. Returns each one's source line, or None if silent."""
    places: dict[int, str | None] = {child.rank: None for child in children}
    for child in children:
        with suppress(OSError):
            child.connection.send(None)
    for child in children:
        while places[child.rank] is None and child.connection.poll(4 * _LEAST_SECONDS):
            if (message := _receive(child)).event != "step":
                places[child.rank] = message.text
    return places


def _describe_hang(
    places: dict[int, str | None], events: dict[int, _Event], seconds: float, is_idle: bool
) -> str:
    states = defaultdict(list)
    for rank, place in places.items():
        states[f"at {place}" if place else "does not answer"].append(rank)
    for rank, event in events.items():
        states["at its end" if event == "ended" else "done with its steps"].append(rank)
    return "\n".join(
        [
            f"{'It hangs: there' if is_idle else 'There'} has been no optimiser step for "
            f"{seconds:.0f} s{', and no rank is computing' * is_idle}.",
            *(f"  {name_ranks(ranks)}: {state}" for state, ranks in states.items()),
            "If it is only slow, raise --timeout.",
        ]
    )


def _rank_main(
    run: ScriptRun, files: tuple[Path, ...], port: int, rank: int, parent: Connection
) -> NoReturn:
    lock = threading.Lock()  # the last message never releases it

    def on_step() -> None:
        with lock:
            parent.send(_RankMessage("step"))

    def leave(event: _Event, text: str = "") -> NoReturn:
        with lock:
            if event != "failed":
                torch.save(recorder.finish(has_ended=event == "ended"), files[rank])
            parent.send(_RankMessage(event, text))
            while True:  # until the supervisor ends us, so that no peer fails of our leaving
                threading.Event().wait()

    def answer() -> None:
        with suppress(EOFError, OSError):
            parent.recv()
            leave("asked", str(current_line()))

    # Not before the fork: torch would rebuild its thread pool at the first use, and abort if two
    # threads got there together.
    torch.set_num_threads(run.threads)
    os.environ.update(torchrun_variables(rank, run.world, port, ranks_per_host=run.world))
    reference = reference_of(_load(run.reference), run.tolerance) if run.reference else None
    recorder = Recorder(run.steps, reference, on_step, on_limit=partial(leave, "stopped"))
    recorder.install()
    owners: tuple[Any, ...] = layers, torch.nn.utils, torch.nn.utils.clip_grad
    for owner in owners:
        owner.clip_grad_norm_ = recorder.watching_clipping(owner.clip_grad_norm_)
    if run.is_reference:
        _keep_only_replicas(run.world)
    random.seed(_SEED)
    np.random.seed(_SEED)
    torch.manual_seed(_SEED)
    threading.Thread(target=answer, daemon=True).start()
    failure = run.script.run()
    sys.stderr.flush()
    leave("ended" if failure is None else "failed", failure or "")


def _keep_only_replicas(replicas: int) -> None:
    """Patch `Layout` to have only data parallelism, and give every context all ranks."""
    os.environ["PARALLEL_STATE_REPLICAS_ONLY"] = "1"
    build = Layout.__init__

    def build_replicas(layout: Layout, world_size: int, **_sizes: object) -> None:
        build(layout, min(world_size, replicas))

    Layout.__init__ = build_replicas  # type: ignore[method-assign,assignment]
