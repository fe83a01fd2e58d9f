"""The whole tensors that a rank owns, and their traffic with the ranks that hold the shards."""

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
from .plan import BUCKET_ELEMENTS, Broadcast, Groups, Unit

# Ranks agree on a dtype by its place here. None is a gradient that no rank has.
DTYPES = (None, torch.float16, torch.bfloat16, torch.float32, torch.float64)
# The groups over which a shard may be replicated: the stage's, DDP's, HSDP's and TP's.
_REPLICA_GROUPS = ("tp_dp_cp", "dp_cp", "edp", "inter_dp_cp", "inter_edp", "tp", "etp")


class Slot(NamedTuple):
    """A unit, with what this rank has of it."""

    unit: Unit
    parameter: torch.Tensor | None
    master: Master | None


class Due(NamedTuple):
    """A slot that takes part in this step, and the dtypes in which it travels."""

    slot: Slot
    weight_dtype: torch.dtype
    grad_dtype: torch.dtype


class Masters:
    """Moves gradients to the masters and weights back. Every rank of the stage makes each call."""

    def __init__(self, coordinates: Coordinates) -> None:
        self._coordinates = coordinates
        self._buckets: list[list[Slot]] = []
        self.rank = 0 if self.group is None else self.group.rank()

    @property
    def group(self) -> dist.ProcessGroup | None:
        """The stage's process group, or None if this rank is the whole stage."""
        context = self._coordinates.context
        if context is None or context.size("tp_dp_cp") == 1:
            return None
        return context.group("tp_dp_cp")

    def replica_groups(self) -> Groups:
        """All ranks' groups that may hold replicas, leaving out those of one rank."""
        context = self._coordinates.context
        if context is None:
            return {}
        table = role_table_of(context)
        in_stage = {rank: place for place, rank in enumerate(context.members("tp_dp_cp"))}
        groups: Groups = defaultdict(dict)
        for name in _REPLICA_GROUPS:
            if name in context.roles and context.size(name) > 1:
                for ranks in table.all(table.roles[table.resolve(name)]):
                    if ranks[0] in in_stage:
                        members = tuple(in_stage[rank] for rank in ranks)
                        groups[name].update(dict.fromkeys(members, members))
        return groups

    def add(
        self, units: list[Unit], parameters: dict[str, torch.Tensor]
    ) -> list[tuple[Unit, Master]]:
        """Make the masters that this rank owns, with the current weights, and return them."""
        slots = [self._slot(unit, parameters.get(unit.label)) for unit in units]
        by_bucket: dict[int, list[Slot]] = defaultdict(list)
        for slot in slots:
            by_bucket[slot.unit.bucket].append(slot)
        added = list(by_bucket.values())
        self._buckets += added
        for bucket in self._due(added, dtype_of_gradient=lambda parameter: parameter.dtype):
            self._gather(bucket, with_gradients=False)
        return [(unit, master) for unit, _, master in slots if master]

    def gather(self) -> list[list[Due]]:
        """Give the masters their gradients, and any change that others have made to the weights."""
        due = self._due(self._buckets, _dtype_of_gradient)
        for bucket in due:
            self._gather(bucket, with_gradients=True)
        return due

    def scatter(self, due: list[list[Due]]) -> None:
        """Give all holders the masters' values."""
        for bucket in due:
            self._send_to_roots(bucket)
        if (context := self._coordinates.context) is not None:
            self._broadcast([one for bucket in due for one in bucket], context)

    def highest(self, numbers: list[int]) -> list[int]:
        """The maximum of each number over the stage."""
        if self.group is None or not numbers:
            return numbers
        mine = torch.tensor(numbers, dtype=torch.uint8, device="cpu")
        return Peers.of(self.group).all_reduce(mine, dist.ReduceOp.MAX).tolist()

    def _send_to_roots(self, bucket: list[Due]) -> None:
        exchange = BoxExchange(self.group)
        for (unit, parameter, master), dtype, _ in bucket:
            for move in unit.moves:
                if move.is_from_owner and master is not None:
                    whole = master.tensor.view(unit.sizes)
                    exchange.send(whole[move.in_whole.slices], move.rank, dtype)
                if move.is_from_owner and move.rank == self.rank:
                    exchange.receive(local(parameter)[move.in_local.slices], unit.owner, dtype)
        exchange.run()

    def _broadcast(self, due: list[Due], context: ParallelContext) -> None:
        views: dict[tuple[Broadcast, torch.dtype], list[torch.Tensor]] = defaultdict(list)
        for (unit, parameter, _), dtype, _ in due:
            for move in unit.moves:
                if move.rank == self.rank:
                    for broadcast in move.broadcasts:
                        views[broadcast, dtype].append(local(parameter)[move.in_local.slices])

        # NCCL needs one order on all ranks.
        for broadcast, dtype in sorted(views, key=lambda key: (key[0], DTYPES.index(key[1]))):
            exchange = BoxExchange(context.group(broadcast.group))
            exchange.broadcast(views[broadcast, dtype], broadcast.root, dtype, BUCKET_ELEMENTS)

    def _slot(self, unit: Unit, parameter: torch.Tensor | None) -> Slot:
        if unit.owner != self.rank or parameter is None:
            return Slot(unit, parameter, master=None)
        tensor = torch.zeros(unit.sizes, dtype=torch.float32, device=parameter.device)
        if unit.expert is not None:
            tensor = tensor.squeeze(unit.expert.dim)
        return Slot(unit, parameter, Master(torch.nn.Parameter(tensor), unit.expert))

    def _due(
        self,
        buckets: list[list[Slot]],
        dtype_of_gradient: Callable[[torch.Tensor], torch.dtype | None],
    ) -> list[list[Due]]:
        """The slots that have a gradient on some rank."""
        mine: list[torch.dtype | None] = []
        for _, parameter, _ in (slot for bucket in buckets for slot in bucket):
            if parameter is None:
                mine += None, None
            else:
                mine += parameter.dtype, dtype_of_gradient(parameter)
        agreed = (DTYPES[place] for place in self.highest(list(map(DTYPES.index, mine))))
        due: list[list[Due]] = []
        for bucket in buckets:
            due.append([])
            for slot in bucket:
                weight_dtype = next(agreed)
                grad_dtype = next(agreed)
                if weight_dtype is not None and grad_dtype is not None:
                    due[-1].append(Due(slot, weight_dtype, grad_dtype))
        return due

    def _gather(self, bucket: list[Due], *, with_gradients: bool) -> None:
        exchange = BoxExchange(self.group)
        weights = [self._collect(exchange, one.slot, local, one.weight_dtype) for one in bucket]
        grads = [
            self._collect(exchange, one.slot, _local_gradient, one.grad_dtype)
            for one in bucket
            if with_gradients
        ]
        exchange.run()
        for number, (one, weight) in enumerate(zip(bucket, weights, strict=True)):
            if one.slot.master is not None and weight is not None:
                master = one.slot.master.tensor
                _follow(master, weight.view(master.shape))
                if with_gradients:
                    master.grad = grads[number].view(master.shape).to(master.dtype)  # type: ignore[union-attr]

    def _collect(
        self,
        exchange: BoxExchange,
        slot: Slot,
        local_part: Callable[[torch.Tensor], torch.Tensor],
        dtype: torch.dtype,
    ) -> torch.Tensor | None:
        """On the owner, the whole tensor that `exchange` will fill."""
        unit, parameter, master = slot
        if parameter is None:
            return None
        whole = None if master is None else master.tensor.new_empty(unit.sizes, dtype=dtype)
        for move in unit.moves:
            if move.is_source and move.rank == self.rank:
                exchange.send(local_part(parameter)[move.in_local.slices], unit.owner, dtype)
            if move.is_source and whole is not None:
                exchange.receive(whole[move.in_whole.slices], move.rank, dtype)
        return whole


def _follow(master: torch.Tensor, weight: torch.Tensor) -> None:
    """Keep the master's extra bits wherever it still rounds to the weight."""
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
