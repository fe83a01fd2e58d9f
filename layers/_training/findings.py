"""What the audit makes of two ranks' reports: what differs, along which axis, and why it may."""

import math
from collections.abc import Iterator
from enum import IntEnum
from typing import NamedTuple, cast

import torch
from torch.nn.parallel import DistributedDataParallel

from parallel_state import ParallelContext, _torch_private
from parallel_state._sharding import is_expert

from .._modules import Layer
from .._state import Entry, ModelIndex
from .copies import Report, label_of
from .ddp import sums_gradients

# The name of one of a report's settings, and the prefixes of two families of them.
SEED = "the seed"
NUMBER = "the number of "
USE = "the use of "

# A GPU's kernels may add in any order, so copies that are computed apart differ in their last bits.
_GPU_TOLERANCES = {"weight": 2.0**-8, "gradient": 2.0**-5}
_CPU_TOLERANCE = 1e-4
_NOISE = 1e-3  # a gradient that is this much smaller than the largest may be all rounding error

_GRADIENT_CAUSES = {
    "dp": "Call the model through what data_parallel() returns, outside no_sync().",
    "edp": "Call GradientSync.finish() after the last backward pass.",
    "pp": "Call GradientSync.finish() after the last backward pass, or use Pipeline.",
    "tp": (
        "If each rank computes a term of it, as under sequence parallelism, declare() it with "
        "partial_grad=True. Otherwise give these ranks the same data and the same dropout."
    ),
}
_WEIGHT_CAUSES = {
    "dp": "Start them equal, and take or skip each step on all ranks, with equal settings.",
    "pp": "Make a GradientSync or a Pipeline, and step every stage with equal settings.",
    "tp": (
        "If it is a shard, declare() it: Megatron's marks do not outlive to_empty() or deepcopy(). "
        "If it is a replica, build it from one seed, and step with equal settings."
    ),
}


class Kind(IntEnum):
    """An earlier kind may be the cause of a later one."""

    SETTING = 0
    WEIGHT = 1
    GRADIENT = 2
    AVERAGE = 3
    EQUAL_SHARDS = 4


class Finding(NamedTuple):
    kind: int
    text: str


class Reading(NamedTuple):
    """The norm, the projection and the spread of a piece. A frozen one's gradient has NaN."""

    weight: list[float]
    gradient: list[float]


def findings_against(
    index: ModelIndex, entries: list[Entry], mine: Report, peer: Report
) -> Iterator[Finding]:
    ranks = index.ranks.name(sorted([mine.rank, peer.rank]))
    for name, value in mine.settings.items():
        if peer.settings.get(name, value) != value:
            values = [value, peer.settings[name]][:: 1 if mine.rank < peer.rank else -1]
            yield Finding(Kind.SETTING, _why_settings_differ(name, values, ranks))

    norms = [one.gradient[0] for pieces in mine.tensors.values() for one in pieces.values()]
    noise = _NOISE * max(filter(math.isfinite, norms), default=0.0)
    for entry in entries:
        own = mine.tensors.get(label_of(entry), {})
        theirs = {box: Reading(*one) for box, one in peer.tensors.get(label_of(entry), {}).items()}
        for box in own.keys() & theirs.keys():
            if _differ(own[box].weight, theirs[box].weight, _tolerance(entry, "weight"), 0.0):
                axis, cause = _axis_and_cause(index, entry, peer.rank, _WEIGHT_CAUSES)
                text = f"Copies of {entry.name} differ along {axis}, on {ranks}. {cause}"
                yield Finding(Kind.WEIGHT, text)
            if _differ(
                own[box].gradient, theirs[box].gradient, _tolerance(entry, "gradient"), noise
            ):
                axis, cause = _axis_and_cause(index, entry, peer.rank, _GRADIENT_CAUSES)
                text = f"The gradient of {entry.name} differs along {axis}, on {ranks}. {cause}"
                yield Finding(Kind.GRADIENT, text)
        if _is_random_matrix(entry) and _are_equal_shards(own, theirs):
            yield Finding(
                Kind.EQUAL_SHARDS,
                f"Different shards of {entry.name} have the same values, on {ranks}. A "
                "state_dict() holds only one rank's, so use save_checkpoint() and "
                "load_checkpoint().",
            )


