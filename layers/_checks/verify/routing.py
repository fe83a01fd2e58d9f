"""Following one process's routing where a token's experts differ by rounding alone.

Between two nearly equal scores, a last bit decides. Such a token is given one process's experts,
so that all that follows can still be compared closely, and it is counted. A `MoE` has a hook for
this. A converted model has its own router, so there we take over the calls of `topk`.
"""

from collections import defaultdict
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import torch
from torch import nn
from torch.overrides import TorchFunctionMode

from ..._convert import is_converted_experts
from .step_record import first_of

_TOKENS_AT_ONCE = 1024

# By router: the tokens, the scores and the chosen experts of each of its calls.
RouterCalls = dict[Hashable, list[tuple[torch.Tensor, torch.Tensor, torch.Tensor]]]


def is_converted_mixture(module: nn.Module) -> bool:
    """Whether `module` calls a router of its own, and a converted stack of experts."""
    return any(map(is_converted_experts, module.children()))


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
        self._modes: dict[nn.Module, _ReplayingTopK] = {}  # of the mixtures that are running

    def enter(self, name: Hashable, mixture: nn.Module, args: object) -> None:
        """A forward pre-hook of a converted mixture, whose calls of `topk` then go to `route`."""
        if isinstance(x := first_of(args), torch.Tensor):
            self._modes[mixture] = _ReplayingTopK(self, name, x).__enter__()

    def leave(self, module: nn.Module, *_: object) -> None:
        """The forward hook that ends `enter`. It must be called after an exception too."""
        if (mode := self._modes.pop(module, None)) is not None:
            mode.__exit__(None, None, None)

    def route(
        self, name: Hashable, x: torch.Tensor, scores: torch.Tensor, experts: torch.Tensor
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


class _ReplayingTopK(TorchFunctionMode):
    """Passes each `topk` of the scores of the tokens `x` through `RoutingReplay.route`.

    The router then computes its weights from that choice, in its own way. It may choose several
    times, as DeepSeek's does: groups first, and then experts.
    """

    def __init__(self, replay: RoutingReplay, name: Hashable, x: torch.Tensor) -> None:
        super().__init__()
        self._replay = replay
        self._name = name
        self._tokens = x.detach().flatten(0, -2)
        self._leading_shapes = x.shape[:-1], self._tokens.shape[:-1]
        self._choices = 0

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        result = func(*args, **kwargs)
        if func not in (torch.topk, torch.Tensor.topk):
            return result
        given = dict(zip(("input", "k", "dim", "largest"), args, strict=False)) | kwargs
        scores = given["input"]
        is_by_token = scores.shape[:-1] in self._leading_shapes
        is_along_last = given.get("dim", -1) in (-1, scores.dim() - 1)
        if not (is_by_token and is_along_last and given.get("largest", True)):
            return result
        self._choices += 1
        finite = scores.detach().flatten(0, -2).nan_to_num(neginf=0.0)  # closed groups have -inf
        name = self._name, self._choices
        chosen = self._replay.route(name, self._tokens, finite, result.indices.flatten(0, -2))
        chosen = chosen.view_as(result.indices)
        return type(result)((scores.gather(-1, chosen), chosen))
