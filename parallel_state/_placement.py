"""What a layer keeps of the context that it was built under."""

import torch.distributed as dist

from ._context import ParallelContext
from ._current import current, state
from ._errors import ArgumentError, LayoutError, NotInitializedError

_AXES = ("tp", "cp", "dp", "pp", "etp", "ep", "edp")


class Placement:
    """A layer's size and rank on each axis, fixed when it is built, and its way to the groups.

    With no context every axis has size 1, unless Megatron's setters say otherwise.
    """

    def __init__(self, context: ParallelContext | None = None) -> None:
        if context is not None and not isinstance(context, ParallelContext):
            raise ArgumentError(
                f"context={context!r} is not valid. Pass a ParallelContext, or leave it out."
            )
        if context is not None and context._destroyed:
            raise NotInitializedError(f"{context!r} cannot take new layers. Make a new context.")
        self.context = context or current()
        sizes, ranks = (
            (state.sizes, state.ranks) if context is None else (context._sizes, context._ranks)
        )
        self.sizes = {
            axis: sizes.get(axis, sizes.get("tp", 1) if axis == "etp" else 1) for axis in _AXES
        }
        self.ranks = {
            axis: ranks.get(axis, ranks.get("tp", 0) if axis == "etp" else 0) for axis in _AXES
        }
        for axis in ("tp", "etp"):
            if self.ranks[axis] >= self.sizes[axis]:
                raise LayoutError(
                    f"The {axis} rank is set to {self.ranks[axis]}, but the {axis} size is "
                    f"{self.sizes[axis]}. Set the size as well, to more than the rank."
                )
        truth = self.context
        self._overridden = {
            axis
            for axis in _AXES
            if truth is None
            or (self.sizes[axis], self.ranks[axis])
            != (truth.layout.size(axis), truth.layout.index(truth.rank, axis))
        }

    def group(self, axis: str) -> dist.ProcessGroup | None:
        """The group along `axis`, or None if the axis has size 1 and needs no communication."""
        context = self.context
        if self.sizes[axis] == 1:
            if (context is None or context._destroyed) and state.sizes.get(axis, 1) > 1:
                raise NotInitializedError(
                    "This layer was built before the current layout was initialized, so it is "
                    f"unsharded, but it is being run under {axis}={state.sizes[axis]}. Build it "
                    "after initialize_model_parallel(), or run it inside use(None) to keep it on "
                    "one process."
                )
            return None
        if context is None or axis in self._overridden:
            raise NotInitializedError(
                f"This layer is shard {self.ranks[axis]} of {self.sizes[axis]} along {axis} only "
                "because the setters said so, and no such group is initialized: it can hold "
                "weights but cannot run. Build it after initialize_model_parallel() with those "
                "sizes."
            )
        return context.group(axis)
