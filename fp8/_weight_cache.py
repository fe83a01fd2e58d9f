"""`cache_weights`: casting each weight once for all the microbatches of a step."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager

from torch import nn
from torch.optim.optimizer import register_optimizer_step_post_hook

from parallel_state import _torch_private
from parallel_state._sharding import is_dtensor

from ._casts import WeightCache
from ._delayed import Fp8Meta, fp8_layers, root_of


@contextmanager
def cache_weights(model: nn.Module | Iterable[nn.Module]) -> Iterator[None]:
    """Cast each of the model's weights to FP8 once, and use that cast until the scope ends.

    Results and amaxes are those without the cache. It holds up to two bytes for each element of a
    weight. Weights that FSDP2 manages, stacks of experts, compiled layers, selective checkpoints
    and delayed scaling without an `Fp8Manager` are still cast on every call.

    Example:
        with fp8.cache_weights(model), fp8.autocast():
            for microbatch in microbatches:
                model(microbatch).sum().backward()
        optimizer.step()

    Args:
        model: A module, a DDP or FSDP2 wrapper, or a list of pipeline chunks. Its weights must not
            change inside the scope. As a safeguard, any optimiser's step empties the cache, and a
            layer that finds a weight changed in place raises a `StateError`. Nothing sees a write
            through `.data`.
    """
    # A layer that an outer scope already caches stays with that scope.
    metas = [meta for meta in _cacheable(root_of(model)) if meta.weight_cache is None]

    def empty_caches(*_: object) -> None:
        for meta in metas:
            meta.weight_cache = WeightCache(meta.name)

    empty_caches()
    try:
        # Fused optimisers, and those that keep master weights, change a weight without marking it.
        with register_optimizer_step_post_hook(empty_caches):
            yield
    finally:
        for meta in metas:
            meta.weight_cache = None


def _cacheable(root: nn.Module) -> Iterator[Fp8Meta]:
    """The FP8 state of each layer whose weights are the same tensors in every call.

    Weights that FSDP2 shards are left out, since a whole cached copy would undo the sharding.
    """
    under_fsdp: set[nn.Module] = set()
    for unit in _torch_private.fsdp_units(root.modules()):
        under_fsdp.update(unit.modules())
    for layer in fp8_layers(root).values():
        # After a forward pass with no backward pass, an FSDP2 unit has plain tensors in place of
        # DTensors. `data_parallel` keeps experts out of the units.
        is_gathered = layer in under_fsdp and layer.fp8_meta.expert_index is None
        # An expert in a stack has no parameter, and gets a new view of the stack in each call.
        own = list(layer.parameters(recurse=False))
        if own and not is_gathered and not any(map(is_dtensor, own)):
            yield layer.fp8_meta
