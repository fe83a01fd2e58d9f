"""The GPU report keeps what it has when time runs out."""

import sys
import time

import pytest

from benchmarks import gpu_report


def test_a_command_that_is_stopped_in_the_benchmark_leaves_the_tests_results(tmp_path, monkeypatch):
    pytest.importorskip("triton")

    def run(title, arguments, deadline):
        if title == "Benchmark":
            raise KeyboardInterrupt
        return gpu_report.Part(title, "tests/a.py::test", "", 0)

    report = tmp_path / "report.md"
    monkeypatch.setattr(gpu_report, "_run", run)
    monkeypatch.setattr(gpu_report.os, "environ", dict(gpu_report.os.environ))
    monkeypatch.setattr(sys, "argv", ["gpu", "--rehearse", "--report", str(report)])
    with pytest.raises(KeyboardInterrupt):
        gpu_report.main()
    assert "unfinished" in report.read_text() and "run alone: passed" in report.read_text()


def test_a_part_is_stopped_at_its_deadline():
    part = gpu_report._run("Part", ["-c", "import time; time.sleep(600)"], time.monotonic())
    assert part.verdict == "ran out of time"
