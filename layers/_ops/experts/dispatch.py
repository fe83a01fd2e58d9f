"""Token dispatch: sending each token to its experts' ranks, and bringing the results back.

No token is dropped. A token has `top_k` slots, one for each of its experts, and a row travels for
each slot. Sums over a token's slots have a fixed order, so a run repeats exactly.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple

import torch
import torch.distributed as dist
import torch.nn.functional as F

from parallel_state import AgreementError
from parallel_state._torch_private import AutogradContext, works_in_place
from parallel_state._validation import name_ranks

from ..._backends import Backend, Slots
from ..checks import refuse_second_derivative
from ..collectives import all_gather
from ..mappings import all_to_all
from .rows import RowGroups, gather_rows, scatter_rows


class DispatchGroups(NamedTuple):
    """The ranks that between them hold one copy of all experts: EP x expert TP."""

    group: dist.ProcessGroup | None
    ep_ranks: list[int]  # the EP rank of each member of the group
    ep_rank: int  # this rank's
    local_experts: int


@dataclass
class Dispatch:
    """Where the rows of one MoE call go. A recomputation reuses it, and asks no other rank.

    Under expert TP, a row goes to every rank that holds a part of its expert. Their results are
    terms of one sum, which the token's own rank makes.

    Attributes:
        slots: Those of the rows before they leave, which are in order of expert.
        rows_by_ep_rank: How many of those rows go to each EP rank.
        received: How many rows come from each member.
        by_expert: Sorts the rows that came by expert. None if they are sorted already.
        groups: How many received rows each of this rank's experts gets.
    """

    ranks: DispatchGroups
    slots: Slots
    rows_by_ep_rank: list[int]
    received: list[int]
    by_expert: torch.Tensor | None
    groups: RowGroups

    @classmethod
    def of(
        cls, experts: torch.Tensor, counts: torch.Tensor, ranks: DispatchGroups, needs_grad: bool
    ) -> Dispatch:
        """Plan the dispatch, on every rank of the group. This is the layer's one wait for the GPU.

        Args:
            experts: [tokens, top_k]. A padding token has the number after the last expert's.
            counts: How many slots each expert has in `experts`.
            needs_grad: Whether the tokens need a gradient. If so, the backward pass sends rows too.
        """
        group = ranks.group
        by_member = F.pad(counts, (0, 1), value=needs_grad)[None]
        if group is not None:
            by_member = all_gather(by_member, group).wait()
        on_host = by_member.cpu()
        _require_same_needs_grad(on_host[:, -1].tolist(), group)
        on_host = on_host[:, :-1].unflatten(1, (-1, ranks.local_experts))
        incoming = by_member[:, :-1].unflatten(1, (-1, ranks.local_experts))[:, ranks.ep_rank]
        rows_by_ep_rank = on_host[0 if group is None else group.rank()].sum(1).tolist()
        received = on_host[:, ranks.ep_rank].sum(1).tolist()

        by_expert = None
        if group is not None and ranks.local_experts > 1:
            own = torch.arange(ranks.local_experts, device=counts.device).repeat(group.size())
            of_row = own.repeat_interleave(incoming.flatten(), output_size=sum(received))
            by_expert = of_row.argsort(stable=True)
        return cls(
            ranks,
            slots=Slots.of(experts, sum(rows_by_ep_rank)),
            rows_by_ep_rank=rows_by_ep_rank,
            received=received,
            by_expert=by_expert,
            groups=RowGroups(on_host[:, ranks.ep_rank].sum(0).tolist(), incoming.sum(0)),
        )

    def to_experts(self, x: torch.Tensor, backend: Backend) -> torch.Tensor:
        """Send this rank's [tokens, hidden], and return its experts' rows, sorted by expert."""
        rows = _TokensToRows.apply(x, self.slots, backend)
        if self.ranks.group is None:
            return rows
        if self._has_shards:
            parts = rows.split(self.rows_by_ep_rank)
            rows = torch.cat([parts[ep_rank] for ep_rank in self.ranks.ep_ranks])
        rows = all_to_all(self.ranks.group, rows, self.received, self._sent)
        return rows if self.by_expert is None else gather_rows(rows, self.by_expert)

    def from_experts(
        self, rows: torch.Tensor, weights: torch.Tensor, backend: Backend
    ) -> torch.Tensor:
        """Send the results back, and sum each token's with its [tokens, top_k] `weights`."""
        if self.by_expert is not None:
            rows = scatter_rows(rows, self.by_expert, len(rows))
        if self.ranks.group is not None:
            rows = all_to_all(self.ranks.group, rows, self._sent, self.received)
        if self._has_shards:
            parts = rows.split(self._sent)
            members = sorted(range(len(parts)), key=self.ranks.ep_ranks.__getitem__)
            shards = len(members) // len(self.rows_by_ep_rank)
            terms = [torch.cat([parts[i] for i in members[n::shards]]) for n in range(shards)]
            rows = torch.stack(terms).sum(0, dtype=rows.dtype)
        return _WeightedSum.apply(rows, weights, self.slots, backend)

    @property
    def _sent(self) -> list[int]:
        return [self.rows_by_ep_rank[ep_rank] for ep_rank in self.ranks.ep_ranks]

    @property
    def _has_shards(self) -> bool:
        return len(self.ranks.ep_ranks) > len(self.rows_by_ep_rank)


def _require_same_needs_grad(need_grads: list[int], group: dist.ProcessGroup | None) -> None:
    if len(set(need_grads)) > 1:
        members = zip(dist.get_process_group_ranks(group), need_grads, strict=True)
        without = [rank for rank, needs_grad in members if not needs_grad]
        raise AgreementError(
            "The input of an MoE needs a gradient on some ranks, but not on "
            f"{name_ranks(without)}, for which the backward pass would wait. Call requires_grad_() "
            "on it, even if it is empty."
        )


class _TokensToRows(torch.autograd.Function):
    """Copies tokens to their slots. `index_select` would sum the gradient unordered, in 16 bits."""

    @staticmethod
    def forward(
        ctx: AutogradContext, x: torch.Tensor, slots: Slots, backend: Backend
    ) -> torch.Tensor:
        ctx.slots, ctx.backend = slots, backend
        return x.index_select(0, slots.slot_of_row // slots.row_of_slot.shape[1])

    @staticmethod
    def backward(ctx: AutogradContext, grad: torch.Tensor) -> tuple[torch.Tensor, None, None]:
        refuse_second_derivative()
        return ctx.backend.sum_slots(grad, ctx.slots, None), None, None


class _WeightedSum(torch.autograd.Function):
    """Sums each token's rows by their weights. It saves the rows, but not the weighted rows."""

    @staticmethod
    @works_in_place
    def forward(
        ctx: AutogradContext,
        rows: torch.Tensor,
        weights: torch.Tensor,
        slots: Slots,
        backend: Backend,
    ) -> torch.Tensor:
        ctx.slots, ctx.backend = slots, backend
        ctx.save_for_backward(rows, weights)
        return backend.sum_slots(rows, slots, weights)

    @staticmethod
    def backward(ctx: AutogradContext, grad: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        refuse_second_derivative()
        rows, weights = ctx.saved_tensors
        return *ctx.backend.sum_slots_backward(grad, rows, ctx.slots, weights), None, None
