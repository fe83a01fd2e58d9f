"""`dry-run` beside published runs, `plan` beside `dry-run`, modelled steps, and its own cost.

It needs torch's build for CUDA, and no GPU.
"""

import json
import os
import shlex
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

GIB = 2**30
_JOBS = Path(__file__).with_name("jobs")
_COMMAND = sys.executable, "-m", "parallel_state_cli"


class PublishedRun(NamedTuple):
    """A run's figures, and the dry run of the same configuration."""

    name: str
    flags: str
    tokens_per_gpu: int  # in a step
    tokens_per_second: int  # for each GPU
    reserved_gib: float | None = None


_TORCHTITAN = "--memory 95 --ranks 0 plain_llama.py"
# From benchmarks/llama3_h100_202412_torchtitan.md in pytorch/torchtitan.
TORCHTITAN_RUNS = (
    PublishedRun("8B, 8 H100s", f"--world 8 {_TORCHTITAN}", 16_384, 5762, 82.4),
    PublishedRun("8B, 8 H100s, compiled", f"--world 8 {_TORCHTITAN} --compile", 16_384, 6667, 77.0),
    PublishedRun("8B, 128 H100s", f"--world 128 {_TORCHTITAN}", 16_384, 5605, 67.0),
    PublishedRun(
        "8B, 128 H100s, compiled", f"--world 128 {_TORCHTITAN} --compile", 16_384, 6514, 62.0
    ),
)
# From the 25.11 container in docs/performance-summary-archive.md of NVIDIA-NeMo/Megatron-Bridge.
_FP8_8B = "--world 8 --ranks 0 llama.py 8B --fp8 --microbatches 16"
MEGATRON_RUNS = (
    PublishedRun("8B, 8 H100s, FP8", f"--memory 95 {_FP8_8B}", 131_072, 14_451),
    PublishedRun("8B, 8 B200s, FP8", f"--gpu b200 {_FP8_8B}", 131_072, 30_624),
)

_LLAMA = {"model_type": "llama", "hidden_act": "silu", "tie_word_embeddings": False}
_SIZES = "vocab_size num_hidden_layers hidden_size intermediate_size num_attention_heads"


def _config(sizes: tuple[int, ...], **more: object) -> dict[str, object]:
    common = {"num_key_value_heads": 8, "head_dim": 128, "max_position_embeddings": 32_768}
    return {**_LLAMA, **common, **dict(zip(_SIZES.split(), sizes, strict=True)), **more}


CONFIGS = {
    "Llama-3-8B": _config((128_256, 32, 4096, 14_336, 32)),
    "Llama-3-70B": _config((128_256, 80, 8192, 28_672, 64)),
    "Qwen3-1.7B": _config(
        (151_936, 28, 2048, 6144, 16), model_type="qwen3", tie_word_embeddings=True
    ),
    "Mixtral-8x7B": _config(
        (32_000, 32, 4096, 14_336, 32),
        model_type="mixtral",
        num_local_experts=8,
        num_experts_per_tok=2,
    ),
    "Qwen3-30B-A3B": _config(
        (151_936, 48, 2048, 6144, 32),
        model_type="qwen3_moe",
        num_key_value_heads=4,
        num_experts=128,
        num_experts_per_tok=8,
        moe_intermediate_size=768,
    ),
}
#: A model, and the flags of `plan`. It chooses the size of a microbatch, and whether to recompute.
PLANS = (
    ("Llama-3-8B", "--world 8 --seq-len 4096 --batch 16 --tp 1 --pp 1 --cp 1"),
    ("Llama-3-8B", "--world 8 --seq-len 32768 --batch 2 --tp 2 --pp 1 --cp 2"),
    ("Llama-3-8B", "--world 8 --seq-len 4096 --batch 8 --tp 1 --pp 2 --cp 1"),
    ("Llama-3-8B", "--world 8 --seq-len 16384 --batch 8 --tp 1 --pp 1 --cp 1"),
    ("Qwen3-1.7B", "--world 8 --seq-len 8192 --batch 4 --tp 2 --pp 2 --cp 1"),
    ("Llama-3-70B", "--world 64 --seq-len 8192 --batch 8 --tp 8 --pp 1 --cp 1"),
    ("Llama-3-70B", "--world 128 --seq-len 4096 --batch 32 --tp 4 --pp 4 --cp 1"),
    ("Mixtral-8x7B", "--world 32 --seq-len 4096 --batch 32 --tp 1 --pp 1 --cp 1 --ep 8"),
    ("Mixtral-8x7B", "--world 64 --seq-len 4096 --batch 32 --tp 2 --pp 2 --cp 1 --ep 4"),
    ("Qwen3-30B-A3B", "--world 32 --seq-len 4096 --batch 32 --tp 1 --pp 1 --cp 1 --ep 8"),
)


_OVERLAP, _ZERO_BUBBLE = "--tp-comm-overlap", "--schedule zero_bubble"
#: A model and its layout, and the flags whose speed-up over that is modelled.
STEPS = {
    "70B --tp 8 --pp 4": (
        *("--fp8", _OVERLAP, _ZERO_BUBBLE, f"{_OVERLAP} {_ZERO_BUBBLE}"),
        *(f"--fp8 {_OVERLAP}", f"--fp8 {_ZERO_BUBBLE}"),
    ),
    "8B --tp 8 --pp 4": ("--fp8", _OVERLAP),
}


class Rehearsal(NamedTuple):
    """A dry run's JSON report, its time, and the most resident memory of any of its processes."""

    report: dict[str, Any]
    seconds: float
    resident_bytes: int

    def most(self, field: str) -> int:
        return max(rank[field] for rank in self.report["ranks"])


