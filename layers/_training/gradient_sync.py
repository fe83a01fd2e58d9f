"""The gradient sums that wait until the end of a step."""

import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist

from parallel_state._collectives import all_gather_json, collective_device
from parallel_state._current import current
from parallel_state._dtensor import local
from parallel_state._errors import ArgumentError, StateError

from .._modules.base import Layer
from .inventory import Entry, Inventory, Model, at_rest, gradient_of


@dataclass
class _Bucket:
    """Gradients that one all-reduce sums.

    A rank sends zeros for a parameter that it does not hold.
    """

    group: str
    parameters: Sequence[torch.Tensor | None]
    sizes: Sequence[int]
    dtype: torch.dtype


class GradientSync:
    """Sums the gradients of tied weights over their stages, and those of experts over `edp`.

    Weights are tied when layers on several stages have the same `name=`; the later copies are set
    to the first. Every rank makes one, after `data_parallel`. `Pipeline` has its own.

    Args:
        deferred: Also take over the sums of sequence-parallel gradients, which layers otherwise
            make in every backward pass. They are then wrong until `finish`.
    """

    def __init__(self, model: Model, *, deferred: bool = False) -> None:
        self._inventory = inventory = at_rest(model)
        if current() is not None:
            inventory.require_layout("GradientSync")
        _refuse_ties_within_a_rank(inventory)
        entries, sizes = inventory.parameters(), inventory.placement.sizes
        self._buckets: list[_Bucket] = []
        modules = [entry.module for entry in entries if isinstance(entry.module, Layer)]
        self._deferred: dict[Any, frozenset[str]] = {
            m: frozenset(_deferrable(m) if deferred else ()) for m in modules
        }
        self._take_over()
        late = [
            entry
            for entry in entries
            if entry.path.rpartition(".")[2] in self._deferred.get(entry.module, ())
        ]
        self._add("tp", [entry for entry in late if not entry.is_expert])
        self._add("etp", [entry for entry in late if entry.is_expert])
        if sizes["edp"] > 1 and any(entry.is_expert for entry in entries):
            _warn_of_repeated_tokens(inventory)
            self._add(
                "edp",
                sorted(
                    (entry for entry in entries if entry.is_expert), key=lambda entry: entry.name
                ),
            )
        if ties := inventory.ties():
            self._tie(ties)

    @torch.no_grad()
    def finish(self) -> None:
        """Make the sums, one all-reduce for each group.

        Call it once a step, after the last backward pass.
        """
        if any(module._deferred != names for module, names in self._deferred.items()):
            raise StateError(
                "A later GradientSync with another deferred= has taken over this model, so this "
                "one would sum its gradients twice or not at all. Use the later one."
            )
        for bucket in self._buckets:
            grads = [None if p is None else gradient_of(p) for p in bucket.parameters]
            totals, holders = self._sum(bucket, grads)
            for parameter, grad, total, count in zip(
                bucket.parameters, grads, totals, holders, strict=True
            ):
                # An expert that ran nowhere keeps no gradient, as in one process, so optimisers
                # skip it.
                if grad is None and parameter is not None and parameter.requires_grad and count > 0:
                    grad = parameter.grad = torch.zeros_like(parameter)
                if grad is not None:
                    local(grad).copy_(total.view(local(grad).shape))

    def _take_over(self) -> None:
        for module, names in self._deferred.items():
            module._deferred = names

    def _add(self, group: str, entries: list[Entry]) -> None:
        if tensors := [entry.tensor for entry in entries]:
            self._buckets.append(
                _Bucket(
                    group,
                    tensors,
                    [local(t).numel() for t in tensors],
                    _wire_dtype([t.dtype for t in tensors]),
                )
            )

    @torch.no_grad()
    def _tie(self, ties: dict[str, list[int]]) -> None:
        inventory, context = self._inventory, self._inventory.context
        if context is None:
            return
        inventory.require_unique_names()
        mine = {entry.name: entry.tensor for entry in inventory.parameters() if entry.name in ties}
        kinds: dict[str, list[str | list[int]]] = {}
        offers = {name: [str(tensor.dtype), local(tensor).shape] for name, tensor in mine.items()}
        for stage, theirs in enumerate(all_gather_json(offers, context.group("pp"))):
            for name, kind in theirs.items():
                if kinds.setdefault(name, kind) != kind:
                    raise ArgumentError(
                        f"Stages {ties[name][0]} and {stage} both have {name!r}, which ties them, "
                        f"but as {kinds[name]} and {kind}. Build both alike, or give them "
                        "different names."
                    )
        table, pipeline = context._table, context._members["pp"]
        ends = [
            rank
            for part in table.divide(
                table.roles["embedding"], context.layout.ranks(context.rank, "pp")
            )
            for rank in part
        ]
        group = (
            "embedding"
            if all(pipeline[stage] in ends for stages in ties.values() for stage in stages)
            else "pp"
        )
        if group not in context._members:
            return
        dtype = _wire_dtype(
            [getattr(torch, str(kind[0]).removeprefix("torch.")) for kind in kinds.values()]
        )
        sizes = [torch.Size(kinds[name][1]).numel() for name in ties]  # type: ignore[arg-type]
        bucket = _Bucket(group, [mine.get(name) for name in ties], sizes, dtype)
        self._buckets.append(bucket)
        stage = inventory.placement.ranks["pp"]
        firsts = [mine.get(name) if stages[0] == stage else None for name, stages in ties.items()]
        for parameter, value in zip(bucket.parameters, self._sum(bucket, firsts)[0], strict=True):
            if parameter is not None:
                local(parameter).copy_(value.view(local(parameter).shape))

    def _sum(
        self, bucket: _Bucket, terms: Sequence[torch.Tensor | None]
    ) -> tuple[list[torch.Tensor], torch.Tensor]:
        """Each term's sum over the bucket's group, and how many ranks had it."""
        group = self._inventory.context.group(bucket.group)  # type: ignore[union-attr]
        held = [p for p in bucket.parameters if p is not None and p.is_cuda]
        device = held[0].device if held else collective_device(group)
        flat = torch.zeros(sum(bucket.sizes) + len(terms), dtype=bucket.dtype, device=device)
        *totals, holders = flat.split([*bucket.sizes, len(terms)])
        holders.copy_(
            torch.tensor([term is not None for term in terms], device="cpu"), non_blocking=True
        )
        for total, term in zip(totals, terms, strict=True):
            if term is not None:
                total.copy_(local(term).flatten())
        dist.all_reduce(flat, group=group)
        return totals, holders


