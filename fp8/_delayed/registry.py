"""The process's registry of FP8 layers, managers and pending updates, all held weakly."""

from __future__ import annotations

import itertools
from collections import Counter
from typing import TYPE_CHECKING
from weakref import WeakKeyDictionary, WeakSet, WeakValueDictionary

from parallel_state import ParallelContext

if TYPE_CHECKING:
    from .manager import Fp8Manager
    from .state import Fp8Meta
    from .unmanaged import PendingUpdate


class Fp8Registry:
    """Finds FP8 state for compiled graphs and autograd callbacks, which cannot be handed it."""

    def __init__(self) -> None:
        self.managers: WeakSet[Fp8Manager] = WeakSet()
        # By backward pass. Autograd's callback holds each, so it goes when its pass ends or fails.
        self.pending_updates: WeakValueDictionary[int | None, PendingUpdate] = WeakValueDictionary()
        # By the number in a layer's handle, which is all that a compiled graph can pass on.
        self.layers: WeakValueDictionary[int, Fp8Meta] = WeakValueDictionary()
        # By context, the user's amax groups that have passed their check: each name, with the axes.
        self.checked_groups: WeakKeyDictionary[ParallelContext, set[object]] = WeakKeyDictionary()
        self._numbers = itertools.count()
        self._built: WeakKeyDictionary[object, Counter[str]] = WeakKeyDictionary()

    def add_layer(self, meta: Fp8Meta) -> int:
        """Register a layer's state, and return its key in `layers`."""
        number = next(self._numbers)
        self.layers[number] = meta
        return number

    def new_identity(self, name: str, context: ParallelContext | None) -> str:
        """`name`, numbered if need be to make it unique: two models, or copies, may share it."""
        built = self._built.setdefault(context or self, Counter())
        built[name] += 1
        return name if built[name] == 1 else f"{name} ({built[name]})"


process_registry = Fp8Registry()
