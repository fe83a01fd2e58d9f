"""Weight gradients that wait for `backward_dw`, or for a pass of their own in a pipeline.

The backward pass does not reach such a weight. It only queues the operands of `grad.T @ tokens`.
The queued products later run as one more backward pass, so their results reach `.grad` through
the same hooks as any gradient: DDP's, FSDP2's and the user's.
"""

import weakref
from collections import deque
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch.autograd.function import BackwardCFunction
from torch.optim import Optimizer

from fp8._casts import Stack
from parallel_state import StateError, _torch_private

from .._backends import Operand, data_of, with_data
from .autocast import without_autocast
from .collectives import AsyncResult, all_gather

_GATHERS_AHEAD = 2  # how many products' gathers run beside the present product

_queues: weakref.WeakSet["WgradQueue"] = weakref.WeakSet()


class Shard(NamedTuple):
    """This rank's rows of an operand. Without a `group` to gather from, they are all of it."""

    rows: Operand
    group: dist.ProcessGroup | None

    def gather(self) -> AsyncResult:
        data = data_of(self.rows)
        return AsyncResult(data) if self.group is None else all_gather(data, self.group, True)


class WgradProduct:
    """A weight's product, `multiply(grad, tokens)`, that has yet to run."""

    def __init__(
        self, multiply: Callable[..., torch.Tensor | None], grad: Shard, tokens: Shard
    ) -> None:
        self._multiply = multiply
        self._shards = [grad, tokens]
        self._versions = self._count_writes()
        self._gathers: list[AsyncResult] = []

    def start_gathers(self) -> None:
        if self._gathers:
            return
        if self._count_writes() != self._versions:
            raise StateError(
                "A layer's input, or its output's gradient, was changed in place between the "
                "backward pass and backward_dw(), which needs both. Change a copy."
            )
        self._gathers = [shard.gather() for shard in self._shards]

    def run(self) -> torch.Tensor | None:
        """Compute the product, and free its operands."""
        self.start_gathers()
        pairs = zip(self._shards, self._gathers, strict=True)
        grad, tokens = (with_data(shard.rows, gather.wait()) for shard, gather in pairs)
        self._shards, self._gathers = [], []
        with without_autocast(data_of(grad)):
            return self._multiply(grad, tokens)

    def _count_writes(self) -> list[int]:
        return [_torch_private.writes_to(data_of(shard.rows)) for shard in self._shards]


class DelayedWgrad(NamedTuple):
    """A queued product, and the parts of the weight that get its rows."""

    product: WgradProduct
    weight: Stack


class WgradQueue:
    """The products that backward passes have left for later, oldest first.

    Attributes:
        is_scheduled: Whether a pipeline runs them, which has FSDP2 wait with its reductions.
        anchor: Stands in for the weights in the graph, which may have no other leaf.
    """

    def __init__(self, *, is_scheduled: bool = False) -> None:
        self.is_scheduled = is_scheduled
        with torch.inference_mode(False):
            self.anchor = torch.empty(0, device="cpu", requires_grad=True)
        self._passes: deque[list[DelayedWgrad]] = deque([[]])  # the last is still being filled
        _queues.add(self)
        _torch_private.hook_optimizers(_before_step)

    def add(self, product: WgradProduct, weight: Stack) -> None:
        """Queue a product, during a backward pass."""
        self._passes[-1].append(DelayedWgrad(product, weight))
        if not self.is_scheduled:
            _torch_private.after_outermost_backward_pass(self._end_pass)

    def take(self) -> list[DelayedWgrad]:
        """Remove the oldest backward pass's products. A pipeline takes them after each."""
        oldest = self._passes.popleft()
        self._end_pass()
        return oldest

    def _end_pass(self) -> None:
        if not self._passes or self._passes[-1]:
            self._passes.append([])

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return WgradQueue, ()  # a copy of a layer has had no backward pass


def can_wait(weight: Stack) -> bool:
    """Whether the weight's gradient may come late: it is made of parameters, or their views.

    The graph of a computed weight could be shared with other tensors, or lead to the input.
    """
    return all(
        _parameter_of(part).is_leaf and not isinstance(part.grad_fn, BackwardCFunction)
        for part in weight
    )


def compute_wgrads(delayed: Sequence[DelayedWgrad]) -> None:
    """Run the products in order, as one backward pass."""
    if not delayed:
        return
    # The nodes form a chain, since all ranks must come to their gathers in one order.
    link = delayed[0].weight[0].new_empty(0, requires_grad=True)
    with torch.enable_grad():
        for index in reversed(range(len(delayed))):
            upcoming = [one.product for one in delayed[index : index + 1 + _GATHERS_AHEAD]]
            link = _WgradNode.apply(upcoming, link, *delayed[index].weight)
    link.backward(link.detach())


class _WgradNode(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: _torch_private.AutogradContext,
        upcoming: list[WgradProduct],
        link: torch.Tensor,
        *weight: torch.Tensor,
    ) -> torch.Tensor:
        ctx.upcoming = upcoming
        ctx.heights = [part.shape[0] for part in weight]
        return weight[0].new_empty(0)

    @staticmethod
    def backward(
        ctx: _torch_private.AutogradContext, _link: torch.Tensor
    ) -> tuple[torch.Tensor | None, ...]:
        for product in ctx.upcoming:
            product.start_gathers()
        return None, None, *split_rows(ctx.upcoming[0].run(), ctx.heights)


def split_rows(whole: torch.Tensor | None, heights: list[int]) -> tuple[torch.Tensor | None, ...]:
    """The gradient of each part of a weight, from that of the whole."""
    if whole is None or len(heights) == 1:
        return (whole,) * len(heights)
    return whole.split(heights)


def require_no_delayed_wgrads(parameters: Iterable[torch.Tensor], reader: str) -> None:
    """Refuse to let `reader` use the gradients of `parameters` while a term of one is queued."""
    delayed = (one for queue in _queues for batch in queue._passes for one in batch)
    waiting = {_parameter_of(part) for one in delayed for part in one.weight}
    if waiting and not waiting.isdisjoint(parameters):
        raise StateError(
            f"{reader} would use gradients that are not complete: a layer with "
            "delay_wgrad_compute=True has had a backward pass without its backward_dw(). Call "
            "that once after each backward pass."
        )


def _parameter_of(part: torch.Tensor) -> torch.Tensor:
    base = None if part.is_leaf else _torch_private.base_of(part)
    return part if base is None else base


@_torch_private.never_compiled
def _before_step(optimizer: Optimizer, _args: object, _kwargs: object) -> None:
    if _torch_private.backward_pass_id() is None:
        parameters = (one for group in optimizer.param_groups for one in group["params"])
        require_no_delayed_wgrads(parameters, f"{type(optimizer).__name__}.step()")
