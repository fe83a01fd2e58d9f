"""The GPU benchmark cannot be tried where most changes are made, so its CPU-reachable part runs here."""

from benchmarks import gpu


def test_the_gpu_benchmark_reports_each_model_against_bf16():
    rows = list(gpu.run("cpu", 16, 32))
    assert [(row.work.split(",")[0], row.target) for row in rows] == [("FP8 linear", 1.4)] * 2 + [
        ("FP8 block", None)
    ] * 2
    assert all(row.peer.startswith("bf16") for row in rows)
