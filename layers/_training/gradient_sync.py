"""The gradient sums that wait until the end of a step."""

import math
import warnings
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import NamedTuple

import torch
import torch.distributed as dist

from parallel_state import ArgumentError, LayoutWarning, ParallelContext, StateError, current
from parallel_state._runtime import all_gather_json, collective_device, dtype_name, dtype_named
from parallel_state._sharding import is_expert, local, tensor_axis

from .._modules import Layer
from .._ops import gradient_of
from .._state import Entry, Model, ModelIndex, Tie, different_tensors


@dataclass
class _Bucket:
    """Gradients that one all-reduce sums. A rank sends zeros for a parameter that it lacks."""

    context: ParallelContext
    group: str
    # Those that the optimiser has. Between passes, FSDP2's modules may show others.
    parameters: Sequence[torch.Tensor | None]
    sizes: Sequence[int]
    dtype: torch.dtype

    def sum_gradients(self) -> None:
        terms = [None if one is None else _local_gradient(one) for one in self.parameters]
        totals, holders = self.all_reduce(terms)
        for parameter, total, count in zip(self.parameters, totals, holders, strict=True):
            if parameter is None:
                continue
            # An expert that ran nowhere keeps no gradient, so optimisers skip it as in one process.
            if gradient_of(parameter) is None and parameter.requires_grad and count > 0:
                parameter.grad = torch.zeros_like(parameter)
            if (grad := _local_gradient(parameter)) is not None:
                grad.copy_(total.view(grad.shape))

    def all_reduce(
        self, terms: Sequence[torch.Tensor | None]
    ) -> tuple[list[torch.Tensor], torch.Tensor]:
        """Each term's sum over the group, and how many ranks had it."""
        group = self.context.group(self.group)
        gpus = [p.device for p in self.parameters if p is not None and p.is_cuda]
        device = gpus[0] if gpus else collective_device(group)
        flat = torch.zeros(sum(self.sizes) + len(terms), dtype=self.dtype, device=device)
        *totals, holders = flat.split([*self.sizes, len(terms)])
        is_held = torch.tensor([term is not None for term in terms], device="cpu")
        holders.copy_(is_held, non_blocking=True)
        for total, term in zip(totals, terms, strict=True):
            if term is not None:
                total.copy_(term.flatten())
        dist.all_reduce(flat, group=group)
        return totals, holders


class GradientSync:
    """Sums the gradients of tied weights over their stages, and those of experts over `edp`.

    Weights are tied when several stages have the same `name=` or `tie=`; the later copies are set
    to the first. Every rank makes one, after `data_parallel`. `Pipeline` has its own.

    Example:
        sync = layers.GradientSync(model)
        for microbatch in microbatches:
            model(microbatch).sum().backward()
        sync.finish()
        optimizer.step()

    Args:
        model: A module, a list of pipeline chunks, or their DDP or FSDP2 wrappers.
        deferred: Also take over the sums of partial gradients, such as those of sequence
            parallelism, which each backward pass otherwise makes. They are then wrong until
            `finish`.
    """

    def __init__(self, model: Model, *, deferred: bool = False) -> None:
        index = ModelIndex(model)
        if current() is not None:
            index.require_layout("GradientSync")
        _refuse_one_name_in_two_chunks(index)
        index.warn_of_unshared_ties()
        self._defers = deferred
        deferrable = list(filter(_is_deferrable, index.parameters))
        self._partial_sums = [one for entry in deferrable for one in entry.partial_sums]
        self._take_over()

        late = deferrable if deferred else []
        self._buckets: list[_Bucket] = []
        for axis in ("tp", "etp"):
            self._add_bucket(index, axis, [e for e in late if axis in e.spec.partial_axes])
        experts = [entry for entry in index.parameters if "edp" in entry.spec.partial_axes]
        if experts and index.coordinates.sizes["edp"] > 1:
            _warn_of_repeated_tokens(index)
            self._add_bucket(index, "edp", sorted(experts, key=lambda entry: entry.name))
        if (tied := _tied_bucket(index)) is not None:
            self._buckets.append(tied)

    @torch.no_grad()
    def finish(self) -> None:
        """Make the sums, one all-reduce for each group. Call it once, after a step's last pass."""
        if any(partial_sum.is_deferred != self._defers for partial_sum in self._partial_sums):
            raise StateError(
                "A later GradientSync with another deferred= has taken over this model, so this "
                "one would sum its gradients twice or not at all. Use the later one."
            )
        for bucket in self._buckets:
            bucket.sum_gradients()

    def _take_over(self) -> None:
        for partial_sum in self._partial_sums:
            partial_sum.is_deferred = self._defers

    def _add_bucket(self, index: ModelIndex, axis: str, entries: list[Entry]) -> None:
        if entries and index.context is not None and index.coordinates.sizes[axis] > 1:
            bucket = _Bucket(
                index.context,
                group=axis,
                parameters=[entry.tensor for entry in entries],
                sizes=[local(entry.tensor).numel() for entry in entries],
                dtype=_wire_dtype(entry.tensor.dtype for entry in entries),
            )
            self._buckets.append(bucket)


