"""Run the GPU tests and the GPU benchmark within ten minutes, and write a report.

It needs torch, Triton, numpy and pytest, and neither an installation nor a network. A part that
runs out of time is stopped, and the report keeps what it had printed.
"""

import argparse
import os
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import torch

from .gpu import WRONG

_ROOT = Path(__file__).parent.parent
# Seconds from the start by which each part must end. What one leaves over goes to the next.
_TESTS_END = 270
_LONE_TESTS_END = 330
_BENCHMARK_END = 570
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

    started = time.monotonic()
    parts = _tests(started)
    benchmark = ["-c", _REHEARSAL] if flags.rehearse else ["-m", "benchmarks", "gpu"]
    parts.append(_run("Benchmark", benchmark, started + _BENCHMARK_END))
    flags.report.write_text(_report(parts, time.monotonic() - started, flags.rehearse))
    print(f"\n{parts[-1].output}\nThe report is in {flags.report}.")
    return 0 if all(part.verdict == "passed" for part in parts) else 1


def _tests(started: float) -> list[Part]:
    """Most of the time goes into compiling kernels, so several processes share the tests."""
    listing = _run("Finding the tests", [*_PYTEST, "--collect-only"], started + _TESTS_END)
    if listing.verdict != "passed":
        return [listing]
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
        parts = list(threads.map(run_share, range(processes)))
    return [
        *parts,
        _run("Tests that run alone", [*_PYTEST, "--tb=short", *lone], started + _LONE_TESTS_END),
    ]


def _run(title: str, arguments: list[str], deadline: float) -> Part:
    command = [sys.executable, "-u", *arguments]
    pipe = subprocess.PIPE
    with subprocess.Popen(
        command, cwd=_ROOT, stdout=pipe, stderr=pipe, text=True, start_new_session=True
    ) as process:
        status = None
        try:
            with suppress(subprocess.TimeoutExpired):
                process.communicate(timeout=max(0, deadline - time.monotonic()))
                status = process.returncode
        finally:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)  # its ranks and compilers too
        output, errors = process.communicate()
    part = Part(title, output, errors, status)
    print(f"{title}: {part.verdict}", flush=True)
    return part


def _report(parts: list[Part], seconds: float, is_rehearsal: bool) -> str:
    import triton

    device = "No GPU: a rehearsal, whose times mean nothing"
    if not is_rehearsal:
        device = f"{torch.cuda.device_count()} x {torch.cuda.get_device_name()}"
    versions = (
        f"torch {torch.__version__}, Triton {triton.__version__}, Python {sys.version.split()[0]}"
    )
    sections = ["# GPU report", f"{device}. {versions}. It took {seconds:.0f} s."]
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
