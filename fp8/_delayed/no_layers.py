"""Refusing a manager whose model has nothing that can run in FP8.

One pipeline stage may rightly have nothing, and the others need not make a manager at the same
point, or at all. So stages do not wait for each other here: each leaves a note in the store.
"""

from contextlib import suppress

import torch.distributed as dist

from parallel_state import ArgumentError, NotInitializedError, ParallelContext

from .registry import process_registry

NO_LAYERS = (
    "The model of this Fp8Manager has no layer that can run in FP8, so nothing would. Replace each "
    "torch.nn.Linear by a layers.Linear of the same sizes, which loads its state dict, or build "
    "the model from layers.LayerNormLinear, LayerNormMLP or TransformerLayer."
)


class StageNotes:
    """Whether each stage's manager has layers, for those stages that have said."""

    def __init__(self, context: ParallelContext, has_layers: bool) -> None:
        self._context = context
        self._has_layers = has_layers
        name = process_registry.new_identity("Fp8Manager()", context)
        self._keys = [f"{name} on stage {stage}" for stage in range(context.layout.pp)]
        own = self._keys[context.layout.index(context.rank, "pp")]
        with suppress(NotInitializedError, dist.DistError):  # the context is offline, say
            context.group("pp").get_group_store().set(own, "layers" if has_layers else "none")

    def require_layers(self) -> None:
        """Call it after a step, by when every stage has made its manager."""
        if self._has_layers:
            return
        notes = []
        with suppress(NotInitializedError, dist.DistError):
            store = self._context.group("pp").get_group_store()
            if store.check(self._keys):
                notes = store.multi_get(self._keys)
        if set(notes) == {b"none"}:
            raise ArgumentError(NO_LAYERS)
