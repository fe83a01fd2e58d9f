"""What the process knows of all its FP8 layers. It holds nothing alive."""

import itertools
from collections import Counter
from typing import Any
from weakref import WeakKeyDictionary, WeakSet, WeakValueDictionary

from parallel_state import ParallelContext


class Registry:
    """Finds FP8 state for callers that cannot be handed it."""

    def __init__(self) -> None:
        self.managers: WeakSet[Any] = WeakSet()
        # By backward pass. Autograd's callback holds each, so it goes when its pass ends or fails.
        self.pending_updates: WeakValueDictionary[int | None, Any] = WeakValueDictionary()
        # By the number in a layer's handle, which is all that a compiled graph can pass on.
        self.layers: WeakValueDictionary[int, Any] = WeakValueDictionary()
        # By context, the user's amax groups that have passed their check: each name, with the axes.
        self.checked_groups: WeakKeyDictionary[ParallelContext, set[Any]] = WeakKeyDictionary()
        self._numbers = itertools.count()
        self._built: WeakKeyDictionary[object, Counter[str]] = WeakKeyDictionary()

    def add_layer(self, meta: object) -> int:
        """The number under which `layers` has it."""
        number = next(self._numbers)
        self.layers[number] = meta
        return number

    def new_identity(self, name: str, context: ParallelContext | None) -> str:
        """What ranks call a layer among themselves. Two models, or copies, may share its name."""
        built = self._built.setdefault(context or self, Counter())
        built[name] += 1
        return name if built[name] == 1 else f"{name} ({built[name]})"


process_registry = Registry()