def rehearse(*flags: str, folder: Path = _JOBS) -> Rehearsal:
    with tempfile.NamedTemporaryFile() as report, tempfile.TemporaryFile() as output:
        command = [*_COMMAND, "dry-run", "--allow-writes", "--json", report.name, *flags]
        start = time.monotonic()
        process = subprocess.Popen(command, cwd=folder, stdout=output, stderr=output)
        _, status, usage = os.wait4(process.pid, 0)
        process.returncode = status
        if status:
            output.seek(0)
            raise RuntimeError(f"{shlex.join(command)} failed:\n{output.read().decode()}")
        return Rehearsal(json.load(report), time.monotonic() - start, 1024 * usage.ru_maxrss)


def plan_and_rehearse(model: str, flags: str, folder: Path) -> tuple[dict[str, Any], Rehearsal]:
    """`plan`'s best layout, and one pipeline's run of the command that it prints."""
    (folder / "model.json").write_text(json.dumps(CONFIGS[model]))
    command = [*_COMMAND, "plan", "--model", "model.json", "--json", *flags.split()]
    best = json.loads(subprocess.check_output(command, cwd=folder))["layouts"][0]
    stride = best["tp"] * best["cp"] * best["dp"]
    ranks = ",".join(str(stage * stride) for stage in range(best["pp"]))
    return best, rehearse("--ranks", ranks, *shlex.split(best["command"])[2:], folder=folder)


def _published_rows() -> Iterator[str]:
    yield "| Llama 3 | Reserved GiB | Published | Modelled tokens/s a GPU | Published | Ratio |"
    yield "|---|---|---|---|---|---|"
    for run in (*TORCHTITAN_RUNS, *MEGATRON_RUNS):
        found = rehearse(*run.flags.split())
        memory = " | "
        if run.reserved_gib is not None:
            reserved = found.most("peak_reserved") / GIB
            memory = f"{reserved:.1f} ({reserved / run.reserved_gib - 1:+.1%}) | {run.reserved_gib}"
        speed = run.tokens_per_gpu / found.report["model"]["seconds"]
        speeds = f"{speed:,.0f} | {run.tokens_per_second:,} | {speed / run.tokens_per_second:.2f}"
        yield f"| {run.name} | {memory} | {speeds} |"


def _plan_rows(folder: Path) -> Iterator[str]:
    yield "| Model | Layout | Tokens | `plan`, GiB | `dry-run`, GiB | Error |"
    yield "|---|---|---|---|---|---|"
    for model, flags in PLANS:
        best, found = plan_and_rehearse(model, flags, folder)
        axes = [f"{a.upper()} {best[a]}" for a in ("tp", "pp", "cp", "ep", "dp") if best[a] > 1]
        layout = ", ".join(axes + ["recomputed"] * best["recompute"])
        tokens = f"{best['micro_batch']} x {int(flags.split()[3]):,}"
        planned, allocated = best["peak_allocated"] / GIB, found.most("peak_allocated") / GIB
        figures = f"{planned:.1f} | {allocated:.1f} | {planned / allocated - 1:+.0%}"
        yield f"| {model} | {layout} | {tokens} | {figures} |"


def _step_rows() -> Iterator[str]:
    yield "| Llama 3 | With | Step, s | Speed-up | Computing | TP | Bubble | Host | Peak GiB |"
    yield "|---|---|---|---|---|---|---|---|---|"
    for layout, variants in STEPS.items():
        seconds = []
        for flags in ("", *variants):
            job = f"--world 512 --ranks 0,128,256,384 llama.py {layout} --microbatches 8 {flags}"
            report = rehearse(*job.split()).report
            model = report["model"]
            seconds.append(model["seconds"])
            exposed = model["exposed_communication"]["tp"]
            uses = model["compute"], exposed, model["bubble"], model["host"]
            peaks = ", ".join(f"{one['peak_allocated'] / GIB:.0f}" for one in report["ranks"])
            times = f"{seconds[-1]:.2f} | {seconds[0] / seconds[-1]:.2f}x"
            parts = " | ".join(f"{use:.3f}" for use in uses)
            yield f"| {layout.split()[0]} | {flags} | {times} | {parts} | {peaks} |"


def _cost_rows(folder: Path) -> Iterator[str]:
    yield "| Llama-3-70B | World | Ranks that ran | Seconds | Largest process, GB |"
    yield "|---|---|---|---|---|"
    (folder / "model.json").write_text(json.dumps(CONFIGS["Llama-3-70B"]))
    for world in (512, 16_384):
        rehearsal = (
            f"-m parallel_state_cli.rehearsal model.json --seq-len 8192 --batch {world // 8}"
        )
        scripts = {
            "Our layers": [str(_JOBS / "llama.py"), "70B", "--microbatches", "8"],
            "`from_pretrained`": rehearsal.split(),
        }
        for name, script in scripts.items():
            flags = "--world", str(world), *script, *["--tp", "8", "--pp", "4", "--cp", "2"]
            report, seconds, resident = rehearse(*flags, folder=folder)
            figures = f"{len(report['ran'])} | {seconds:.0f} | {resident / 1e9:.2f}"
            yield f"| {name} | {world:,} | {figures} |"


def show() -> None:
    with tempfile.TemporaryDirectory() as name:
        for rows in (
            _published_rows(),
            _plan_rows(Path(name)),
            _step_rows(),
            _cost_rows(Path(name)),
        ):
            for row in rows:
                print(row, flush=True)
            print()
