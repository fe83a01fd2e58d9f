"""`Coordinates`: what a layer keeps of the context that it was built under."""

import copy
from collections.abc import Mapping

import torch.distributed as dist

from .._errors import ArgumentError, LayoutError, NotInitializedError
from .context import ParallelContext
from .current_context import current, state

_AXES = ("tp", "cp", "dp", "pp", "etp", "ep", "edp")


class Coordinates:
    """A layer's size and rank on each axis, fixed when it is built, and its access to the groups.

    With no context every axis has size 1, unless Megatron's setters say otherwise, or the layer
    is handed a group.
    """

    def __init__(self, context: ParallelContext | None = None) -> None:
        self._taken: dict[str, dist.ProcessGroup] = {}  # the user's own groups, by axis
        if context is None:
            self.context = current()
            self.sizes = _by_axis(state.sizes, default=1)
            self.ranks = _by_axis(state.ranks, default=0)
        else:
            _check_context(context)
            self.context = context
            self.sizes = _by_axis(context._reported.sizes, default=1)
            self.ranks = _by_axis(context._reported.ranks, default=0)

        for axis in ("tp", "etp"):
            if self.ranks[axis] >= self.sizes[axis]:
                raise LayoutError(
                    f"The {axis} rank is set to {self.ranks[axis]}, but the {axis} size is "
                    f"{self.sizes[axis]}. Set the size as well, to more than the rank."
                )
        self._overridden = {axis for axis in _AXES if not self._follows_the_layout(axis)}

    def group(self, axis: str) -> dist.ProcessGroup | None:
        """The group along `axis`, or None if the axis has size 1 and needs no communication."""
        if self.sizes[axis] == 1:
            self.require_up_to_date(axis)
            return None
        if axis in self._taken:
            return self._taken[axis]
        if self.context is None or axis in self._overridden:
            raise NotInitializedError(
                f"This layer is shard {self.ranks[axis]} of {self.sizes[axis]} along {axis} only "
                "because the setters said so, and no such group is initialized: it can hold "
                "weights but cannot run. Build it after initialize_model_parallel() with those "
                "sizes."
            )
        return self.context.group(axis)

    def take_group(self, argument: str, role: str, group: dist.ProcessGroup) -> None:
        """Check a `group` that the user gave against the context's. With no context, use it."""
        if not isinstance(group, dist.ProcessGroup):
            raise ArgumentError(
                f"{argument}={group!r} is not valid. Pass a process group that this rank is in."
            )
        size = self.sizes.get(role)
        if size == group.size() == 1:
            return
        given = tuple(dist.get_process_group_ranks(group))
        if self.context is None and size == 1 and role in ("tp", "cp"):
            self.sizes = self.sizes | {role: group.size()}
            self.ranks = self.ranks | {role: group.rank()}
            self._taken = {**self._taken, role: group}
            return
        own = None if self.context is None else self.context._members.get(role)
        if role in self._taken:
            own = tuple(dist.get_process_group_ranks(self._taken[role]))
        if given != own:
            raise LayoutError(
                f"{argument} has ranks {list(given)}, which is not the {role} group of the "
                "layer's context. Leave it out, or pass the context= that has this group."
            )

    @property
    def has_own_group(self) -> bool:
        """Whether the layer is split over a group of the user's, with no context."""
        return bool(self._taken)

    def require_up_to_date(self, axis: str) -> None:
        """Refuse a layer from before the current layout, if that layout splits `axis`."""
        has_context = self.context is not None and not self.context.is_destroyed
        if not has_context and self.sizes[axis] == 1 and state.sizes.get(axis, 1) > 1:
            raise NotInitializedError(
                "This layer was built before the current layout was initialized, so it is "
                f"unsharded, but it is being run under {axis}={state.sizes[axis]}. Build it after "
                "initialize_model_parallel(), or run it inside use(None) to keep it on one process."
            )

    def __deepcopy__(self, memo: object) -> "Coordinates":
        return copy.copy(self)  # groups are shared, and the tables are never changed in place

    def _follows_the_layout(self, axis: str) -> bool:
        if self.context is None:
            return False
        layout = self.context.layout
        has_its_size = self.sizes[axis] == layout.size(axis)
        return has_its_size and self.ranks[axis] == layout.index(self.context.rank, axis)


def _by_axis(table: Mapping[str, int], default: int) -> dict[str, int]:
    values = {axis: table.get(axis, default) for axis in _AXES}
    values["etp"] = table.get("etp", values["tp"])
    return values


def _check_context(context: ParallelContext) -> None:
    if not isinstance(context, ParallelContext):
        raise ArgumentError(
            f"context={context!r} is not valid. Pass a ParallelContext, or leave it out."
        )
    if context.is_destroyed:
        raise NotInitializedError(f"{context!r} cannot take new layers. Make a new context.")
