"""Recording an optimiser's step."""

import torch
from torch.optim import Optimizer

from parallel_state import ShardSpec
from parallel_state._sharding import localize

from ..._index import ModelIndex
from ..._ops import gradient_of
from .trace import Shard, Trace, copy_of


@torch.no_grad()
def record_update(trace: Trace, optimizers: list[Optimizer], reference: Trace | None) -> None:
    """Step and clear the gradients, and add to `trace` how each parameter has moved.

    A layout steps on the gradients of the `reference`. Its own have been recorded, and differ by
    their rounding, which Adam and Muon would magnify until it hid a fault.
    """
    aliases = {} if reference is None else reference.aliases
    entries = {aliases.get(e.name, e.name): e for e in ModelIndex(trace.index.chunks).parameters}
    for name, entry in entries.items():
        if reference is not None and name in reference.gradients:
            set_gradient(gradient_of(entry.tensor), entry.spec, reference.gradients[name])
    before = {name: copy_of(entry.tensor, entry.spec) for name, entry in entries.items()}
    for optimizer in optimizers:
        optimizer.step()
    for optimizer in optimizers:
        optimizer.zero_grad()
    for name, entry in entries.items():
        if entry.tensor.is_floating_point():
            trace.updates[name] = update_since(before[name], entry.tensor, entry.spec)


def update_since(before: Shard, parameter: torch.Tensor, spec: ShardSpec) -> Shard:
    after, spec = copy_of(parameter, spec)
    return after.double() - before[0].double(), spec


def set_gradient(grad: torch.Tensor | None, spec: ShardSpec, of_one_process: Shard) -> None:
    whole, _ = of_one_process
    if grad is None or grad.is_sparse:
        return
    held, spec = localize(grad, spec)
    if spec.global_shape == whole.shape:  # otherwise the comparison says so
        for piece in spec.pieces:
            held[piece.in_local].copy_(whole[piece.in_whole])
