"""Comparing a rank's activations with their part of one process's, for `layers.verify`.

Activations carry no `ShardSpec`, so the layers' convention is assumed: [sequence, batch, ...,
features], with consecutive samples for each data-parallel rank and each of its microbatches. A
converted model has [batch, sequence, ...] or a matrix of those tokens, and is transposed to that.
"""

import math
from collections.abc import Iterator

import torch
from torch import nn

from parallel_state._groups import Coordinates
from parallel_state._validation import ceil_div

from ..._convert import is_default_unit
from ..._modules import Layer, ProjectingLayer
from ..._ops import positions
from .compare import Deviation, Quantity, relative_error
from .model_trace import ModelTrace
from .step_record import rms


def compare_activations(trace: ModelTrace, reference: ModelTrace) -> Iterator[Deviation]:
    """Compare those of a rank's activations whose place in one process's can be told."""
    coordinates = trace.index.coordinates
    batch_first = trace.is_converted
    tokens = _batch_and_length(reference)
    for key, microbatches in trace.activations.items():
        side, name, _ = key
        if key not in reference.activations or not _is_same_module(name, trace, reference):
            continue
        found = _concatenate(microbatches, batch_first)
        whole = _concatenate(reference.activations[key], batch_first)
        if found is None or whole is None or found.dim() != whole.dim():
            continue
        if batch_first:
            found, whole = _sequence_first(found, whole, tokens, coordinates)
        source = trace.modules[name] if side == "output" else None
        if (aligned := _align(found, whole, coordinates, source)) is None:
            continue
        found, expected, is_certain = aligned
        if whole.numel() and not expected.numel():
            continue  # this rank has only padding, whose match would disprove a difference
        if whole.is_floating_point():
            error = relative_error([(found, expected)], rms(whole))
        else:
            error = 0.0 if torch.equal(found, expected) else math.inf
        # Another module may well return a partial sum, or its features in an order of its own. A
        # converted model may also order its tokens as it likes, or leave anything in its padding.
        is_ours = isinstance(source, Layer) and not trace.is_converted
        is_known = side == "output" and (is_ours or not name)
        # Inside a converted layer, modules work side by side: k_proj says nothing of q_proj.
        scope = name if trace.is_converted and not is_default_unit(trace.modules[name]) else ""
        yield Deviation(Quantity(*key, trace.step), error, is_certain and is_known, scope=scope)


def _is_same_module(name: str, trace: ModelTrace, reference: ModelTrace) -> bool:
    """Whether the module of that name sees here what it sees in one process."""
    module = trace.modules[name]
    if isinstance(module, Layer) and module._config.axis == "etp":
        return False  # a router decides which tokens an expert gets, and in which order
    if not name or trace.index.coordinates.sizes["pp"] == 1:
        return True
    inputs = trace.activations.get(("input", name, 0))
    if trace.is_converted and inputs and inputs[0].isnan().all():
        return False  # a placeholder for a result of an earlier stage
    # Each stage may have a container of this name, with only its own layers in it.
    return len(list(module.parameters())) == len(list(reference.modules[name].parameters()))


def _concatenate(microbatches: list[torch.Tensor], batch_first: bool) -> torch.Tensor | None:
    """A rank's whole batch, or None if its microbatches cannot be laid side by side."""
    first = microbatches[0]
    dim = 1 if _has_sequence(first) and not batch_first else 0
    if len({(x.dim(), x.shape[:dim], x.shape[dim + 1 :]) for x in microbatches}) > 1:
        return None
    return first if len(microbatches) == 1 else torch.cat(microbatches, dim)


def _batch_and_length(reference: ModelTrace) -> tuple[int, int] | None:
    """The size of a converted model's whole batch, by its first activation with a sequence."""
    for microbatches in reference.activations.values():
        if all(map(_has_sequence, microbatches)):
            return sum(map(len, microbatches)), microbatches[0].shape[1]
    return None


