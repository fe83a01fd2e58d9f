"""The insides of `DistributedDataParallel` (DDP) and of its reducer."""

import inspect
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from .autograd import call_in_backward_pass


def new_ddp(module: nn.Module, ignored: Sequence[str], **options: Any) -> DistributedDataParallel:
    """A DDP wrapper that broadcasts the buffers once, and not before each forward pass.

    It neither broadcasts nor reduces the parameters that are named in `ignored`.
    """
    if ignored:
        # In one place DDP spells the module's own parameters with a leading dot.
        names = [*ignored, *(f".{name}" for name in ignored if "." not in name)]
        DistributedDataParallel._set_params_and_buffers_to_ignore_for_model(module, names)
    if "forward_sync_buffers" in inspect.signature(DistributedDataParallel).parameters:
        return DistributedDataParallel(module, forward_sync_buffers=False, **options)
    wrapper = DistributedDataParallel(module, broadcast_buffers=True, **options)
    wrapper.broadcast_buffers = False
    return wrapper


def reduced_parameters(wrapper: DistributedDataParallel) -> list[torch.Tensor]:
    """The parameters that the wrapper would reduce if it were made now, in the reducer's order."""
    ignored = wrapper.parameters_to_ignore
    named = wrapper.module.named_parameters()
    return [p for name, p in named if p.requires_grad and name not in ignored]


def rebuild_buckets(wrapper: DistributedDataParallel) -> None:
    """Have the wrapper lay out its buckets in the order of its first backward pass."""
    wrapper._has_rebuilt_buckets = wrapper.reducer._rebuild_buckets()


def reduce_in_next_backward(wrapper: DistributedDataParallel, outputs: list[torch.Tensor]) -> None:
    """Undo `no_sync` for the wrapper's forward pass that gave `outputs`."""
    wrapper.reducer.prepare_for_backward(outputs)


def _expect_gradients(wrapper: DistributedDataParallel, parameters: Iterable[torch.Tensor]) -> None:
    """Prepare a reduction in which `find_unused_parameters` takes just these parameters as used."""
    with torch.enable_grad():  # DDP must find each in the graph
        reduce_in_next_backward(wrapper, [one.view_as(one) for one in parameters])


def expect_running_pass(wrapper: DistributedDataParallel, accumulators: list[Any]) -> None:
    """Have `find_unused_parameters` go by the `AccumulateGrad` nodes that this pass will run."""
    reached = filter(torch._C._will_engine_execute_node, accumulators)
    _expect_gradients(wrapper, [node.variable for node in reached])


def reduce_now(wrapper: DistributedDataParallel) -> None:
    """Have the wrapper reduce the gradients that have added up under `no_sync`."""
    if parameters := reduced_parameters(wrapper):
        _expect_gradients(wrapper, parameters)
        mark_ready(wrapper, range(len(parameters)))


def mark_ready(wrapper: Any, indices: Iterable[int]) -> None:
    """Finish a DDP wrapper's reduction, which still waits for these of its `reduced_parameters`.

    The reducer's hooks are called directly. A backward pass through the parameters would also call
    the user's hooks, with None for a gradient.
    """

    def call_hooks() -> None:
        for index in sorted(indices, reverse=True):
            wrapper.reducer._autograd_hook(index)

    call_in_backward_pass(call_hooks)


@contextmanager
def sharing_outputs(wrapper: DistributedDataParallel) -> Iterator[None]:
    """Have the wrapper return its module's own outputs, which `find_unused_parameters` copies."""
    before = wrapper._ddp_sink_clone
    wrapper._ddp_sink_clone = False
    try:
        yield
    finally:
        wrapper._ddp_sink_clone = before


def remove_reducer_hooks(wrapper: DistributedDataParallel) -> None:
    """Take the reducer's hooks off the parameters, so that the wrapper sees no more gradients."""
    wrapper._check_reducer_finalized()  # raises if the last pass has left gradients unreduced
    wrapper._remove_autograd_hooks()


def replace_reducer(wrapper: DistributedDataParallel, fresh: DistributedDataParallel) -> None:
    """Move the reducer of `fresh` into `wrapper`, which keeps the hooks that it was given."""
    comm_hooks = wrapper._comm_hooks
    kept = {*vars(nn.Module()), "require_backward_grad_sync"}
    vars(wrapper).update({key: value for key, value in vars(fresh).items() if key not in kept})
    for hook, state in comm_hooks:
        wrapper.register_comm_hook(state, hook)
