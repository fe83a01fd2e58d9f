"""Load balancing of experts: the auxiliary losses, and the counts that update the bias.

Each loss is a sum over tokens of a term that depends only on the token and its own sequence, so it
does not depend on how the batch is split.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch.autograd.function import FunctionCtx

from parallel_state import _torch_private
from parallel_state._waits import waiting


@dataclass
class BalancingStats:
    """The counts and losses that one `MoE` adds up on this rank during a `Balancer`'s step.

    Attributes:
        tokens: The number of tokens in the global batch, by which each loss is divided.
        scale_gradient: Multiplies the losses' gradient by the factor on the model's own loss.
        counts: How many tokens were routed to each expert, as int64.
        losses: The auxiliary loss and the z-loss, with their coefficients, as float64.
    """

    tokens: float
    scale_gradient: Callable[[torch.Tensor], torch.Tensor]
    counts: torch.Tensor
    losses: torch.Tensor


def will_have_gradients() -> bool:
    """Whether a backward pass may follow this forward pass."""
    if torch.is_grad_enabled():
        return True
    if not _torch_private.inside_autograd_function():
        return False
    # A reentrant checkpoint turns gradients off. Under `no_grad`, its node is in no graph.
    records = (record for record, _ in _torch_private.running_checkpoints())
    outermost: Any = next((one for one in records if isinstance(one, FunctionCtx)), None)
    return outermost is None or bool(outermost.next_functions)


def count_slots(experts: torch.Tensor, size: int) -> torch.Tensor:
    """Count how often each index below `size` occurs. `size` itself marks padding.

    `bincount` would wait for the device.
    """
    flat = experts.flatten()
    return flat.new_zeros(size + 1).scatter_add_(0, flat, torch.ones_like(flat))[:size]


def relative_loads(
    experts: torch.Tensor,
    num_experts: int,
    sequences: tuple[torch.Tensor, int],
    group: dist.ProcessGroup | None,
) -> torch.Tensor:
    """Each expert's load in each token's sequence, as [tokens, experts]. An even load is 1.

    Args:
        experts: [tokens, top_k], with `num_experts` for padding.
        sequences: The index of each token's sequence, and the number of sequences.
        group: The ranks among which the sequences are split.
    """
    of_token, count = sequences
    cells = of_token[:, None] * (num_experts + 1) + experts
    counts = count_slots(cells, count * (num_experts + 1)).view(count, -1)
    if group is not None:
        with waiting("all_reduce", group):
            dist.all_reduce(counts, group=group)
    counts = counts[:, :num_experts].double()
    return (counts * num_experts / counts.sum(1, keepdim=True).clamp(min=1))[of_token]
