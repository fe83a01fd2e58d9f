"""The fp32 masters that a rank owns, and their exchange with the ranks that hold the shards."""

from collections import defaultdict
from collections.abc import Callable
from typing import NamedTuple

import torch
import torch.distributed as dist

from parallel_state import ParallelContext
from parallel_state._groups import Coordinates, role_table_of
from parallel_state._peers import Peers
from parallel_state._sharding import local

from ...._index import Master
from ...._ops import BoxExchange, gradient_of
from .plan import BUCKET_ELEMENTS, Broadcast, ReplicaGroups, UpdateUnit

# Ranks agree on a dtype by its index here. None stands for a gradient that no rank has.
DTYPES = (None, torch.float16, torch.bfloat16, torch.float32, torch.float64)
# The groups over which a shard may be replicated: the stage's, DDP's, HSDP's and TP's.
_REPLICA_GROUPS = ("tp_dp_cp", "dp_cp", "edp", "inter_dp_cp", "inter_edp", "tp", "etp")


class LocalUnit(NamedTuple):
    """An `UpdateUnit`, with its parameter if this rank holds it, and its master if it owns it."""

    unit: UpdateUnit
    parameter: torch.Tensor | None
    master: Master | None


class ActiveUnit(NamedTuple):
    """A unit that has a gradient in this step, and the dtypes in which it is sent."""

    local: LocalUnit
    weight_dtype: torch.dtype
    grad_dtype: torch.dtype


