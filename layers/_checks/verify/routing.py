"""Tokens whose experts differ from one process's by rounding alone.

Between two nearly equal scores, a last bit decides. Such a token is given one process's experts,
so that all that follows can still be compared closely, and it is counted.
"""

from dataclasses import dataclass, field

import torch

_TOKENS_AT_ONCE = 1024


@dataclass
class Routings:
    """Calls of a `MoE`, as its routing hook.

    Attributes:
        reference: One process's calls, or None if these are one process's.
        tolerance: The relative difference that rounding may have made.
    """

    reference: "Routings | None" = None
    tolerance: float = 0.0
    calls: list[tuple[torch.Tensor, torch.Tensor, torch.Tensor]] = field(default_factory=list)
    flipped: int = 0

    def __call__(
        self, x: torch.Tensor, scores: torch.Tensor, experts: torch.Tensor
    ) -> torch.Tensor:
        mine = x.double().cpu(), scores.double().cpu(), experts.cpu()
        if self.reference is None:
            self.calls.append(mine)
            return experts
        known = [torch.cat(parts) for parts in zip(*self.reference.calls, strict=True)]
        if not known or not len(known[0]) or not len(x):
            return experts

        # A token is known by its values, so no convention has to say where it lies in the batch.
        # Its scores tell apart the routers and the steps that have seen the same token.
        keys = torch.cat(known[:2], dim=1)
        parts = torch.cat(mine[:2], dim=1).split(_TOKENS_AT_ONCE)
        twins = torch.cat([torch.cdist(part, keys).argmin(1) for part in parts])
        theirs = [tensor[twins] for tensor in known]
        differs = (mine[2].sort().values != theirs[2].sort().values).any(1)
        is_flipped = (
            differs & self._is_close(mine[0], theirs[0]) & self._is_close(mine[1], theirs[1])
        )
        self.flipped += int(is_flipped.sum())
        return torch.where(is_flipped[:, None], theirs[2], mine[2]).to(experts.device)

    def _is_close(self, found: torch.Tensor, expected: torch.Tensor) -> torch.Tensor:
        return (found - expected).norm(dim=1) <= self.tolerance * expected.norm(dim=1)


def note_of_flips(count: int) -> str:
    if not count:
        return ""
    return (
        f"\nRounding flipped the routing of {count} token{'s' * (count > 1)}, between nearly equal "
        "scores. That is no fault, and the check went on with one process's choice."
    )
