"""The random state: ours, which no layout changes, and each rank's own torch generators."""

import warnings
import zlib
from typing import TypedDict

import torch

from parallel_state.rng._internal import seed_of, stream

from ..._index import ModelIndex
from ..._modules import mask_sources
from .schema import RandomRecord


class RankRandomState(TypedDict):
    """One rank's share of a `RandomRecord`."""

    seed: int
    calls: dict[str, int]
    generators: int  # a checksum of the states of torch's generators


def generator_states(index: ModelIndex) -> dict[str, torch.Tensor]:
    """The states of torch's generators for the CPU and for the model's GPU."""
    return {kind: generator.get_state() for kind, generator in _generators(index).items()}


def describe_random(index: ModelIndex) -> RankRandomState:
    states = b"".join(state.numpy().tobytes() for state in generator_states(index).values())
    return {
        "seed": _dropout_seed(index),
        "calls": dict(stream.calls),
        "generators": zlib.crc32(states),
    }


def merge_random(shares: list[RankRandomState]) -> RandomRecord:
    calls: dict[str, int] = {}
    for share in shares:  # each stage counts its own layers' calls
        for name, count in share["calls"].items():
            calls[name] = max(count, calls.get(name, 0))
    alike = len({share["generators"] for share in shares}) == 1
    return {"seed": shares[0]["seed"], "calls": calls, "generators_alike": alike}


def restore_random(index: ModelIndex, saved: RandomRecord, states: dict[str, torch.Tensor]) -> None:
    stream.resume(saved["seed"], saved["calls"])
    for kind, generator in _generators(index).items():
        try:
            if kind in states:
                generator.set_state(states[kind])
        except RuntimeError as error:  # its form is torch's, and no reason to lose a model
            warnings.warn(
                f"This torch cannot take the saved state of its {kind} generator: {error}",
                stacklevel=2,
            )


def _generators(index: ModelIndex) -> dict[str, torch.Generator]:
    generators = {"cpu": torch.default_generator}
    if gpu := next((entry.tensor.device for entry in index.entries if entry.tensor.is_cuda), None):
        generators["cuda"] = torch.cuda.default_generators[gpu.index]
    return generators


def _dropout_seed(index: ModelIndex) -> int:
    """The seed of our dropout. Without `manual_seed`, layers keep the one they were built with."""
    if stream.seed is not None:
        return seed_of(index.context)
    sources = (masks for _, module in index.named_modules() for masks in mask_sources(module))
    first = next(sources, None)
    return seed_of(index.context) if first is None else first.default_seed