def findings_of_wrappers(index: ModelIndex, *, with_ddp: bool) -> Iterator[Finding]:
    """Copies agree just as well on an average as on the sum that is due."""
    modules = [module for chunk in index.chunks for module in chunk.modules()]
    if any(map(_torch_private.averages_gradients, _torch_private.fsdp_units(modules))):
        yield Finding(
            Kind.AVERAGE,
            "fully_shard() averages the gradients along dp, but a loss that is divided by the "
            "tokens of the global batch needs their sum. Use data_parallel(fsdp=True, units=...). "
            "If the average is meant, say so with set_gradient_divide_factor().",
        )
    wrappers = [module for module in modules if isinstance(module, DistributedDataParallel)]
    if with_ddp and any(
        one.process_group.size() > 1 and not sums_gradients(one) for one in wrappers
    ):
        yield Finding(
            Kind.AVERAGE,
            "DistributedDataParallel averages the gradients along dp, but Pipeline sums the loss. "
            "Use data_parallel().",
        )


def _why_settings_differ(name: str, values: list[str], ranks: str) -> str:
    found = f"{' and '.join(values)} on {ranks}"
    if name == SEED:
        return (
            f"The seed is {found}. Give rng.manual_seed() the same on all ranks: each one's "
            "initial values and dropout are its part of one process's."
        )
    if name.startswith(NUMBER):
        path = name.partition(":")[2] or "The model"
        return (
            f"{path} has no name=, so it is numbered as it is built: {found}. Its initial values "
            "and its dropout follow that number. Name it, or build the same layers on all ranks."
        )
    if name.startswith(USE):
        return (
            f"{name.partition(':')[2]} has a gradient on only one of {ranks}, so FSDP2 has added "
            "up those of different parameters. Use the same parameters on all replicas, or DDP "
            "with find_unused_parameters=True."
        )
    return f"{name} is {found}. Give all ranks the same, and step a scheduler on all."


def _tolerance(entry: Entry, what: str) -> float:
    """Relative to a piece's norm."""
    least = _CPU_TOLERANCE if entry.tensor.is_cpu else _GPU_TOLERANCES[what]
    return max(least, 4 * torch.finfo(entry.tensor.dtype).eps)


def _differ(own: list[float], theirs: list[float], tolerance: float, noise: float) -> bool:
    """An overflow is no disagreement: the loop skips that step."""
    if not all(map(math.isfinite, own + theirs)):
        return False
    allowed = tolerance * max(own[0], theirs[0], noise)
    return abs(own[0] - theirs[0]) > allowed or abs(own[1] - theirs[1]) > allowed


def _is_random_matrix(entry: Entry) -> bool:
    """A user's own parameter may repeat its rows by design, and experts may start as copies."""
    return entry.tensor.dim() > 1 and isinstance(entry.module, Layer) and not is_expert(entry.spec)


def _are_equal_shards(own: dict[str, Reading], theirs: dict[str, Reading]) -> bool:
    if not own or own.keys() & theirs.keys():
        return False
    weights = [one.weight for one in own.values()]
    is_varied = all(spread > 0 for _, _, spread in weights)  # zeros are equal by right
    return is_varied and weights == [one.weight for one in theirs.values()]


def _axis_and_cause(
    index: ModelIndex, entry: Entry, peer: int, causes: dict[str, str]
) -> tuple[str, str]:
    layout = cast(ParallelContext, index.context).layout
    axes = ("pp", "edp", "etp") if is_expert(entry.spec) else ("pp", "dp", "cp", "tp")
    apart = (axis for axis in axes if layout.index(index.rank, axis) != layout.index(peer, axis))
    axis = next(apart, "dp")
    like = {"cp": "dp", "etp": "tp"}.get(axis, axis)
    return axis, causes.get(like, causes["dp"])
