"""The random state: ours, which no layout changes, and each rank's own torch generators."""

import warnings
import zlib
from typing import Any

import torch

from parallel_state.rng._internal import seed_of, stream

from ..._index import ModelIndex
from ..._modules import mask_sources


def generator_states(index: ModelIndex) -> dict[str, torch.Tensor]:
    """The states of torch's generators for the CPU and for the model's GPU."""
    return {kind: generator.get_state() for kind, generator in _generators(index).items()}


def describe_random(index: ModelIndex) -> dict[str, Any]:
    """This rank's share of the catalog's "random"."""
    states = b"".join(state.numpy().tobytes() for state in generator_states(index).values())
    return {
        "seed": _dropout_seed(index),
        "calls": dict(stream.calls),
        "generators": zlib.crc32(states),
    }


def merge_random(shares: list[dict[str, Any]]) -> dict[str, Any]:
    calls: dict[str, int] = {}
    for share in shares:  # each stage counts its own layers' calls
        for name, count in share["calls"].items():
            calls[name] = max(count, calls.get(name, 0))
    alike = len({share["generators"] for share in shares}) == 1
    return {"seed": shares[0]["seed"], "calls": calls, "generators_alike": alike}


def restore_random(
    index: ModelIndex, saved: dict[str, Any], states: dict[str, torch.Tensor]
) -> None:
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
    """Without `manual_seed`, layers keep the seed that held when they were built."""
    if stream.seed is not None:
        return seed_of(index.context)
    sources = (masks for _, module in index.named_modules() for masks in mask_sources(module))
    first = next(sources, None)
    return seed_of(index.context) if first is None else first.default_seed