class StepSync(GradientSync):
    """For a caller that runs the passes itself.

    It holds the model only during a step, so a model may have several.
    """

    def _take_over(self) -> None:
        pass

    @contextmanager
    def step(self) -> Iterator[None]:
        """Around a step's passes: `finish` them, and do not sum again what earlier steps left."""
        parameters = {p for bucket in self._buckets for p in bucket.parameters if p is not None}
        earlier = {
            p: local(grad).clone() for p in parameters if (grad := gradient_of(p)) is not None
        }
        for parameter in earlier:
            local(gradient_of(parameter)).zero_()
        before = {module: module._deferred for module in self._deferred}
        super()._take_over()
        try:
            yield
            self.finish()
        finally:
            for module, names in before.items():
                module._deferred = names
            for parameter, grad in earlier.items():
                local(gradient_of(parameter)).add_(grad)


def _refuse_ties_within_a_rank(inventory: Inventory) -> None:
    owners: dict[str, tuple[int, torch.Tensor]] = {}
    for index, chunk in enumerate(inventory.chunks if len(inventory.chunks) > 1 else ()):
        for entry in (entry for entry in Inventory(chunk).parameters() if entry.is_named):
            first, tensor = owners.setdefault(entry.name, (index, entry.tensor))
            if first != index and tensor is not entry.tensor:
                raise ArgumentError(
                    f"Chunks {first} and {index} of this rank both have {entry.name!r}, but a name "
                    "ties only layers on different ranks. Put one module in both chunks, or give "
                    "the layers different names."
                )


def _warn_of_repeated_tokens(inventory: Inventory) -> None:
    context = inventory.context
    dense = [e.module for e in inventory.entries if isinstance(e.module, Layer) and not e.is_expert]
    if (
        context is None
        or not dense
        or any(getattr(module, "sequence_parallel", False) for module in dense)
    ):
        return
    if len(set(context._members["tp"]) & set(context._members["edp"])) > 1:
        warnings.warn(
            "Expert gradients are summed over ranks that are also tensor-parallel peers, and "
            "without sequence parallelism those hold the same tokens, which would count several "
            "times. Pass sequence_parallel=True, or give each peer's experts only its share of the "
            "tokens.",
            stacklevel=3,
        )


def _deferrable(layer: Layer) -> list[str]:
    """Parameters that every TP rank holds whole and computes a term of the gradient for."""
    return [
        name
        for name, spec in layer.shard_specs.items()
        if spec.partial_grad and spec.pieces[0].holders is None
    ]


def _wire_dtype(dtypes: list[torch.dtype]) -> torch.dtype:
    return torch.float64 if torch.float64 in dtypes else torch.float32
