"""Compares a converted tiny model's loss and gradients with those of the unconverted model."""

import copy
from collections.abc import Callable, Iterator
from enum import Enum
from functools import partial
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.tensor import DTensor
from transformers import PreTrainedModel
from transformers.distributed import DistributedConfig

import layers
import parallel_state as ps
from layers._index import ModelIndex

from .families import tiny_model

_TOKENS = 16
_STEPS = 2  # the first call takes other paths than later ones
_IGNORED = -100
_TOLERANCE = 1e-4  # of a tensor's largest element
_ROUNDING = 1e-6  # of the model's largest gradient; some gradients are zero but for rounding


class Verdict(Enum):
    """What became of a model, from best to worst."""

    MATCHES = "matches"
    NO_TINY_MODEL = "tiny model does not run"
    REFUSED = "refused"
    FAILS = "fails"
    WRONG = "silently wrong"


class Outcome(NamedTuple):
    verdict: Verdict
    reason: str = ""

    @property
    def matches(self) -> bool:
        return self.verdict is Verdict.MATCHES


class _Batch(NamedTuple):
    """A step's global batch, in microbatches."""

    ids: list[torch.Tensor]
    kwargs: list[dict[str, Any]]


class _Piece(NamedTuple):
    """The part of a parameter's gradient that this rank holds."""

    name: str
    in_whole: tuple[slice, ...]
    gradient: torch.Tensor | None


class _Expected(NamedTuple):
    loss: float
    gradients: dict[str, torch.Tensor]  # under each name of a parameter; zeros if it has none


_Step = Callable[[_Batch], tuple[float, list[_Piece]]]


class _PeerRefusal(Exception):
    """transformers would not load the model on these ranks."""


def compare(model_type: str, sequence_parallel: bool = False, **overrides: Any) -> Outcome:
    """Check `layers.parallelize` on the current layout, for two steps on padded batches.

    Every rank calls this. All get the same outcome, unless the model raises on only some.

    Args:
        model_type: One of `families.causal_types()`.
        sequence_parallel: For `parallelize`.
        overrides: Fields of the configuration, for `families.tiny_model`.
    """
    replicas = ps.get_data_parallel_world_size()
    microbatches = max(ps.get_pipeline_model_parallel_world_size(), 2)
    convert = partial(_by_parallelize, microbatches, sequence_parallel)
    return _compare(partial(tiny_model, model_type, **overrides), convert, replicas * microbatches)


def compare_transformers(model_type: str, **overrides: Any) -> Outcome:
    """`compare` for transformers' own tensor parallelism over all ranks, in one microbatch."""
    return _compare(partial(tiny_model, model_type, **overrides), _by_transformers, 1)


def _compare(
    build: Callable[[], PreTrainedModel],
    convert: Callable[[PreTrainedModel], tuple[nn.Module, _Step]],
    microbatches: int,
) -> Outcome:
    batches = [_batch(step, microbatches) for step in range(_STEPS)]
    try:
        model = build()
        expected = list(_reference_steps(copy.deepcopy(model), batches))
    except Exception as error:
        return Outcome(Verdict.NO_TINY_MODEL, _describe(error))
    try:
        converted, run_step = convert(model)
        for step, batch in enumerate(batches):
            if difference := _difference_on_any_rank(*run_step(batch), expected[step]):
                return Outcome(Verdict.WRONG, f"step {step + 1}: {difference}")
            _start_next_step(converted)
    except (ps.ParallelStateError, _PeerRefusal) as error:
        return Outcome(Verdict.REFUSED, _describe(error))
    except Exception as error:
        return Outcome(Verdict.FAILS, _describe(error))
    return Outcome(Verdict.MATCHES)


def _describe(error: BaseException) -> str:
    if isinstance(error, _PeerRefusal) and error.__cause__:
        error = error.__cause__
    return f"{type(error).__name__}: {' '.join(str(error).split())}"


def _batch(step: int, microbatches: int) -> _Batch:
    """Random tokens, padded on the right, and on the left, where only the mask hides padding."""
    generator = torch.Generator().manual_seed(step)
    rows = 2 * max(microbatches, 2)
    ids = torch.randint(2, 128, (rows, _TOKENS), generator=generator)
    mask = torch.ones_like(ids)
    mask[1::4, 11 + step :] = 0
    mask[2::4, : 3 + step] = 0
    ids *= mask
    # No token is predicted from padding, and the first is not predicted at all.
    is_target = mask.bool() & (mask.cumsum(1) > 1)
    labels = ids.masked_fill(~is_target, _IGNORED)
    kwargs = [
        {"labels": own_labels, "attention_mask": own_mask, "num_items_in_batch": is_target.sum()}
        for own_labels, own_mask in zip(
            labels.chunk(microbatches), mask.chunk(microbatches), strict=True
        )
    ]
    return _Batch(list(ids.chunk(microbatches)), kwargs)


