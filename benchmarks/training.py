"""The `train` command beside itself on one process, or without FP8.

Run it as `python -m benchmarks.training layouts` or `recipes`.
"""

import argparse
import json
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

LAYOUTS = (
    "--tp 2",
    "--tp 4 --sequence-parallel",
    "--cp 4",
    "--pp 4",
    "--dp 4 --micro-batch 1",
    "--pp 2 --vpp 2",
    "--tp 2 --sequence-parallel --cp 2",
    "--cp 2 --dp 2 --fsdp",
    "--cp 2 --pp 2 --recompute",
    "--tp 2 --pp 2 --dp 2",
    "--tp 2 --sequence-parallel --cp 2 --pp 2 --vpp 2",
    "--cp 2 --pp 2 --vpp 2 --dp 2",
)
_FP8_LAYOUTS = ("--tp 2 --pp 2 --dp 2", "--tp 2 --sequence-parallel --cp 2 --pp 2 --vpp 2")
_RECIPES = ("off", "delayed", "current", "block", "mxfp8")
_TAIL = 20


def _train(flags: str) -> list[dict[str, float]]:
    with tempfile.TemporaryDirectory() as folder:
        log = Path(folder, "log")
        command = [
            sys.executable,
            "-m",
            "parallel_state_cli",
            "train",
            *flags.split(),
            "--log-file",
            str(log),
        ]
        subprocess.run(command, check=True, stdout=subprocess.DEVNULL)
        return [json.loads(line) for line in log.read_text().splitlines()]


def _compare_layouts() -> None:
    print("| Layout | Largest loss gap | Largest relative gap in gradient norm |\n|---|---|---|")
    for recipe, layouts in (("", LAYOUTS), (" --fp8 delayed", _FP8_LAYOUTS)):
        alone = _train(f"--steps 20 --dropout 0.1{recipe}")
        for layout in layouts:
            pairs = list(
                zip(_train(f"--steps 20 --dropout 0.1{recipe} {layout}"), alone, strict=True)
            )
            loss = max(abs(found["loss"] - expected["loss"]) for found, expected in pairs)
            norm = max(
                abs(found["grad_norm"] / expected["grad_norm"] - 1) for found, expected in pairs
            )
            print(f"| `{layout}{recipe}` | {loss:.0e} | {norm:.0e} |", flush=True)


def _compare_recipes(picture: str) -> None:
    from matplotlib import rc_context
    from matplotlib.figure import Figure

    figure = Figure(figsize=(9, 3.4), layout="constrained")
    curves, gaps = figure.subplots(1, 2)
    means = {}
    print(f"| Recipe | Mean loss of the last {_TAIL} steps | Against no FP8 |\n|---|---|---|")
    for recipe in _RECIPES:
        losses = [row["loss"] for row in _train(f"--steps 300 --fp8 {recipe}")]
        ends = range(_TAIL, len(losses) + 1)
        means[recipe] = [statistics.mean(losses[end - _TAIL : end]) for end in ends]
        percent = [
            100 * (mean / base - 1) for mean, base in zip(means[recipe], means["off"], strict=True)
        ]
        print(f"| {recipe} | {means[recipe][-1]:.4f} | {percent[-1]:+.2f}% |", flush=True)
        curves.plot(range(1, len(losses) + 1), losses, label=recipe, linewidth=0.8)
        gaps.plot(ends, percent, linewidth=1.2)
    curves.set(xlabel="step", ylabel="loss")
    gaps.set(xlabel="step", ylabel=f"mean of {_TAIL} steps, % above no FP8")
    curves.legend(title="--fp8")
    with rc_context({"svg.fonttype": "none", "svg.hashsalt": "fixed"}):
        figure.savefig(picture, metadata={"Date": None})


if __name__ == "__main__":
    parser = argparse.ArgumentParser(prog="python -m benchmarks.training", description=__doc__)
    parser.add_argument("what", choices=("layouts", "recipes"))
    parser.add_argument("--svg", default="fp8-curves.svg", help="where `recipes` draws its curves")
    arguments = parser.parse_args()
    _compare_layouts() if arguments.what == "layouts" else _compare_recipes(arguments.svg)
