"""Refusing an `Fp8Manager` whose model has no layer that can run in FP8.

One pipeline stage may rightly have nothing, and the others need not make a manager at the same
point, or at all. So stages do not wait for each other here: each sets a key in the store.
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


class StageLayerCheck:
    """Tells the other pipeline stages, through the store, whether this one has FP8 layers."""

    def __init__(self, context: ParallelContext, has_layers: bool) -> None:
        self._context = context
        self._has_layers = has_layers
        name = process_registry.new_identity("Fp8Manager()", context)
        self._keys = [f"{name} on stage {stage}" for stage in range(context.layout.pp)]
        own = self._keys[context.layout.index(context.rank, "pp")]
        with suppress(NotInitializedError, dist.DistError):  # an offline context has no store
            context.group("pp").get_group_store().set(own, "layers" if has_layers else "none")

    def require_layers(self) -> None:
        """Raise if no stage has FP8 layers. Only after a step has every stage made its manager."""
        if self._has_layers:
            return
        answers = []
        with suppress(NotInitializedError, dist.DistError):
            store = self._context.group("pp").get_group_store()
            if store.check(self._keys):
                answers = store.multi_get(self._keys)
        if set(answers) == {b"none"}:
            raise ArgumentError(NO_LAYERS)
