"""As much of the GPU's benchmark and report as a CPU can reach."""

import sys

import pytest
import torch

from benchmarks import gpu
from layers._backends.native import Backend
from tests.cli.commands import ENVIRONMENT, run

# All that the tests and the product can import, beyond torch, Triton, numpy and pytest.
ABSENT = """
    cloudpickle deepspeed einops hypothesis matplotlib megatron ml_dtypes mpi4py
    parallel_state_cli rich safetensors torchao transformers xdist yaml
"""


def test_the_gpu_benchmark_reports_each_model_against_bf16():
    rows = list(gpu.run("cpu", 16, 32))
    targets = {
        row.work.replace("16 x 32 x 64", "").replace("16 x 16", ""): row.target for row in rows
    }
    assert targets["Linear, : current, torch"] == targets["Linear, : delayed, torch"] == 1.4
    assert targets["Block, : current, torch"] is None and len(rows) == 8
    assert all(row.peer.startswith("bf16") and row.ratio for row in rows)


def test_a_wrong_result_is_not_timed(monkeypatch):
    real = Backend.weight_gradient

    def wrong_in_fp8(self, grad, x, dtype):
        return real(self, grad, x, dtype) * (1 if torch.is_tensor(x) else 1.5)

    monkeypatch.setattr(Backend, "weight_gradient", wrong_in_fp8)
    for row in gpu.run("cpu", 16, 32):
        is_bf16 = row.work.endswith("bf16, torch")
        assert (row.ours == gpu.WRONG) != is_bf16 and (
            is_bf16 or "weight: it differs from bf16" in row.peer
        )


@pytest.fixture
def environment(tmp_path):
    """That of a GPU image."""
    pytest.importorskip("triton")
    (tmp_path / "sitecustomize.py").write_text(
        f"import sys; sys.modules.update(dict.fromkeys({ABSENT.split()}))"
    )
    environment = {**ENVIRONMENT, "PYTHON": sys.executable, "PYTHONPATH": str(tmp_path)}
    return {**environment, "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}


@pytest.mark.slow
def test_the_gpu_tests_are_found_with_no_other_package(environment, request):
    arguments = ["-m", "pytest", "-m", "gpu", "--collect-only", "-q"]
    found = run(*arguments, command=[sys.executable], env=environment, cwd=request.config.rootpath)
    assert "test_bound_device.py::" in found.stdout


@pytest.mark.slow
def test_the_gpu_report_needs_no_other_package(tmp_path, environment, request):
    run(
        "gpu",
        "--rehearse",
        command=[request.config.rootpath / "run"],
        env=environment,
        cwd=tmp_path,
        timeout=580,
    )
    report = (tmp_path / "gpu-report.md").read_text()
    assert (
        "needs 1 CUDA device" in report and "| Linear, 32 x 64 x 128: delayed, triton |" in report
    )


def test_launches_and_bytes_meet_their_targets():
    pytest.importorskip("triton")
    from benchmarks import traffic

    lines = {line.work: line for line in traffic.lines()}
    assert [line.meets_target for line in lines.values() if line.target] == [True] * 4
    # By hand: each of three products moves all three matrices, at two bytes a value.
    values = 4096 * 8192 + 8192 * 16384 + 4096 * 16384
    assert lines["Linear, bf16"].traffic.gigabytes == pytest.approx(3 * 2 * values / 1e9)
    # A cast reads two bytes and writes two layouts. Each matrix is read twice in FP8, and written
    # once in bf16.
    assert lines["Linear, managed delayed"].traffic.gigabytes == pytest.approx(
        (4 + 2 + 2) * values / 1e9
    )
