"""The report's lines on the screen."""

from collections.abc import Iterator

from parallel_state._gpus import GIB
from parallel_state._validation import listed, name_ranks

from ..._hardware import COMMUNICATOR_BYTES, CONTEXT_BYTES, PEER_BYTES
from ..._terminal import count, in_seconds, in_units
from ..choice import names_its_pipeline
from ..launch import DryRunOptions
from ..recording import RankRecording, RunResult
from .figures import Figures
from .timeline import BUBBLE, COMPUTE, HOST

#: The least and the most of the modelled speed over the published one, in `benchmarks/dry_run.py`.
SPEED_RATIOS = 0.9, 1.3
_MOST_PROBLEMS = 3
_MOST_STAGES = 16
_MOST_ITEMS = 4
# The headers, each as wide as its column.
_COLUMNS = (
    *("stage", " rank", "  alloc.", "reserved", " alloc.", "reserved"),
    *("weights", " grads", "optim.", "activ.", "other", "outside"),
)
_VALUES = {
    "none": "No values were computed",
    "small": "The values of small tensors were computed, and the others guessed",
    "all": "All values were computed on the CPU",
}


def screen_lines(options: DryRunOptions, result: RunResult, figures: Figures) -> Iterator[str]:
    """The report, which begins with whether the job would run."""
    ran = f"{name_ranks(result.ranks)} of {options.world:,}"
    if result.problems:
        yield f"The dry run of {ran} has failed."
        yield from _problems(options, result, figures)
    else:
        fullest = max(one.memory.reserved + one.outside_bytes for one in figures.recordings)
        yield (
            f"No hang and no mismatch. It fits: the fullest {options.gpu.name} uses "
            f"{fullest / GIB:.1f} of its {options.gpu.memory / GIB:g} GiB."
        )
        extent = f"for {count(figures.steps, 'step')}" if result.was_stopped else "to its end"
        yield f"The script ran {extent} on {ran}."
    if figures.recordings:
        yield ""
        yield from _memory_table(figures)
    if not result.problems:
        yield ""
        yield from _work(figures)
        yield ""
        yield from _model(figures)
    if figures.recordings:
        yield ""
        yield from assumptions(options, result, figures)


def assumptions(options: DryRunOptions, result: RunResult, figures: Figures) -> Iterator[str]:
    if len(result.ranks) < options.world:
        yield "The ranks that did not run were taken to be on time, and to hold the same values."
    if roles := figures.roles_not_compared():
        yield f"No two ranks of these groups ran, so a fault there is not seen: {_listed(roles)}."
    if figures.axis.stages > 1 and not names_its_pipeline(figures.recordings[0].groups):
        yield "No group is called pp, so the stages were inferred from the first rank's sends."
    if roots := {root for one in figures.recordings for root in one.absent_roots}:
        yield f"Broadcasts from {name_ranks(roots)}, which did not run, changed nothing."
    idle = sorted({name for one in figures.recordings for name in one.idle_optimizers})
    if idle and result.was_stopped:
        yield f"An optimiser has not stepped yet ({_listed(idle)}). To include it, raise --steps."
    yield f"{_VALUES[options.values]}."
    if routers := sorted({line for one in figures.recordings for line in one.routers}):
        yield f"Experts were taken to get equal loads, at {listed(routers, 1)}."
    yield (
        f"Outside torch, {CONTEXT_BYTES / GIB:.1f} GiB is allowed for CUDA's context, and for NCCL "
        f"{COMMUNICATOR_BYTES / GIB:.1f} a communicator and {PEER_BYTES / GIB:.1f} a direct peer."
    )


def _problems(options: DryRunOptions, result: RunResult, figures: Figures) -> Iterator[str]:
    yield from result.problems[:_MOST_PROBLEMS]
    if (more := len(result.problems) - _MOST_PROBLEMS) > 0:
        yield f"There are {more} more, which --json lists."
    if result.is_out_of_memory and figures.recordings:
        fullest = figures.fullest
        needed = fullest.memory.allocated + fullest.outside_bytes
        if (lacking := needed - options.gpu.memory) > 0:
            yield (
                f"To run through, rank {fullest.rank} needs at least {in_units(needed)}, which is "
                f"{in_units(lacking)} more than the {options.gpu.name} has."
            )
        else:
            yield (
                "The tensors would fit, but torch's cache holds the rest. Try "
                "PYTORCH_CUDA_ALLOC_CONF=expandable_segments:True, or torch.cuda.empty_cache()."
            )