class MasterExchange:
    """Sends gradients to the masters and weights back. All ranks of the stage make each call."""

    def __init__(self, coordinates: Coordinates) -> None:
        self._coordinates = coordinates
        self._buckets: list[list[LocalUnit]] = []
        self.rank = 0 if self.group is None else self.group.rank()

    @property
    def group(self) -> dist.ProcessGroup | None:
        """The stage's process group, or None if this rank is the whole stage."""
        context = self._coordinates.context
        if context is None or context.size("tp_dp_cp") == 1:
            return None
        return context.group("tp_dp_cp")

    def replica_groups(self) -> ReplicaGroups:
        """The stage's groups over which a shard may be replicated, except those of one rank."""
        context = self._coordinates.context
        if context is None:
            return {}
        table = role_table_of(context)
        in_stage = {rank: place for place, rank in enumerate(context.members("tp_dp_cp"))}
        groups: ReplicaGroups = defaultdict(dict)
        for name in _REPLICA_GROUPS:
            if name in context.roles and context.size(name) > 1:
                for ranks in table.all(table.roles[table.resolve(name)]):
                    if ranks[0] in in_stage:
                        members = tuple(in_stage[rank] for rank in ranks)
                        groups[name].update(dict.fromkeys(members, members))
        return groups

    def add(
        self, units: list[UpdateUnit], parameters: dict[str, torch.Tensor]
    ) -> list[tuple[UpdateUnit, Master]]:
        """Make the masters that this rank owns, with the current weights, and return them."""
        local_units = [self._local_unit(unit, parameters.get(unit.label)) for unit in units]
        by_bucket: dict[int, list[LocalUnit]] = defaultdict(list)
        for local_unit in local_units:
            by_bucket[local_unit.unit.bucket].append(local_unit)
        added = list(by_bucket.values())
        self._buckets += added
        for bucket in self._active(added, dtype_of_gradient=lambda parameter: parameter.dtype):
            self._gather(bucket, with_gradients=False)
        return [(unit, master) for unit, _, master in local_units if master]

    def gather(self) -> list[list[ActiveUnit]]:
        """Give the masters their gradients, and any change that others have made to the weights."""
        active = self._active(self._buckets, _dtype_of_gradient)
        for bucket in active:
            self._gather(bucket, with_gradients=True)
        return active

    def scatter(self, active: list[list[ActiveUnit]]) -> None:
        """Send the masters' updated values to every rank that holds a shard of them."""
        for bucket in active:
            self._send_to_roots(bucket)
        if (context := self._coordinates.context) is not None:
            self._broadcast([one for bucket in active for one in bucket], context)

    def _send_to_roots(self, bucket: list[ActiveUnit]) -> None:
        exchange = BoxExchange(self.group)
        for (unit, parameter, master), dtype, _ in bucket:
            for move in unit.moves:
                if move.is_from_owner and master is not None:
                    whole = master.tensor.view(unit.sizes)
                    exchange.send(whole[move.in_whole.slices], move.rank, dtype)
                if move.is_from_owner and move.rank == self.rank:
                    exchange.receive(local(parameter)[move.in_local.slices], unit.owner, dtype)
        exchange.run()

    def _broadcast(self, active: list[ActiveUnit], context: ParallelContext) -> None:
        views: dict[tuple[Broadcast, torch.dtype], list[torch.Tensor]] = defaultdict(list)
        for (unit, parameter, _), dtype, _ in active:
            for move in unit.moves:
                if move.rank == self.rank:
                    for broadcast in move.broadcasts:
                        views[broadcast, dtype].append(local(parameter)[move.in_local.slices])

        # NCCL needs one order on all ranks.
        for broadcast, dtype in sorted(views, key=lambda key: (key[0], DTYPES.index(key[1]))):
            exchange = BoxExchange(context.group(broadcast.group))
            exchange.broadcast(views[broadcast, dtype], broadcast.root, dtype, BUCKET_ELEMENTS)

    def _local_unit(self, unit: UpdateUnit, parameter: torch.Tensor | None) -> LocalUnit:
        if unit.owner != self.rank or parameter is None:
            return LocalUnit(unit, parameter, master=None)
        tensor = torch.zeros(unit.sizes, dtype=torch.float32, device=parameter.device)
        if unit.expert is not None:
            tensor = tensor.squeeze(unit.expert.dim)
        return LocalUnit(unit, parameter, Master(torch.nn.Parameter(tensor), unit.expert))

    def _active(
        self,
        buckets: list[list[LocalUnit]],
        dtype_of_gradient: Callable[[torch.Tensor], torch.dtype | None],
    ) -> list[list[ActiveUnit]]:
        """Agree on which units have a gradient on some rank, and on their dtypes."""
        mine: list[torch.dtype | None] = []
        for _, parameter, _ in (local_unit for bucket in buckets for local_unit in bucket):
            if parameter is None:
                mine += None, None
            else:
                mine += parameter.dtype, dtype_of_gradient(parameter)
        codes = torch.tensor(list(map(DTYPES.index, mine)), dtype=torch.uint8, device="cpu")
        if mine:
            codes = Peers.of(self.group).all_reduce(codes, dist.ReduceOp.MAX)
        agreed = (DTYPES[code] for code in codes.tolist())
        active: list[list[ActiveUnit]] = []
        for bucket in buckets:
            active.append([])
            for local_unit in bucket:
                weight_dtype = next(agreed)
                grad_dtype = next(agreed)
                if weight_dtype is not None and grad_dtype is not None:
                    active[-1].append(ActiveUnit(local_unit, weight_dtype, grad_dtype))
        return active

    def _gather(self, bucket: list[ActiveUnit], *, with_gradients: bool) -> None:
        exchange = BoxExchange(self.group)
        weights = [self._collect(exchange, one.local, local, one.weight_dtype) for one in bucket]
        grads = [
            self._collect(exchange, one.local, _local_gradient, one.grad_dtype)
            for one in bucket
            if with_gradients
        ]
        exchange.run()
        for number, (one, weight) in enumerate(zip(bucket, weights, strict=True)):
            if one.local.master is not None and weight is not None:
                master = one.local.master.tensor
                _refresh_master(master, weight.view(master.shape))
                if with_gradients:
                    master.grad = grads[number].view(master.shape).to(master.dtype)  # type: ignore[union-attr]

    def _collect(
        self,
        exchange: BoxExchange,
        local_unit: LocalUnit,
        local_part: Callable[[torch.Tensor], torch.Tensor],
        dtype: torch.dtype,
    ) -> torch.Tensor | None:
        """Add a unit's shards to `exchange`. On the owner, return the tensor that they fill."""
        unit, parameter, master = local_unit
        if parameter is None:
            return None
        whole = None if master is None else master.tensor.new_empty(unit.sizes, dtype=dtype)
        for move in unit.moves:
            if move.is_source and move.rank == self.rank:
                exchange.send(local_part(parameter)[move.in_local.slices], unit.owner, dtype)
            if move.is_source and whole is not None:
                exchange.receive(whole[move.in_whole.slices], move.rank, dtype)
        return whole


def _refresh_master(master: torch.Tensor, weight: torch.Tensor) -> None:
    """Copy `weight` to `master`, but keep the master's extra bits where it rounds to the weight."""
    if weight.dtype == torch.float64:
        master.data = weight
    else:
        master.copy_(torch.where(master.to(weight.dtype) == weight, master, weight))


def _dtype_of_gradient(parameter: torch.Tensor) -> torch.dtype | None:
    # A frozen parameter may still have its `main_grad`, full of zeros.
    grad = gradient_of(parameter) if parameter.requires_grad else parameter.grad
    return None if grad is None else grad.dtype


def _local_gradient(parameter: torch.Tensor) -> torch.Tensor:
    grad = gradient_of(parameter)
    return torch.zeros_like(local(parameter)) if grad is None else local(grad).to_dense()
