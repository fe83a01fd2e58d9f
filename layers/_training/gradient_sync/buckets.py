"""`Bucket`: gradients that are flattened into one buffer and summed by one all-reduce."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch import nn

from fp8._delayed import Fp8Meta, share_amaxes
from parallel_state import ParallelContext, StateError
from parallel_state._groups import audit_channel_of, peers_of
from parallel_state._peers import Finding, collective_device
from parallel_state._sharding import is_dtensor, local
from parallel_state._waits import waiting

from ..._index import Entry
from ..._ops import gradient_of


class BucketMember(NamedTuple):
    """A parameter of a bucket, and its tensor as the optimiser has it."""

    entry: Entry
    tensor: torch.Tensor

    def require_not_replaced(self) -> None:
        if is_dtensor(self.tensor):  # between passes, FSDP2's module may show a gathered one
            return
        now = getattr(self.entry.module, self.entry.key, None)
        if isinstance(now, nn.Parameter) and now is not self.tensor and now.requires_grad:
            raise StateError(
                f"{self.entry.name} has been replaced since the GradientSync or Pipeline was "
                "made, so its gradient would not be summed. Make that after loading and wrapping "
                "the model."
            )


@dataclass
class Bucket:
    """Parameters whose gradients are summed over a group. A rank sends zeros for one it lacks.

    Attributes:
        fp8_layers: The tied layers, which also share their amaxes: each one's number of products,
            and its state if this stage has it.
    """

    context: ParallelContext
    group: str
    members: Sequence[BucketMember | None]
    sizes: Sequence[int]
    dtype: torch.dtype
    fp8_layers: Sequence[tuple[int, Fp8Meta | None]] = ()

    def sum_gradients(self) -> None:
        terms = [None if one is None else local_gradient(one.tensor) for one in self.members]
        with peers_of(self.context, self.group).step_call("GradientSync.finish()"):
            totals, holders = self.all_reduce(terms)
        for member, total, count in zip(self.members, totals, holders, strict=True):
            if member is None:
                continue
            member.require_not_replaced()
            # An expert that ran nowhere keeps no gradient, so optimisers skip it as in one process.
            if gradient_of(member.tensor) is None and count > 0:
                _start_gradient(member, self.context)
            if (grad := local_gradient(member.tensor)) is not None:
                grad.copy_(total.view(grad.shape))
        if self.fp8_layers:
            share_amaxes(self.fp8_layers, self.context.group(self.group))

    def all_reduce(
        self, terms: Sequence[torch.Tensor | None]
    ) -> tuple[list[torch.Tensor], torch.Tensor]:
        """Sum each term over the group. Returns the sums, and how many ranks had each term."""
        group = self.context.group(self.group)
        gpus = [one.tensor.device for one in self.members if one and one.tensor.is_cuda]
        device = gpus[0] if gpus else collective_device(group)
        flat = torch.zeros(sum(self.sizes) + len(terms), dtype=self.dtype, device=device)
        *totals, holders = flat.split([*self.sizes, len(terms)])
        is_held = torch.tensor([term is not None for term in terms], device="cpu")
        holders.copy_(is_held, non_blocking=True)
        for total, term in zip(totals, terms, strict=True):
            if term is not None:
                total.copy_(term.flatten())
        with waiting("all_reduce", group):
            dist.all_reduce(flat, group=group)
        return totals, holders


def local_gradient(parameter: torch.Tensor) -> torch.Tensor | None:
    """This rank's shard of a gradient. A sparse one is made dense, to take other ranks' terms."""
    if parameter.grad is not None and parameter.grad.is_sparse:
        parameter.grad = parameter.grad.to_dense()
    grad = gradient_of(parameter)
    return None if grad is None else local(grad)


def reduce_dtype(dtypes: Iterable[torch.dtype]) -> torch.dtype:
    return torch.float64 if torch.float64 in dtypes else torch.float32


def _start_gradient(member: BucketMember, context: ParallelContext) -> None:
    """Give zeros to a parameter that has a gradient only on other ranks, or report it as frozen."""
    if member.tensor.requires_grad:
        member.tensor.grad = torch.zeros_like(member.tensor)
    elif (channel := audit_channel_of(context)) is not None:
        message = (
            f"{member.entry.name} is frozen on rank {dist.get_rank()}, but its copy on another "
            "has a gradient, so the two drift apart. In one process they are one tensor: freeze "
            "every copy, or none."
        )
        channel.report(Finding("ties", message))
