"""One audit of one model: taking this rank's digest, and comparing it with its peers'."""

from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field

import torch
from torch import nn

from parallel_state import ArgumentError
from parallel_state._peers import AuditChannel, Finding
from parallel_state.rng._internal import seed_of

from ..._index import Entry, ModelIndex
from ..._modules import Layer
from ..._ops import InputSample, measure, read, take_input_samples
from .audited_models import AuditedModel
from .comparison import NUMBER_OF_LAYER, DigestComparison
from .digest import SEED, Digest, Fingerprints, Scopes, exchange_digests, label_of, read_pieces


@dataclass
class AuditRequest:
    """What an audit covers, beside the model's buffers, its inputs and its seed.

    Attributes:
        step: With `scopes`, it says which of the peers' digests to compare.
        gradient_of: Gives a parameter's gradient, or None to leave it out.
        are_gradients_final: Nothing will sum the gradients any more.
        extra_parameters: Parameters that are stepped with the model's, but are not in it.
        factor, first_call: As in a `Digest`.
    """

    scopes: Scopes
    step: int
    parameters: list[Entry]
    gradient_of: Callable[[torch.Tensor], torch.Tensor | None]
    are_gradients_final: bool
    extra_parameters: dict[str, nn.Parameter] = field(default_factory=dict)
    settings: dict[str, object] = field(default_factory=dict)
    factor: float | None = None
    first_call: int = 0


def compare_with_peers(
    channel: AuditChannel, model: AuditedModel, index: ModelIndex, request: AuditRequest
) -> Iterator[Finding]:
    """Post this rank's digest and yield what differs. It waits for the device, but for no rank."""
    context = model.context
    buffers = [entry for entry in index.entries if not (entry.is_parameter or entry.is_alias)]
    entries = request.parameters + buffers
    holder = nn.ParameterDict(request.extra_parameters)  # entries do not keep a module alive
    extra = ModelIndex(holder).parameters if request.extra_parameters else []
    samples = {
        name: take_input_samples(context.group(name))
        for name in ("tp", "cp", "pp")
        if context.layout.size(name) > 1
    }
    tensors, gradients, inputs = _fingerprints(entries + extra, request, samples)

    new = [label for label in tensors if label not in model.tensors]
    earlier = [label for label in map(label_of, buffers) if label in model.tensors]
    changed = [label for label in earlier if tensors.get(label) != model.tensors[label]]
    model.tensors |= tensors
    settings = {SEED: seed_of(context), **dict(_numbers_of_layers(index)), **request.settings}
    mine = Digest(
        rank=context.rank,
        step=request.step,
        calls=channel.calls,
        tensors=tensors,
        gradients=gradients,
        first_call=request.first_call,
        new=new,
        changed=changed,
        settings=settings,
        inputs=inputs,
        factor=request.factor,
    )
    # Stages that were not registered together may be stepping different models.
    is_one_model = model.pipeline is not None
    peers = exchange_digests(
        channel, context, index, mine, request.scopes, stages_share_factor=is_one_model
    )
    is_final = request.are_gradients_final
    for peer in peers:
        comparison = DigestComparison(context, index, entries, extra, samples, is_final, mine, peer)
        yield from comparison.findings()


def _fingerprints(
    entries: list[Entry], request: AuditRequest, samples: dict[str, dict[str, InputSample]]
) -> list[dict[str, Fingerprints]]:
    """The fingerprints of the entries, of their gradients and of the inputs, in one transfer."""
    tensors, gradients = {}, {}
    for entry in entries:
        grad = request.gradient_of(entry.tensor) if entry.tensor.requires_grad else None
        with suppress(ArgumentError):  # a DTensor that is partial has no pieces
            if entry.tensor.layout == torch.strided and not entry.tensor.is_meta:
                tensors[label_of(entry)] = read_pieces(entry.tensor, entry, measure)
                if grad is not None:
                    gradients[label_of(entry)] = read_pieces(grad, entry, measure)
    inputs = {
        group: {key: sample.numbers for key, sample in by_key.items()}
        for group, by_key in samples.items()
    }
    kinds = tensors, gradients, inputs
    found = iter(read([one for kind in kinds for table in kind.values() for one in table.values()]))
    return [
        {label: {key: next(found) for key in table} for label, table in kind.items()}
        for kind in kinds
    ]


def _numbers_of_layers(index: ModelIndex) -> Iterator[tuple[str, str]]:
    """As settings, the numbers that key unnamed layers' initial values and dropout."""
    for chunk in range(len(index.chunks)):
        for path, module in index.modules_of(chunk):
            if isinstance(module, Layer):
                config = module._config
                if not config.is_named and config.expert_index is None:
                    yield f"{NUMBER_OF_LAYER}{chunk}:{path}", config.name
