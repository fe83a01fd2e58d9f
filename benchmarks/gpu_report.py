"""Run the GPU tests and the GPU benchmark within eight and a half minutes, and write a report.

It needs torch, Triton, numpy and pytest, and neither an installation nor a network. A part that
runs out of time is stopped, and the report keeps what it had printed. The report is written anew
after each part, in case the whole command is killed.
"""

import argparse
import os
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor, as_completed
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from . import WRONG

_ROOT = Path(__file__).parent.parent
# Seconds from the start by which each part must end. What one leaves over goes to the next.
_TESTS_END = 250
_LONE_TESTS_END = 300
_BENCHMARK_END = 505
_LAST_PART = "Benchmark"
_MOST_PROCESSES = 8
# They measure or fill a GPU's memory.
_LONE_TESTS = ("tests/cluster/", "tests/kernels/test_large.py")
_PYTEST = ("-m", "pytest", "-m", "gpu", "-q", "-p", "no:cacheprovider")
_REHEARSAL = (
    "from benchmarks import gpu, harness; harness.print_table(gpu.run('cpu', 32, 64, 'triton'))"
)


class Part(NamedTuple):
    title: str
    output: str
    errors: str
    status: int | None  # None if it ran out of time

    @property
    def verdict(self) -> str:
        if self.status is None:
            return "ran out of time"
        return "passed" if self.status == 0 and WRONG not in self.output else "FAILED"


def main() -> int:
    started = time.monotonic()
    import torch  # only now, since on a new machine that takes a good part of a minute

    parser = argparse.ArgumentParser(prog="./run gpu", description=__doc__)
    parser.add_argument(
        "--report", type=Path, default=Path("gpu-report.md"), metavar="FILE", help="(%(default)s)"
    )
    parser.add_argument(
        "--rehearse", action="store_true", help="without a GPU: skip its tests, and use tiny sizes"
    )
    flags = parser.parse_args()
    if not (torch.cuda.is_available() or flags.rehearse):
        parser.error(
            "torch sees no CUDA device. Run this on a machine with one, or try it here with "
            "--rehearse."
        )
    try:
        flags.report.touch()
    except OSError as error:
        parser.error(
            f"--report {flags.report} cannot be written: {error.strerror}. Choose another path."
        )
    if flags.rehearse:
        os.environ.update(TRITON_INTERPRET="1", CUDA_VISIBLE_DEVICES="")

    machine = _machine(flags.rehearse)
    parts = []
    for part in _parts(started, flags.rehearse):
        parts.append(part)
        flags.report.write_text(_report(machine, parts, time.monotonic() - started))
        print(f"{part.title}: {part.verdict}", flush=True)
    print(f"\n{parts[-1].output}\nThe report is in {flags.report}.")
    return 0 if all(part.verdict == "passed" for part in parts) else 1


def _parts(started: float, is_rehearsal: bool) -> Iterator[Part]:
    """Each as soon as it has ended."""
    yield from _tests(started)
    benchmark = ["-c", _REHEARSAL] if is_rehearsal else ["-m", "benchmarks", "kernels", "gpu"]
    yield _run(_LAST_PART, benchmark, started + _BENCHMARK_END)


def _tests(started: float) -> Iterator[Part]:
    """Most of the time goes into compiling kernels, so several processes share the tests."""
    listing = _run("Finding the tests", [*_PYTEST, "--collect-only"], started + _TESTS_END)
    if listing.verdict != "passed":
        yield listing
        return
    tests = [line for line in listing.output.splitlines() if "::" in line]
    lone = [test for test in tests if test.startswith(_LONE_TESTS)]
    others = [test for test in tests if test not in lone]
    processes = max(1, min(_MOST_PROCESSES, (os.cpu_count() or 1) // 2))

    def run_share(index: int) -> Part:
        share = others[index::processes]
        return _run(
            f"Tests, share {index + 1} of {processes}",
            [*_PYTEST, "--tb=short", *share],
            started + _TESTS_END,
        )

    with ThreadPoolExecutor(processes) as threads:
        shares = [threads.submit(run_share, index) for index in range(processes)]
        yield from (share.result() for share in as_completed(shares))
    yield _run("Tests that run alone", [*_PYTEST, "--tb=short", *lone], started + _LONE_TESTS_END)


def _run(title: str, arguments: list[str], deadline: float) -> Part:
    command = [sys.executable, "-u", *arguments]
    # Not pipes, which a process that has left the session could hold open past the deadline.
    with (
        tempfile.TemporaryFile("w+", errors="replace") as output,
        tempfile.TemporaryFile("w+", errors="replace") as errors,
        subprocess.Popen(
            command, cwd=_ROOT, stdout=output, stderr=errors, start_new_session=True
        ) as process,
    ):
        status = None
        try:
            with suppress(subprocess.TimeoutExpired):
                status = process.wait(max(0, deadline - time.monotonic()))
        finally:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)  # its ranks and compilers too
        output.seek(0)
        errors.seek(0)
        return Part(title, output.read(), errors.read(), status)


def _machine(is_rehearsal: bool) -> str:
    import torch
    import triton

    device = "No GPU: a rehearsal, whose times mean nothing"
    if not is_rehearsal:
        device = f"{torch.cuda.device_count()} x {torch.cuda.get_device_name()}"
    python = sys.version.split()[0]
    return f"{device}. torch {torch.__version__}, Triton {triton.__version__}, Python {python}."


def _report(machine: str, parts: list[Part], seconds: float) -> str:
    progress = "It took" if parts[-1].title == _LAST_PART else "It is unfinished, as of"
    sections = ["# GPU report", f"{machine} {progress} {seconds:.0f} s."]
    for part in parts:
        is_table = part.output.startswith("|")
        sections += [
            f"## {part.title}: {part.verdict}",
            part.output.strip() if is_table else _quoted(part.output),
        ]
        if part.errors.strip():
            sections.append(_quoted(part.errors))
    return "\n\n".join(sections) + "\n"


def _quoted(text: str) -> str:
    return f"```\n{text.strip()}\n```"


if __name__ == "__main__":
    sys.exit(main())
