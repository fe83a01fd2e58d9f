"""Following one process's routing where a token's experts differ by rounding alone.

Between two nearly equal scores, a last bit decides. Such a token is given one process's experts,
so that all that follows can still be compared closely, and it is counted.
"""

from collections import defaultdict
from collections.abc import Hashable

import torch

_TOKENS_AT_ONCE = 1024

# By `MoE`: the tokens, the scores and the chosen experts of each of its calls.
RouterCalls = dict[Hashable, list[tuple[torch.Tensor, torch.Tensor, torch.Tensor]]]


class RoutingReplay:
    """Records the routers' choices in one process, or follows them at a layout's near-ties.

    Args:
        reference: One process's calls, or None if this is that process.
        tolerance: The relative difference that rounding may have made.
    """

    def __init__(self, reference: RouterCalls | None = None, tolerance: float = 0.0) -> None:
        self._reference = reference
        self._tolerance = tolerance
        self.calls: RouterCalls = defaultdict(list)
        self.flipped_tokens = 0

    def route(
        self, name: str, x: torch.Tensor, scores: torch.Tensor, experts: torch.Tensor
    ) -> torch.Tensor:
        """The routing hook of the `MoE` called `name`. Returns the experts to go on with."""
        key = name, x.shape[1], scores.shape[1], experts.shape[1]  # unnamed layers share a name
        mine = x.double().cpu(), scores.double().cpu(), experts.cpu()
        if self._reference is None:
            self.calls[key].append(mine)
            return experts
        known = [torch.cat(parts) for parts in zip(*self._reference.get(key, []), strict=True)]
        if not known or not len(known[0]) or not len(x):
            return experts

        # A token is known by its values, so no convention has to say where it lies in the batch.
        # Its scores tell apart the routers and the steps that have seen the same token.
        keys = torch.cat(known[:2], dim=1)
        parts = torch.cat(mine[:2], dim=1).split(_TOKENS_AT_ONCE)
        nearest = torch.cat([torch.cdist(part, keys).argmin(1) for part in parts])
        theirs = [tensor[nearest] for tensor in known]
        is_flipped = (mine[2].sort().values != theirs[2].sort().values).any(1)
        for found, expected in zip(mine[:2], theirs[:2], strict=True):
            is_flipped &= (found - expected).norm(dim=1) <= self._tolerance * expected.norm(dim=1)
        self.flipped_tokens += int(is_flipped.sum())
        return torch.where(is_flipped[:, None], theirs[2], mine[2]).to(experts.device)
