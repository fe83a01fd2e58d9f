"""The process of a dry run, in which the stub is preloaded: it forks the ranks, and reports."""

import atexit
import faulthandler
import json
import multiprocessing
import os
import runpy
import shutil
import signal
import socket
import sys
import tempfile
import threading
import traceback
from collections import Counter
from contextlib import closing
from multiprocessing.connection import Connection
from multiprocessing.process import BaseProcess
from pathlib import Path

import torch

from .._failure import cause_of_death, die_with_parent
from .device import NullGpu
from .matcher import JobFailed, Matcher
from .options import GPUS_PER_HOST, Options
from .report import RankReport, Report


def main() -> int:
    options = Options(**json.loads(sys.argv[1]))
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        report = _run(options)
    except KeyboardInterrupt:
        print("parallel-state: interrupted; every rank has been stopped.", file=sys.stderr)
        return 130
    print(f"\n{report}")
    if options.json_descriptor is not None:
        with open(options.json_descriptor, "w") as file:
            json.dump(report.as_json(), file, indent=2)
            if os.path.isfile(options.json_descriptor):
                file.truncate()
    return 1 if report.problems else 0


def _run(options: Options) -> Report:
    gpu = NullGpu(options.values)
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    starter = multiprocessing.get_context("fork")  # so that the ranks share the imports
    processes: dict[Connection, tuple[int, BaseProcess]] = {}
    reports: list[RankReport] = []
    problems: list[str] = []
    # Not a `TemporaryDirectory`, which the first rank to end would delete.
    folder = Path(tempfile.mkdtemp(prefix="dry-run-"))
    with closing(Matcher(folder, options.ranks)) as matcher:
        try:
            for rank in options.ranks:
                reader, writer = starter.Pipe(duplex=False)
                arguments = gpu, options, rank, port, folder, writer
                process = starter.Process(target=_rank_main, args=arguments)
                process.start()
                processes[reader] = rank, process
                writer.close()
            running = list(processes)
            while running:
                for reader in matcher.wait(running):
                    running.remove(reader)
                    reports.append(_outcome(reader, *processes[reader]))
                    matcher.rank_has_ended(reports[-1].rank)
        except JobFailed as failure:
            problems = list(failure.args)
        finally:
            for _, started in processes.values():
                started.kill()
            for _, started in processes.values():
                started.join()
            shutil.rmtree(folder)
    return Report(options, problems, sorted(reports, key=lambda report: report.rank))


def _outcome(reader: Connection, rank: int, process: BaseProcess) -> RankReport:
    try:
        outcome = reader.recv()
    except EOFError:
        outcome = f"{cause_of_death(process)}."
    if isinstance(outcome, str):
        raise JobFailed(f"Rank {rank} {outcome}")
    return outcome


def _rank_main(
    gpu: NullGpu, options: Options, rank: int, port: int, folder: Path, parent: Connection
) -> None:
    """Sends a `RankReport`, or the rest of a sentence that says what has gone wrong."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the parent ends us, and speaks for all
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    threading.Thread(target=die_with_parent, daemon=True).start()
    os.register_at_fork(after_in_child=parent.close)  # its closing shows this process's death
    faulthandler.enable()
    for stream in (sys.stdout, sys.stderr):  # a rank may be ended at any time
        stream.reconfigure(line_buffering=True, write_through=False)  # type: ignore[union-attr]
    os.environ.update(_torchrun_variables(rank, options.world, port))
    gpu.join(folder, rank, options.world, frozenset(options.ranks))
    failure = _run_script(options)
    if failure is None:
        # As Python does when it exits, which this process never will.
        threading._shutdown()  # type: ignore[attr-defined]
        atexit._run_exitfuncs()
        gpu.finish()
    sys.stdout.flush()
    parent.send(failure or _report_of(gpu, rank))
    threading.Event().wait()  # until the parent ends us, so that no peer loses the store


def _torchrun_variables(rank: int, world: int, port: int) -> dict[str, str]:
    host, local_rank = divmod(rank, GPUS_PER_HOST)
    variables = {
        "RANK": rank,
        "WORLD_SIZE": world,
        "LOCAL_RANK": local_rank,
        "LOCAL_WORLD_SIZE": min(GPUS_PER_HOST, world - host * GPUS_PER_HOST),
        "GROUP_RANK": host,
        "MASTER_ADDR": "localhost",
        "MASTER_PORT": port,
    }
    return {name: str(value) for name, value in variables.items()}


def _run_script(options: Options) -> str | None:
    target = options.command[0]
    sys.argv = list(options.command)
    try:
        if options.is_module:
            sys.path.insert(0, os.getcwd())
            runpy.run_module(target, run_name="__main__", alter_sys=True)
        else:
            sys.path.insert(0, os.path.dirname(os.path.realpath(target)))
            runpy.run_path(target, run_name="__main__")
    except SystemExit as stop:
        return f"exited with {stop.code!r}." if stop.code else None
    except BaseException as error:
        return f"failed:\n{_traceback_of(error)}"
    return None


def _traceback_of(error: BaseException) -> str:
    """From the script's first frame on."""
    trace = error.__traceback__
    while trace and trace.tb_frame.f_globals.get("__name__") != "__main__":
        trace = trace.tb_next
    return "".join(traceback.format_exception(type(error), error, trace)).rstrip()


def _report_of(gpu: NullGpu, rank: int) -> RankReport:
    devices = range(torch.cuda.device_count()) if torch.cuda.is_initialized() else ()
    waits: Counter[str] = Counter()
    for line, count in gpu.host_waits.items():
        waits[str(line)] += count
    return RankReport(
        rank,
        peak_allocated=max(map(torch.cuda.max_memory_allocated, devices), default=0),
        peak_reserved=max(map(torch.cuda.max_memory_reserved, devices), default=0),
        sent_bytes=gpu.sent_bytes,
        host_waits=dict(waits.most_common()),
    )
