"""Every kernel compiles for each generation of GPU, and well. Compiling needs no GPU."""

import ast
import json
import re
import sys
from pathlib import Path

import pytest
import torch

import layers
from tests.cli.commands import run

# They write one number for each row.
REDUCTIONS = ("_statistics", "_backward_means", "_sums")


def launched_kernels():
    """The functions in the source that ask which program they are, except the kernels' helpers."""
    folder = Path(layers.__file__).parent / "_backends/triton/kernels"
    functions = [node for path in folder.glob("*.py") for node in ast.parse(path.read_text()).body]
    return {
        node.name
        for node in functions
        if isinstance(node, ast.FunctionDef)
        and re.search(r"= (own_tile|\(?tl\.program_id)\(", ast.unparse(node))
    } - {"own_tile", "_tensor_scale"}


@pytest.mark.slow
@pytest.mark.skipif(
    torch.cuda.is_available(), reason="its stand-in for the driver would meet the real one"
)
@pytest.mark.parametrize("capability", [89, 90, 100])
def test_kernels_compile_without_spills_and_with_wide_accesses(capability, request):
    command = [sys.executable, "-m", "tests.kernels.compile_ahead"]
    shown = run(capability, command=command, cwd=request.config.rootpath, timeout=600).stdout
    reports = [json.loads(line) for line in shown.splitlines()]
    assert {report["kernel"] for report in reports} == launched_kernels()
    for report in reports:
        # Two tiles of 128 x 128 spill a little, which is quicker than computing them in turn.
        is_largest = report["kernel"] == "_gated_backward" and "128)," in report["variant"]
        assert report["launches"] == 1 and report["spilled"] <= 256 * is_largest, report
        # Narrow accesses are for scales and for each row's statistics, and move a small share of
        # the bytes.
        loads = report["loads"]
        if report["kernel"] == "_sum_slots":  # a slot's row number is one load for all threads
            loads = [width for width in loads if width != 64]
        for widths in (loads, () if report["kernel"] in REDUCTIONS else report["stores"]):
            assert sum(width for width in widths if width >= 128) >= 0.6 * sum(widths), report
            assert 16 not in widths, report
        assert 128 in report["loads"], report
        assert report["converts"] == (report["casts"] and capability >= 90), report
        assert not report["reuses_pairs"], report
