"""The current context, which the accessors read and new layers take."""

import multiprocessing
import os
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch.distributed as dist
from torch.utils.data import DataLoader

from .._errors import ArgumentError, NotInitializedError
from .._launch import is_launched_alone
from .._topology import Layout
from .accessor_tables import AccessorTables
from .context import ParallelContext

_PARENT = "parallel_state.parent"  # our key in `_inherited_settings`


class _CurrentState:
    """The current context, with each of its `AccessorTables` as an attribute, for speed.

    Attributes:
        is_hidden: There is no context because of `use(None)`, so this rank is working alone.
    """

    __slots__ = ("buffers", "context", "groups", "is_hidden", "members", "ranks", "sizes", "tables")

    def __init__(self) -> None:
        self.switch(None)

    def switch(
        self,
        context: ParallelContext | None,
        tables: AccessorTables | None = None,
        *,
        is_hidden: bool = False,
    ) -> None:
        """Make `context` current. With none, the accessors read `tables`, or empty ones."""
        self.context = context
        self.is_hidden = is_hidden
        self.tables = context._reported if context else tables or AccessorTables()
        self.sizes, self.ranks = self.tables.sizes, self.tables.ranks
        self.members, self.groups = self.tables.members, self.tables.groups
        self.buffers = self.tables.buffers
        if context is not None:
            _inherited_settings()[_PARENT] = _ForSpawnedChild()

    @property
    def is_child_of_a_rank(self) -> bool:
        """Whether one of several ranks spawned this process, which has no world of its own."""
        has_such_parent = _inherited_settings().get(_PARENT) is True
        is_on_its_own = dist.is_initialized() or os.environ.get("PARALLEL_STATE_LAUNCHER")
        return has_such_parent and not is_on_its_own


class _ForSpawnedChild:
    """Carries state to a spawned child, by being pickled when `multiprocessing` starts one.

    A `DataLoader`'s worker gets this rank's place in the layout. Any other child may be meant as a
    job of its own, and learns only whether its parent is one of several ranks.
    """

    def __reduce__(self) -> tuple[Callable[..., object], tuple[object, ...]]:
        context = current()
        callers = (frame.f_locals.get("self") for frame, _ in traceback.walk_stack(None))
        if context is not None and any(isinstance(caller, DataLoader) for caller in callers):
            tables = AccessorTables(state.sizes, state.ranks, state.members)
            return _take_parents_place, (context.layout, context.rank, tables)
        return bool, (dist.is_initialized() and dist.get_world_size() > 1,)


def _take_parents_place(layout: Layout, rank: int, tables: AccessorTables) -> None:
    context = ParallelContext.offline(layout, rank)
    context._reported = tables
    state.switch(context)


def _inherited_settings() -> dict[str, Any]:
    """The dict that `multiprocessing` hands each child. A fork server's environment is older."""
    return vars(multiprocessing.current_process()).get("_config", {})


state = _CurrentState()


def current() -> ParallelContext | None:
    """The context that accessors read and new layers take, or None."""
    context = state.context
    return None if context is None or context.is_destroyed else context


@contextmanager
def use(context: ParallelContext | None) -> Iterator[ParallelContext | None]:
    """Make a context current for the whole process, until the block ends.

    Example:
        with use(create_context(Layout(8, tp=2))):
            layer = layers.Linear(8, 8, parallel_mode="column")

    Args:
        context: As `create_context` returns it. None hides the current one.
    """
    if context is not None and not isinstance(context, ParallelContext):
        raise ArgumentError(
            f"use() got {context!r}. Pass a ParallelContext, as create_context() returns."
        )
    if context is not None and context.is_destroyed:
        raise NotInitializedError(f"use() got {context!r}. Make a new one with create_context().")
    outer, tables, was_hidden = state.context, state.tables, state.is_hidden
    state.switch(context, is_hidden=context is None)
    try:
        yield context
    finally:
        state.switch(outer, tables, is_hidden=was_hidden)


def require(what: str) -> ParallelContext:
    """The current context, or an error which says why `what` is not there."""
    context = current()
    if context is not None:
        return context
    if state.context is not None:
        raise NotInitializedError(
            f"The {what} is not initialized: its context was destroyed. Call "
            "initialize_model_parallel() again."
        )
    raise NotInitializedError(
        f"The {what} is not initialized: model parallelism was never initialized here. Call "
        "initialize_model_parallel() on every rank first, or enter use(context)."
    )


def is_lone_process() -> bool:
    """Whether no other rank exists, nor is about to."""
    if dist.is_initialized():
        return dist.get_world_size() == 1
    return is_launched_alone(os.environ)