def _memory_table(figures: Figures) -> Iterator[str]:
    by_stage = figures.fullest_by_stage()
    unit, size = ("GiB", GIB) if figures.fullest.memory.reserved >= GIB else ("MiB", 2**20)
    yield f"Peak {unit}{'set-up':^25}{'step':^11}{'allocated in the step':^36}".rstrip()
    yield " ".join(_COLUMNS)
    stages = list(by_stage)
    if len(stages) > _MOST_STAGES:
        fullest = figures.axis.stage_of(figures.fullest.rank)
        stages = sorted({*stages[: _MOST_STAGES - 3], fullest, stages[-1]})
    for stage in stages:
        yield _memory_row(stage, by_stage[stage], size)
    if more := len(by_stage) - len(stages):
        yield f"--json has the other {count(more, 'stage')}."


def _memory_row(stage: int, recording: RankRecording, unit: int) -> str:
    sizes = (*recording.setup_memory[:2], *recording.step_memory, recording.outside_bytes)
    digits = 2 if unit == GIB else 0
    cells = [str(stage), str(recording.rank), *(f"{size / unit:.{digits}f}" for size in sizes)]
    return " ".join(cell.rjust(len(header)) for header, cell in zip(_COLUMNS, cells, strict=True))


def _work(figures: Figures) -> Iterator[str]:
    recording = next(one for one in figures.recordings if one.steps == figures.steps)
    counts = figures.counts_of(recording.work)
    parts = [] if counts.launches is None else [f"{counts.launches:,} launches"]
    parts += [] if counts.flops is None else [_in_flops(counts.flops)]
    parts += (
        [] if counts.host_seconds is None else [f"{in_seconds(counts.host_seconds)} on the host"]
    )
    parts.append(f"{count(sum(counts.host_waits.values()), 'wait')} for the device")
    yield f"{_last_step(figures)} on rank {recording.rank}: {', '.join(parts)}."
    if sent := [f"{role} {in_units(size)}" for role, size in counts.sent_bytes.items()]:
        yield f"  It sends: {_listed(sent)}."
    for line, times in list(counts.host_waits.items())[: _MOST_ITEMS - 1]:
        yield f"  The host waits {times:,} x at {line}."


def _model(figures: Figures) -> Iterator[str]:
    if isinstance(figures.timeline, str):
        yield f"No time is modelled, since {figures.timeline}."
        return
    seconds = figures.timeline.seconds
    shares = {use: part / seconds for use, part in figures.uses.most_common()}
    compute, bubble, host = (shares.pop(use, 0.0) for use in (COMPUTE, BUBBLE, HOST))
    pace = "The host sets" if figures.is_host_bound else "The GPUs set"
    yield f"In a model, that takes {in_seconds(seconds)}. {pace} the pace."
    yield f"  Computing {compute:.0%}, bubble {bubble:.0%}, waiting for the host {host:.0%}."
    if groups := [f"{role} {share:.0%}" for role, share in shares.items() if share >= 0.005]:
        yield f"  Exposed communication {sum(shares.values()):.0%}: {_listed(groups)}."
    if figures.steps < 2:
        yield "  It includes what the host does only once, such as compiling."
    least, most = SPEED_RATIOS
    yield f"  It is no forecast: for published runs it gave {least} to {most} times their speed."


def _in_flops(flops: float) -> str:
    return f"{flops / 1e12:,.1f} TFLOP" if flops >= 1e12 else f"{flops / 1e9:.3f} GFLOP"


def _last_step(figures: Figures) -> str:
    return f"Step {figures.steps}" if figures.steps else "The whole script"


def _listed(items: list[str]) -> str:
    return listed(items, _MOST_ITEMS)