def _sequence_first(
    found: torch.Tensor,
    whole: torch.Tensor,
    tokens: tuple[int, int] | None,
    coordinates: Coordinates,
) -> tuple[torch.Tensor, torch.Tensor]:
    """A converted model's activation on this rank and in one process, as [sequence, batch, ...]."""
    if tokens is None:
        return found, whole
    batch, length = tokens
    samples = batch // coordinates.sizes["dp"]
    is_flattened = not _has_sequence(whole) and len(whole) == batch * length
    if is_flattened and samples and len(found) % samples == 0:
        found = found.unflatten(0, (samples, len(found) // samples))
        whole = whole.unflatten(0, tokens)
    if not _has_sequence(whole):
        return found, whole
    has_heads_first = whole.dim() == 4 and whole.shape[1] != length == whole.shape[2]
    dim = 2 if has_heads_first else 1
    return found.movedim(dim, 0), whole.movedim(dim, 0)


def _align(
    found: torch.Tensor, whole: torch.Tensor, coordinates: Coordinates, source: nn.Module | None
) -> tuple[torch.Tensor, torch.Tensor, bool] | None:
    """`found`, its part of `whole`, and whether the shapes follow the convention on every axis.

    None if they fit no part. `source` is the module whose output `found` is, or None for an input.
    """
    sizes = coordinates.sizes
    ranks = coordinates.ranks
    batch_dim = 1 if _has_sequence(whole) else 0
    is_certain = batch_dim == 1 or sizes["dp"] * sizes["cp"] == 1
    for dim, (held, size) in enumerate(zip(found.shape, whole.shape, strict=True)):
        if held == size:
            # Along these two dimensions, ranks should have held only a part.
            if dim <= batch_dim and sizes["dp" if dim == batch_dim else "cp"] > 1:
                is_certain = False
            continue
        if dim < batch_dim:
            own = _own_tokens(held, size, coordinates)
            is_certain &= held > 0 and size % held == 0  # other models may pad in other ways
        elif dim == batch_dim and held * sizes["dp"] == size:
            own = torch.arange(held, device="cpu") + held * ranks["dp"]
        # Sequence parallelism over [tokens, features].
        elif dim == 0 and held * sizes["tp"] == size:
            own = torch.arange(held, device="cpu") + held * ranks["tp"]
        elif dim == batch_dim:
            own = None
        elif dim == found.dim() - 1 and isinstance(source, ProjectingLayer):
            own = _own_features(source)
        else:
            own = _own_share(held, size, sizes["tp"], ranks["tp"], is_last=dim == found.dim() - 1)
        if own is None:
            return None
        # Whatever the rank holds beyond its own part is padding.
        found = found.narrow(dim, 0, len(own))
        whole = whole.index_select(dim, own)
    return found, whole, is_certain


def _has_sequence(x: torch.Tensor) -> bool:
    return x.dim() >= (3 if x.is_floating_point() else 2)  # tokens have no features


def _own_tokens(held: int, length: int, coordinates: Coordinates) -> torch.Tensor | None:
    """This rank's positions. A converted model pads its sequences for CP, and then for TP."""
    cp = coordinates.sizes["cp"]
    padded = length + -length % (2 * cp) if cp > 1 else length
    own = positions(padded, cp, coordinates.ranks["cp"], torch.device("cpu"))
    if held != len(own):
        if held != ceil_div(len(own), coordinates.sizes["tp"]):
            return None
        start = held * coordinates.ranks["tp"]
        own = own[start : start + held]
    return own[own < length]


def _own_features(layer: ProjectingLayer) -> torch.Tensor:
    """This rank's output features: its rows of the last weights, which for QKV are in pieces."""
    own = []
    start = 0
    for name in layer._products[-1].weights:
        spec = layer.shard_specs[name]
        for piece in spec.pieces:
            rows = piece.in_whole[0]
            own.append(start + torch.arange(rows.start, rows.stop, device="cpu"))
        start += spec.global_shape[0]
    return torch.cat(own)


def _own_share(
    held: int, size: int, ranks: int, rank: int, *, is_last: bool
) -> torch.Tensor | None:
    """The indices of a TP rank's equal share of a dimension, or None if `held` is not that many."""
    if held != ceil_div(size, ranks):
        return None
    start = rank * held
    if size < ranks and not is_last:  # KV heads are copied, not padded
        start = rank * size // ranks
    return torch.arange(min(start, size), min(start + held, size), device="cpu")
