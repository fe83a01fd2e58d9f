"""Keeping our in-place operations apart from torch's selective activation checkpoints.

Such a checkpoint keeps the results of some operations, which ours may go on to overwrite. Torch
notices that, but not if a collective or a Triton kernel writes. And the recomputation skips a kept
operation, even one that works in place. So whatever works in place in a forward pass has
`@works_in_place`, which shows the checkpoint only its matrix products.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, TypeVar, cast

import torch
from torch.utils import _python_dispatch as dispatch

_F = TypeVar("_F", bound=Callable[..., object])

_PRODUCTS = frozenset(
    f"aten::{name}" for name in ("addmm", "baddbmm", "bmm", "mm", "_scaled_mm", "_scaled_mm_v2")
)


def in_selective_checkpoint() -> bool:
    """Whether a selective checkpoint is running, whose two runs must have the same operations."""
    if not torch._C._len_torch_dispatch_stack():
        return False
    modes = dispatch._get_current_dispatch_mode_stack()
    return any(_is_checkpoint_mode(one) or isinstance(one, _ProductsOnlyMode) for one in modes)


def works_in_place(function: _F) -> _F:
    """Decorate a part of a forward pass that overwrites tensors which it has made.

    A selective checkpoint then sees only its matrix products, and the function gets their copies.
    """

    @functools.wraps(function)
    def call(*args: object, **kwargs: object) -> object:
        if torch.compiler.is_compiling() or not torch._C._len_torch_dispatch_stack():
            return function(*args, **kwargs)
        modes = dispatch._get_current_dispatch_mode_stack()
        checkpoints = [mode for mode in modes if _is_checkpoint_mode(mode)]
        if not checkpoints:
            return function(*args, **kwargs)
        others = [mode for mode in modes if mode not in checkpoints]
        with dispatch._disable_current_modes(), _pushed([*others, _ProductsOnlyMode(checkpoints)]):
            return function(*args, **kwargs)

    return cast(_F, call)


class _ProductsOnlyMode(dispatch.TorchDispatchMode):
    """Takes the place of the checkpoints' modes, and passes only matrix products on to them."""

    def __init__(self, checkpoints: list[dispatch.TorchDispatchMode]) -> None:
        super().__init__()
        self._checkpoints = checkpoints

    def __torch_dispatch__(
        self, operation: torch._ops.OpOverload, _types: object, args: Any = (), kwargs: Any = None
    ) -> object:
        schema = operation._schema
        if schema.name not in _PRODUCTS or schema.is_mutable:
            return operation(*args, **(kwargs or {}))
        with _pushed(self._checkpoints):
            product = operation(*args, **(kwargs or {}))
        return product.clone()


def _is_checkpoint_mode(mode: object) -> bool:
    return any(kind.__module__ == "torch.utils.checkpoint" for kind in type(mode).__mro__)


@contextmanager
def _pushed(modes: list[dispatch.TorchDispatchMode]) -> Iterator[None]:
    """Put modes on the dispatch stack. Entering a checkpoint's would reset its count of calls."""
    for mode in modes:
        dispatch._push_mode(mode)
    try:
        yield
    finally:
        for _ in modes:
            dispatch._pop_mode()
