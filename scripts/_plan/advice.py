"""What `plan --model` prints: the best layouts, and the command that confirms one."""

import argparse
import json
import os
import shlex
from collections.abc import Iterator

from rich.table import Table
from rich.text import Text

from parallel_state import LayoutError, ParallelStateError
from parallel_state._gpus import GIB

from .._hardware import GPUS_PER_HOST, gpu_of
from .._terminal import count, in_seconds, plain_console, table_of
from .estimate import Estimate, TrainingJob
from .model_shape import read_model
from .search import AXES, SearchResult, search

_MOST_LAYOUTS = 10
_SEQ_LEN = 4096


def advise(flags: argparse.Namespace, world: int) -> None:
    """Print the layouts for --model.

    Raises:
        LayoutError: No layout divides the model and the batch.
        ParallelStateError: None fits.
    """
    model, gpu = read_model(flags.model), gpu_of(flags.gpu, flags.memory)
    seq_len = flags.seq_len or min(_SEQ_LEN, model.most_positions or _SEQ_LEN)
    batch = flags.batch or world
    job = TrainingJob(model, gpu, world, flags.gpus_per_node, seq_len, batch)
    result = search(job, {axis: size for axis in (*AXES, "dp") if (size := getattr(flags, axis))})
    if not result.fitting:
        raise _no_layout(job, result)
    warnings = [*_caveats(job), *result.warnings]
    best = result.fitting[:_MOST_LAYOUTS]
    if flags.json:
        layouts = [_as_json(one, _command(one, flags)) for one in best]
        found = {"parameters": round(model.parameters), "layouts": layouts}
        print(json.dumps(found | {"warnings": warnings}))
        return
    console = plain_console()
    size = f"{model.parameters / 1e9:,.3g} billion parameters in {count(model.layers, 'layer')}"
    console.print(f"{flags.model}: {size}", style="bold")
    gpus = f"{count(world, gpu.name)} of {gpu.memory / GIB:g} GiB"
    console.print(f"{gpus}, and {batch:,} x {seq_len:,} tokens in a step")
    for warning in warnings:
        console.print(Text.assemble(("warning: ", "bold yellow"), warning), soft_wrap=True)
    console.print("", _table(best), "", sep="\n")
    console.print(
        "These are estimates, for FSDP2, bf16 on fp32 masters and AdamW. The total adds torch's "
        "cache, CUDA's context and NCCL's buffers. To confirm the first:\n"
    )
    print(_command(best[0], flags))


def _caveats(job: TrainingJob) -> Iterator[str]:
    model = job.model
    if not model.is_known:
        yield f"The formulas take {model.kind!r} for a Llama, and may be far off."
    if model.most_positions and job.seq_len > model.most_positions:
        yield f"--seq-len {job.seq_len} is more than the model's {model.most_positions} positions."
    if job.gpus_per_node != GPUS_PER_HOST:
        yield f"The dry run will take a node to have {GPUS_PER_HOST} GPUs."


def _no_layout(job: TrainingJob, result: SearchResult) -> ParallelStateError:
    if result.smallest is None:
        return LayoutError(
            f"No layout of {count(job.world, 'rank')} divides both the model and --batch "
            f"{job.batch}. Make that a multiple of {job.world}, or choose another --world."
        )
    return ParallelStateError(
        f"No layout fits {count(job.world, job.gpu.name)} of {job.gpu.memory / GIB:g} GiB: the "
        f"smallest needs about {result.smallest.needed / GIB:,.0f}. Raise --world, or lower "
        "--seq-len."
    )


def _table(estimates: list[Estimate]) -> Table:
    axes = [axis for axis in (*AXES, "dp") if axis != "ep" or estimates[0].job.model.experts]
    headers = *map(str.upper, axes), "micro-batch", "recompute", "allocated", "total", "a step"
    table = table_of(*headers, right=headers)
    for one in estimates:
        table.add_row(
            *(str(one.layout.size(axis)) for axis in axes),
            str(one.micro_batch),
            "yes" if one.recomputes else "no",
            f"{one.peak_allocated / GIB:.1f} GiB",
            f"{one.needed / GIB:.1f} GiB",
            in_seconds(one.step_seconds),
        )
    return table


def _as_json(estimate: Estimate, command: str) -> dict[str, object]:
    return {
        **{axis: estimate.layout.size(axis) for axis in (*AXES, "dp")},
        "micro_batch": estimate.micro_batch,
        "recompute": estimate.recomputes,
        "peak_allocated": estimate.peak_allocated,
        "total_memory": estimate.needed,
        "step_seconds": estimate.step_seconds,
        "command": command,
    }


def _command(estimate: Estimate, flags: argparse.Namespace) -> str:
    job = estimate.job
    # A path that starts with a dash would pass for a flag.
    model = os.path.join(".", flags.model) if flags.model.startswith("-") else flags.model
    sizes = {axis: estimate.layout.size(axis) for axis in AXES} | {
        "micro-batch": estimate.micro_batch
    }
    words = [
        *("parallel-state", "dry-run", "--world", job.world, "--gpu", flags.gpu),
        *(() if flags.memory is None else ("--memory", f"{flags.memory:g}")),
        *("-m", "parallel_state_cli.rehearsal", model),
        *("--seq-len", job.seq_len, "--batch", job.batch),
        *(word for name, size in sizes.items() if size > 1 for word in (f"--{name}", size)),
        *["--recompute"] * estimate.recomputes,
    ]
    return shlex.join(map(str, words))
