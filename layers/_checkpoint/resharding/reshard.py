"""`reshard`: the ranks agree on a plan of transfers, and only then move anything."""

import warnings

import torch
import torch.distributed as dist

from parallel_state import ArgumentError
from parallel_state._peers import Peers, world_group
from parallel_state._validation import whole_number

from ..._index import Model, Optimizers, as_chunks
from ..._ops import BoxExchange
from .planner import BUCKET_BYTES, TransferPlanner
from .sides import ReshardSide, TransferPlan


def reshard(
    source: Model | None,
    target: Model | None,
    *,
    source_optimizer: Optimizers | None = None,
    target_optimizer: Optimizers | None = None,
    group: dist.ProcessGroup | None = None,
    bucket_bytes: int = BUCKET_BYTES,
) -> "ReshardPlan":
    """Give `target` the state of `source`, as a save and a load would, from memory to memory.

    The two may have any layouts, on the same, overlapping or separate ranks. Each rank receives
    only what it holds, straight from a rank that has it. If they do not fit, every rank raises
    before anything is written.

    Weights, buffers, FP8 state and modules' extra state always move, and gradients never. Values
    travel in the narrower of the two dtypes, and those that a rank has already are copied locally.
    The source is one model, of one context. The target may share memory with it only where both
    mean the same elements.

    Example:
        refresh = layers.reshard(policy, generator)
        for step in range(steps):
            ...
            refresh()

    Args:
        source, target: Each a module, a list of pipeline chunks, or their DDP or FSDP2 wrappers.
            None on a rank that is not in that model's context.
        source_optimizer, target_optimizer: With both, the optimiser's state and settings move too,
            and so does the random state. Each may be a list.
        group: Every rank of it calls this. It includes both contexts, and is by default the world.
        bucket_bytes: The most that a rank sends at once, and the most that it receives.

    Returns:
        The plan. When every rank calls it, it checks the models afresh and moves their state again,
            so it still works after parameters are offloaded or replaced. It works out new transfers
            only if more than the tensors' values has changed, or replicas have come to differ. Its
            `bytes_sent` and `bytes_received` count this rank's traffic in the last call.
    """
    plan = ReshardPlan((source, source_optimizer), (target, target_optimizer), group, bucket_bytes)
    plan._run()
    return plan


class ReshardPlan:
    """What `reshard` returns, to repeat the move. It holds the models, but none of their tensors.

    Attributes:
        bytes_sent, bytes_received: To and from other ranks, in the last call.
    """

    def __init__(
        self,
        source: tuple[Model | None, Optimizers | None],
        target: tuple[Model | None, Optimizers | None],
        group: dist.ProcessGroup | None,
        bucket_bytes: int,
    ) -> None:
        if group is not None and not isinstance(group, dist.ProcessGroup):
            raise ArgumentError(
                f"group={group!r} is not valid. Pass a process group that this rank is in."
            )
        self._arguments = {
            side: (None if model is None else as_chunks(model), optimizer)
            for side, (model, optimizer) in (("source", source), ("target", target))
        }
        self._group = group
        self._bucket_bytes = bucket_bytes
        self._plan: TransferPlan | None = None
        self.bytes_sent = self.bytes_received = 0

    def __call__(self) -> None:
        """Move the state again. Ranks plan anew only if the old plan no longer holds."""
        self._run()

    def _run(self) -> None:
        peers = Peers.of(self._group or (world_group() if dist.is_initialized() else None))
        with peers.agreeing("reshard()", {"bucket_bytes": self._bucket_bytes}):
            whole_number("bucket_bytes", self._bucket_bytes)
            source, target = self._side("source"), self._side("target")
        with torch.no_grad():
            planner = TransferPlanner(peers, source, target)
            plan = self._plan = planner.plan(self._plan)
            self._move(peers, planner, plan)
        while plan.warnings:
            warnings.warn(plan.warnings.pop(), stacklevel=3)
        if planner.receiver is not None:
            planner.receiver.loader.warn(stacklevel=3)

    def _side(self, name: str) -> ReshardSide | None:
        model, optimizer = self._arguments[name]
        if model is None and optimizer is not None:
            raise ArgumentError(f"reshard() got a {name}_optimizer but no {name}. Pass both.")
        return None if model is None else ReshardSide(name, model, optimizer)

    def _move(self, peers: Peers, planner: TransferPlanner, plan: TransferPlan) -> None:
        exchange = BoxExchange(next(iter(peers.groups()), None))
        if planner.sender is not None:
            planner.sender.add_sends(exchange, plan.requests_to_answer)
        if planner.receiver is not None:
            planner.receiver.add_receives(exchange)
        with torch.inference_mode():  # a model for generation may have been built in it
            exchange.run(self._bucket_bytes)
        self.bytes_sent, self.bytes_received = exchange.traffic()

        def finish() -> None:
            if planner.receiver is not None:
                planner.receiver.loader.finish(plan.generators_alike)

        # Optimiser state and objects go to the user's code, which may raise on one rank.
        if plan.catalog.optimizer or plan.catalog.objects:
            peers.run(finish)
        else:
            finish()
