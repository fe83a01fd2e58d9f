"""One audit of one model: reading its digest, and comparing that with the peers'."""

import itertools
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import nn

from parallel_state import ArgumentError
from parallel_state._peers import AuditChannel, Finding
from parallel_state.rng._internal import seed_of

from ..._index import Entry, ModelIndex
from ..._modules import Layer
from ..._ops import InputSample, measure, read, take_input_samples
from .digest import (
    SEED,
    Digest,
    Pieces,
    exchange_across_stages,
    exchange_in_stage,
    label_of,
    read_pieces,
)
from .messages import NUMBER_OF_LAYER, Comparison
from .models import AuditedModel


@dataclass
class Subject:
    """What an audit covers, beside the model's buffers, its inputs and its seed.

    Attributes:
        step: With `scope` or `pipeline_scope`, it says which of the peers' digests to compare.
        gradient_of: None leaves a gradient out.
        are_gradients_final: Nothing will sum them any more.
        outsiders: Parameters that are stepped with the model's, but are not in it.
        factor, first_call: As in a `Digest`.
    """

    scope: str
    pipeline_scope: str
    step: int
    parameters: list[Entry]
    gradient_of: Callable[[torch.Tensor], torch.Tensor | None]
    are_gradients_final: bool
    outsiders: dict[str, nn.Parameter] = field(default_factory=dict)
    settings: dict[str, Any] = field(default_factory=dict)
    factor: float | None = None
    first_call: int = 0


def compare_with_peers(
    channel: AuditChannel, model: AuditedModel, index: ModelIndex, subject: Subject
) -> Iterator[Finding]:
    """It waits for the device once, and never for another rank."""
    context = model.context
    buffers = [entry for entry in index.entries if not (entry.is_parameter or entry.is_alias)]
    entries = subject.parameters + buffers
    holder = nn.ParameterDict(subject.outsiders)  # entries do not keep it alive
    outsiders = ModelIndex(holder).parameters if subject.outsiders else []
    samples = {
        name: take_input_samples(context.group(name))
        for name in ("tp", "cp", "pp")
        if context.layout.size(name) > 1
    }
    tensors, gradients, inputs = _fingerprints(entries + outsiders, subject, samples)

    new = [label for label in tensors if label not in model.tensors]
    earlier = [label for label in map(label_of, buffers) if label in model.tensors]
    changed = [label for label in earlier if tensors.get(label) != model.tensors[label]]
    model.tensors |= tensors
    settings = {SEED: seed_of(context), **dict(_numbers_of_layers(index)), **subject.settings}
    mine = Digest(
        rank=context.rank,
        step=subject.step,
        calls=channel.calls,
        tensors=tensors,
        gradients=gradients,
        first_call=subject.first_call,
        new=new,
        changed=changed,
        settings=settings,
        inputs=inputs,
        factor=subject.factor,
    )
    peers = exchange_in_stage(channel, context, index, subject.scope, mine)
    # Stages that were not registered together may be stepping different models.
    for_stages = mine if model.pipeline is not None else replace(mine, factor=None)
    peers += exchange_across_stages(channel, context, index, subject.pipeline_scope, for_stages)
    is_final = subject.are_gradients_final
    for peer in peers:
        comparison = Comparison(context, index, entries, outsiders, samples, is_final, mine, peer)
        yield from comparison.findings()


def _fingerprints(
    entries: list[Entry], subject: Subject, samples: dict[str, dict[str, InputSample]]
) -> tuple[dict[str, Pieces], dict[str, Pieces], dict[str, dict[str, Any]]]:
    """Of the entries, of their gradients and of the inputs, in one transfer."""
    tensors, gradients = {}, {}
    for entry in entries:
        grad = subject.gradient_of(entry.tensor) if entry.tensor.requires_grad else None
        with suppress(ArgumentError):  # a DTensor that is partial has no pieces
            if entry.tensor.layout == torch.strided and not entry.tensor.is_meta:
                tensors[label_of(entry)] = read_pieces(entry.tensor, entry, measure)
                if grad is not None:
                    gradients[label_of(entry)] = read_pieces(grad, entry, measure)
    inputs = {
        group: {key: sample.numbers for key, sample in by_key.items()}
        for group, by_key in samples.items()
    }
    tables = list(itertools.chain(tensors.values(), gradients.values(), inputs.values()))
    found = iter(read([numbers for table in tables for numbers in table.values()]))
    for table in tables:
        table.update({key: next(found) for key in table})
    return tensors, gradients, inputs


def _numbers_of_layers(index: ModelIndex) -> Iterator[tuple[str, str]]:
    """What keys the initial values and the dropout of the layers that have no name."""
    for chunk in range(len(index.chunks)):
        for path, module in index.modules_of(chunk):
            if isinstance(module, Layer):
                config = module._config
                if not config.is_named and config.expert_index is None:
                    yield f"{NUMBER_OF_LAYER}{chunk}:{path}", config.name
