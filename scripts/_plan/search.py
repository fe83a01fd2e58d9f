"""The layouts that divide a model and should fit its GPUs, the quickest first."""

import itertools
import math
from collections.abc import Iterator, Mapping
from typing import NamedTuple

from parallel_state import Layout
from parallel_state._gpus import GIB

from .._terminal import axis_product, count
from .estimate import Estimate, TrainingJob
from .suggestions import divisors_of

Sizes = Mapping[str, int]  # by axis
AXES = ("tp", "pp", "cp", "ep")
_MICRO_BATCHES = (1, 2, 4, 8)
_LEAST_TOKENS = 1024  # of a sequence on one CP rank
_MOST_BUBBLE = 0.4
_UNEVEN_FACTOR = 0.9  # unequal stages must be so much quicker than the best equal ones


class SearchResult(NamedTuple):
    """The best way to use each layout that fits.

    Attributes:
        smallest: The layout that needs the least memory, if any divides the model.
    """

    fitting: list[Estimate]
    smallest: Estimate | None
    warnings: list[str]


def search(job: TrainingJob, given: Sizes) -> SearchResult:
    """Search the axes that are not `given`. If no such layout will do, warn and search all."""
    estimates = list(_estimates(job, given))
    by_layout: dict[Layout, Estimate] = {}
    for estimate in sorted(estimates, key=lambda one: one.step_seconds):
        if estimate.needed <= job.gpu.memory:
            by_layout.setdefault(estimate.layout, estimate)
    fitting = list(by_layout.values())
    even = [one for one in fitting if not job.model.layers % one.layout.pp]
    to_beat = _UNEVEN_FACTOR * even[0].step_seconds if even else math.inf
    fitting = [one for one in fitting if one in even or one.step_seconds < to_beat]
    smallest = min(estimates, key=lambda one: one.needed, default=None)
    if not given:
        return SearchResult(fitting, smallest, [])
    if fitting:
        return SearchResult(fitting, smallest, list(_drawbacks(job, given, fitting[0])))
    reasons = list(_obstacles(job, given))
    if smallest is not None:
        reasons.append(f"It needs {smallest.needed / GIB:,.0f} GiB of each GPU.")
    asked = " ".join(f"--{axis} {size}" for axis, size in given.items())
    warning = " ".join([f"No layout with {asked} will do, so these are others.", *reasons])
    return search(job, {})._replace(warnings=[warning])


def _estimates(job: TrainingJob, given: Sizes) -> Iterator[Estimate]:
    most = {
        "tp": job.gpus_per_node,
        "pp": job.model.layers,
        "cp": max(1, job.seq_len // _LEAST_TOKENS),
        "ep": max(1, job.model.experts),
    }
    divisors = divisors_of(job.world)
    choices = (
        [given[axis]] if axis in given else [size for size in divisors if size <= most[axis]]
        for axis in AXES
    )
    for values in itertools.product(*choices):
        sizes = dict(zip(AXES, values, strict=True))
        dp = job.world // (sizes["tp"] * sizes["pp"] * sizes["cp"])
        if given.get("dp", dp) != dp or any(_obstacles(job, sizes | {"dp": max(1, dp)})):
            continue
        layout = Layout(job.world, tp=sizes["tp"], pp=sizes["pp"], cp=sizes["cp"], ep=sizes["ep"])
        samples = job.batch // dp
        for size, recomputes in itertools.product(_MICRO_BATCHES, (False, True)):
            if samples % size == 0 and samples // size >= layout.pp:
                yield Estimate(job, layout, size, recomputes)


def _obstacles(job: TrainingJob, sizes: Sizes) -> Iterator[str]:
    """Why no layout with these sizes can run."""
    model = job.model
    tp, pp, cp, ep, dp = (sizes.get(axis, 1) for axis in (*AXES, "dp"))
    if pp > model.layers:
        yield f"There are more stages than the model's {count(model.layers, 'layer')}."
    if model.heads % tp or (model.kv_heads % tp and tp % model.kv_heads):
        yield f"TP {tp} does not divide {model.heads} heads with {model.kv_heads} KV heads."
    if model.expert_width % tp or (not model.experts and model.dense_width % tp):
        yield f"TP {tp} does not divide an MLP of {model.expert_width or model.dense_width}."
    if ep > 1 and (model.experts or 1) % ep:
        yield f"EP {ep} does not divide the model's {count(model.experts, 'expert')}."
    if cp * tp > job.seq_len:
        yield f"There are more ranks to a sequence than its {count(job.seq_len, 'token')}."
    for factors in ({"tp": tp, "pp": pp, "cp": cp, "dp": dp}, {"tp": tp, "pp": pp, "ep": ep}):
        if job.world % math.prod(factors.values()):
            yield f"{job.world:,} ranks are not a multiple of {axis_product(factors)}."
            return
    if {"tp", "pp", "cp", "dp"} <= sizes.keys() and tp * pp * cp * dp != job.world:
        yield f"They make {count(tp * pp * cp * dp, 'rank')}, and not {job.world:,}."
    if job.batch % dp:
        yield f"DP {dp} does not divide --batch {job.batch}."
    elif job.batch // dp < pp:
        yield f"A replica has {count(job.batch // dp, 'sample')}, too few for {pp} stages."


def _drawbacks(job: TrainingJob, given: Sizes, best: Estimate) -> Iterator[str]:
    """Why the sizes that were given are a poor choice, although they can run."""
    tp, pp, cp = (given.get(axis, 1) for axis in ("tp", "pp", "cp"))
    if job.gpus_per_node % tp and job.world > job.gpus_per_node:
        yield f"TP {tp} crosses nodes of {job.gpus_per_node}, so each layer waits for the network."
    if job.model.layers % pp:
        yield f"PP {pp} does not divide {job.model.layers} layers, so the shorter stages wait."
    if pp > 1 and best.bubble > _MOST_BUBBLE:
        yield (
            f"With {best.microbatches} microbatches, {pp} stages are idle for {best.bubble:.0%} of "
            "a step. Raise --batch, or lower --pp."
        )
    if cp > 1 and job.seq_len // cp < _LEAST_TOKENS:
        yield f"CP {cp} leaves a rank {count(job.seq_len // cp, 'token')} of each sequence."