def _reference_steps(model: nn.Module, batches: list[_Batch]) -> Iterator[_Expected]:
    """The unconverted model's results in one process, summed over the microbatches."""
    takes_mean = _ignores_token_count(model, batches[0])
    for batch in batches:
        total = 0.0
        for ids, kwargs in zip(*batch, strict=True):
            loss = model(ids, **kwargs).loss
            if takes_mean:
                loss = loss * (kwargs["labels"] != _IGNORED).sum() / kwargs["num_items_in_batch"]
            loss.backward()
            total += loss.item()
        gradients = {
            p: torch.zeros_like(p) if p.grad is None else p.grad for p in model.parameters()
        }
        if not all(gradient.isfinite().all() for gradient in gradients.values()):
            raise FloatingPointError("the unconverted model's gradients are not finite")
        named = model.named_parameters(remove_duplicate=False)
        yield _Expected(total, {name: gradients[parameter] for name, parameter in named})
        _start_next_step(model)


@torch.no_grad()
def _ignores_token_count(model: nn.Module, batch: _Batch) -> bool:
    over_one, over_two = (
        model(batch.ids[0], **batch.kwargs[0] | {"num_items_in_batch": count}).loss
        for count in (1, 2)
    )
    return torch.allclose(over_one, over_two)


@torch.no_grad()
def _start_next_step(model: nn.Module) -> None:
    """Change the weights, so that a stale copy shows. Unlike an optimiser, this rounds alike."""
    model.zero_grad()
    for parameter in model.parameters():
        parameter.mul_(0.9)


def _by_parallelize(
    microbatches: int, sequence_parallel: bool, model: PreTrainedModel
) -> tuple[nn.Module, _Step]:
    wrapped = layers.data_parallel(layers.parallelize(model, sequence_parallel=sequence_parallel))
    pipeline = layers.Pipeline(wrapped, lambda output, _: output.loss, microbatches=microbatches)
    first = ps.get_data_parallel_rank() * microbatches
    own = slice(first, first + microbatches)

    def run_step(batch: _Batch) -> tuple[float, list[_Piece]]:
        loss = pipeline.step(batch.ids[own], [None] * microbatches, kwargs=batch.kwargs[own])
        pieces = []
        for entry in ModelIndex(wrapped).parameters:
            gradient = entry.tensor.grad
            for piece in entry.spec.pieces:
                local = None if gradient is None else gradient[piece.in_local]
                pieces.append(_Piece(entry.path, piece.in_whole, local))
        return loss.item(), pieces

    return wrapped, run_step


def load_in_transformers_tp(model: PreTrainedModel) -> PreTrainedModel:
    """A copy of `model` in training mode, split over all ranks by transformers' own loader."""
    loaded = type(model).from_pretrained(
        None,
        config=copy.deepcopy(model.config),
        state_dict={name: tensor.clone() for name, tensor in model.state_dict().items()},
        dtype=model.dtype,
        distributed_config=DistributedConfig(tp_size=dist.get_world_size()),
    )
    return loaded.train()


def _by_transformers(model: PreTrainedModel) -> tuple[nn.Module, _Step]:
    try:
        split = load_in_transformers_tp(model)
    except (ValueError, NotImplementedError) as error:
        raise _PeerRefusal from error

    def run_step(batch: _Batch) -> tuple[float, list[_Piece]]:
        loss = split(batch.ids[0], **batch.kwargs[0]).loss
        loss.backward()
        pieces = []
        for name, parameter in split.named_parameters():
            gradient = parameter.grad
            whole = gradient.full_tensor() if isinstance(gradient, DTensor) else gradient
            pieces.append(_Piece(name, (), whole))
        return loss.item(), pieces

    return split, run_step


def _difference_on_any_rank(loss: float, pieces: list[_Piece], expected: _Expected) -> str:
    """The first difference that a rank finds, or a gradient that no rank holds, or else ""."""
    held = [(piece.name, piece.in_whole) for piece in pieces]
    own = next(_differences(loss, pieces, expected), ""), held
    reports = [own] * dist.get_world_size()
    dist.all_gather_object(reports, own)
    # Keyed by tensor, since tied parameters have several names.
    is_held = {g: torch.zeros_like(g, dtype=torch.bool) for g in expected.gradients.values()}
    for difference, held in reports:
        if difference:
            return difference
        for name, in_whole in held:
            is_held[expected.gradients[name]][in_whole] = True
    for name, gradient in expected.gradients.items():
        if not is_held[gradient].all():
            return f"part of {name} is on no rank"
    return ""


def _differences(loss: float, pieces: list[_Piece], expected: _Expected) -> Iterator[str]:
    if not abs(loss - expected.loss) <= _TOLERANCE * abs(expected.loss):
        yield f"the loss is {loss:.6g}, not {expected.loss:.6g}"
    scales = {name: whole.abs().max().item() for name, whole in expected.gradients.items()}
    rounding = _ROUNDING * max(scales.values())
    # Last layer first, as an error spreads from its source to all earlier layers.
    for name, in_whole, gradient in reversed(pieces):
        if name not in scales:
            yield f"{name} is not a parameter of the unconverted model"
            continue
        wanted = expected.gradients[name][in_whole]
        if gradient is None:
            if wanted.any():
                yield f"{name} has no gradient"
        elif gradient.shape != wanted.shape:
            yield f"{name}'s gradient has shape {tuple(gradient.shape)}, not {tuple(wanted.shape)}"
        elif gradient.numel():
            error = (gradient - wanted).abs().max().item()
            if not error <= _TOLERANCE * scales[name] + rounding:
                relative = error / max(scales[name], rounding)
                yield f"{name}'s gradient is off by {relative:.2g} of its largest element"