class StepSync(GradientSync):
    """For a caller that runs the passes itself.

    It takes the sums over only during a step, so a model may have several.
    """

    def _take_over(self) -> None:
        pass

    @contextmanager
    def step(self) -> Iterator[None]:
        """Around a step's passes: `finish` them, and do not sum again what earlier steps left."""
        were_deferred = [partial_sum.is_deferred for partial_sum in self._partial_sums]
        earlier = self._set_gradients_aside()
        super()._take_over()
        try:
            yield
            self.finish()
        finally:
            for partial_sum, was_deferred in zip(self._partial_sums, were_deferred, strict=True):
                partial_sum.is_deferred = was_deferred
            for parameter, grad in earlier:
                _local_gradient(parameter).add_(grad)  # type: ignore[union-attr]

    def _set_gradients_aside(self) -> list[tuple[torch.Tensor, torch.Tensor]]:
        summed = {p for bucket in self._buckets for p in bucket.parameters if p is not None}
        earlier = []
        for parameter in summed:
            if (grad := _local_gradient(parameter)) is not None:
                earlier.append((parameter, grad.clone()))
                grad.zero_()
        return earlier


def _local_gradient(parameter: torch.Tensor) -> torch.Tensor | None:
    grad = gradient_of(parameter)
    return None if grad is None else local(grad)


def _is_deferrable(entry: Entry) -> bool:
    """Whether every TP rank holds it whole, and computes a term of its gradient."""
    return bool(entry.partial_sums) and tensor_axis(entry.spec) in entry.spec.replicated_axes


@torch.no_grad()
def _tied_bucket(index: ModelIndex) -> _Bucket | None:
    """The bucket of the tied weights, if this stage takes part. Their copies are made equal."""
    ties = index.ties()
    context = index.context
    if context is None or not ties:
        return None
    _refuse_ambiguous(ties)
    index.require_unique_names()
    mine = {entry.tie: entry.tensor for entry in index.parameters if entry.tie in ties}
    kinds = _agree_on_kinds(index, ties, context)
    group = _group_for(ties, context)
    if group not in context._members:
        return None
    bucket = _Bucket(
        context,
        group,
        parameters=[mine.get(label) for label in ties],
        sizes=[math.prod(kinds[label].shape) for label in ties],
        dtype=_wire_dtype(dtype_named(kind.dtype) for kind in kinds.values()),
    )

    # Only the first stage of each tie sends its values, so the sum is those.
    stage = index.coordinates.ranks["pp"]
    firsts = [local(mine[label]) if tie.stages[0] == stage else None for label, tie in ties.items()]
    values, _ = bucket.all_reduce(firsts)
    for parameter, value in zip(bucket.parameters, values, strict=True):
        if parameter is not None:
            held = local(parameter)
            held.copy_(value.view(held.shape))
    return bucket


class _Kind(NamedTuple):
    """What the copies of a tied weight must have in common."""

    dtype: str
    shape: list[int]  # of the local tensor
    whole_shape: list[int]

    def __str__(self) -> str:
        return f"{self.dtype} of shape {tuple(self.shape)} out of {tuple(self.whole_shape)}"


def _agree_on_kinds(
    index: ModelIndex, ties: dict[str, Tie], context: ParallelContext
) -> dict[str, _Kind]:
    offers = {}
    for entry in index.parameters:
        if entry.tie in ties:
            held = local(entry.tensor)
            shapes = list(held.shape), list(entry.spec.global_shape)
            offers[entry.tie] = _Kind(dtype_name(held.dtype), *shapes)
    kinds: dict[str, _Kind] = {}
    for stage, theirs in enumerate(all_gather_json(offers, context.group("pp"))):
        for label, fields in theirs.items():
            kind = _Kind(*fields)
            if kinds.setdefault(label, kind) != kind:
                raise ArgumentError(
                    f"Stages {ties[label].stages[0]} and {stage} both have {label!r}, which ties "
                    f"them, but as {kinds[label]} and {kind}. Build both alike, or give them "
                    "different names."
                )
    return kinds


def _group_for(ties: dict[str, Tie], context: ParallelContext) -> str:
    """The embedding group if it has every stage with a tie, and otherwise the whole pipeline."""
    table = context._table
    embedding_groups = table.divide(
        table.roles["embedding"], context.layout.ranks(context.rank, "pp")
    )
    in_embedding = {rank for ranks in embedding_groups for rank in ranks}
    tied = {context._members["pp"][stage] for tie in ties.values() for stage in tie.stages}
    return "embedding" if tied <= in_embedding else "pp"


def _refuse_ambiguous(ties: dict[str, Tie]) -> None:
    for label, tie in ties.items():
        if tie.is_ambiguous:
            raise ArgumentError(
                f"Stages {tie.stages} have the name or tie {label!r}, but on one of them it means "
                "two tensors. Assign one Parameter to both there, or give them different names."
            )


def _refuse_one_name_in_two_chunks(index: ModelIndex) -> None:
    named = [entry for entry in index.entries if entry.is_parameter and entry.is_named]
    for first, second in different_tensors(named, key=lambda entry: entry.name):
        if first.chunk != second.chunk:
            raise ArgumentError(
                f"Chunks {first.chunk} and {second.chunk} of this rank both have {first.name!r}, "
                "but a name ties only layers on different ranks. Put one module in both chunks, "
                "or give the layers different names."
            )


def _warn_of_repeated_tokens(index: ModelIndex) -> None:
    context = index.context
    dense = [
        e.module for e in index.entries if isinstance(e.module, Layer) and not is_expert(e.spec)
    ]
    if context is None or not dense:
        return
    if any(getattr(module, "sequence_parallel", False) for module in dense):
        return
    if len(set(context._members["tp"]) & set(context._members["edp"])) > 1:
        warnings.warn(
            "Expert gradients are summed over ranks that are also tensor-parallel peers, and "
            "without sequence parallelism those hold the same tokens, which would count several "
            "times. Pass sequence_parallel=True, or give each peer's experts only its share of the "
            "tokens.",
            LayoutWarning,
            stacklevel=3,
        )


def _wire_dtype(dtypes: Iterable[torch.dtype]) -> torch.dtype:
    return torch.float64 if torch.float64 in dtypes else torch.float32
