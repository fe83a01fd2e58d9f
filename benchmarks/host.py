"""The host's time for a layer's two passes, beside Transformer Engine's and plain torch's.

It runs on the null GPU, so it needs torch's build for CUDA, and no GPU. Without Transformer Engine
its columns are empty.
"""

import json
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path

from scripts._dry_run.build import build, environment

from .harness import duration

_ROOT = Path(__file__).parents[1]
_RECIPES = {
    "h100": ("bf16", "DelayedScaling", "Float8CurrentScaling", "Float8BlockScaling"),
    "b200": ("MXFP8BlockScaling",),
}
_TARGETS = {"triton": 1.0, "te": 1.2}  # the most of TE's time that each back end may take


def measure() -> Iterator[tuple[str, str, dict[str, float]]]:
    """Each layer and recipe, with each contender's seconds."""
    variables = environment(build(), is_simulated=True)
    for gpu, recipes in _RECIPES.items():
        # Not under `dry-run`, whose bookkeeping after each backward pass would level the ratios.
        command = sys.executable, "-m", "benchmarks.jobs.host_time", gpu, *recipes
        yield from json.loads(subprocess.check_output(command, env=variables, cwd=_ROOT))


def _cell(seconds: dict[str, float], name: str) -> str:
    if name not in seconds:
        return ""
    if name not in _TARGETS or "TE" not in seconds:
        return duration(seconds[name])
    share = seconds[name] / seconds["TE"]
    verdict = "" if share <= _TARGETS[name] else ", **missed**"
    return f"{duration(seconds[name])} ({share:.2f}{verdict})"


def show() -> None:
    print("| Layer | Recipe | Plain torch | TE | Ours on Triton | Ours on TE's kernels |")
    print("|---|---|---|---|---|---|")
    for kind, recipe, seconds in sorted(measure(), key=lambda row: len(row[0])):
        cells = [_cell(seconds, name) for name in ("torch", "TE", "triton", "te")]
        print(f"| `{kind}` | {recipe} | {' | '.join(cells)} |")
