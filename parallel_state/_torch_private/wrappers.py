"""The insides of DDP and FSDP2."""

import functools
import inspect
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import ActivationWrapper
from torch.distributed.device_mesh import DeviceMesh
from torch.nn.parallel import DistributedDataParallel
from torch.nn.parallel.distributed import _find_tensors


def tensors_within(value: Any) -> list[torch.Tensor]:
    """The tensors in a module's arguments or output, as DDP finds them."""
    return list(_find_tensors(value))


def replicate(module: nn.Module, **options: Any) -> DistributedDataParallel:
    """A DDP wrapper that makes the ranks' buffers equal once, not before each forward pass."""
    if "forward_sync_buffers" in inspect.signature(DistributedDataParallel).parameters:
        return DistributedDataParallel(module, forward_sync_buffers=False, **options)
    wrapper = DistributedDataParallel(module, broadcast_buffers=True, **options)
    wrapper.broadcast_buffers = False
    return wrapper


def hide_from_ddp(module: nn.Module, parameter_names: list[str]) -> None:
    """Have a DDP wrapper of `module` neither broadcast nor reduce these parameters."""
    # In one place it spells the module's own parameters with a leading dot.
    dotted = [f".{name}" for name in parameter_names if "." not in name]
    DistributedDataParallel._set_params_and_buffers_to_ignore_for_model(
        module, [*parameter_names, *dotted]
    )


def rebuild_buckets(wrapper: Any) -> None:
    """Have a DDP wrapper lay out its buckets in the order of its first backward pass."""
    wrapper._has_rebuilt_buckets = wrapper.reducer._rebuild_buckets()


def reduce_in_next_backward(wrapper: Any, outputs: list[torch.Tensor]) -> None:
    """Undo `no_sync` for the forward pass of a DDP wrapper that gave `outputs`."""
    wrapper.reducer.prepare_for_backward(outputs)


def expect_running_pass(wrapper: Any, accumulators: list[Any]) -> None:
    """Have `find_unused_parameters` go by what this backward pass will reach."""
    reached = filter(torch._C._will_engine_execute_node, accumulators)
    _expect(wrapper, [node.variable for node in reached])


def reduce_now(wrapper: Any) -> None:
    """Have a DDP wrapper reduce the gradients that have added up under `no_sync`."""
    if parameters := reduced_parameters(wrapper):
        _expect(wrapper, parameters)
        mark_ready(wrapper, range(len(parameters)))


def mark_ready(wrapper: Any, indices: Iterable[int]) -> None:
    """Finish a DDP wrapper's reduction, which waits for these of its `reduced_parameters`.

    It calls the reducer's hooks itself. A backward pass through the parameters would also call the
    user's hooks, with None for a gradient.
    """

    def call_hooks() -> None:
        for index in sorted(indices, reverse=True):
            wrapper.reducer._autograd_hook(index)

    _call_in_backward(call_hooks)


def _expect(wrapper: Any, parameters: list[torch.Tensor]) -> None:
    with torch.enable_grad():  # `find_unused_parameters` must find each in the graph
        reduce_in_next_backward(wrapper, [one.view_as(one) for one in parameters])


def _call_in_backward(function: Callable[[], None]) -> None:
    """Call it inside an empty backward pass, which then runs the callbacks that it has queued."""
    start = torch.zeros((), device="cpu", requires_grad=True)
    start.register_hook(lambda _: function())
    start.backward()


def reduced_parameters(wrapper: Any) -> list[torch.Tensor]:
    """Those that a new DDP wrapper of its module would reduce."""
    ignored = wrapper.parameters_to_ignore
    named = wrapper.module.named_parameters()
    return [p for name, p in named if p.requires_grad and name not in ignored]


@contextmanager
def sharing_outputs(wrapper: Any) -> Iterator[None]:
    """Have a DDP wrapper return its module's own memory. `find_unused_parameters` would copy it."""
    before = wrapper._ddp_sink_clone
    wrapper._ddp_sink_clone = False
    try:
        yield
    finally:
        wrapper._ddp_sink_clone = before


def retire_reducer(wrapper: Any) -> None:
    """Have a DDP wrapper see no more gradients."""
    wrapper._check_reducer_finalized()  # or the last pass has left gradients unreduced
    wrapper._remove_autograd_hooks()


def replace_reducer(wrapper: Any, fresh: Any) -> None:
    """Have a retired DDP wrapper reduce as a `fresh` one would. It keeps its hooks."""
    comm_hooks = wrapper._comm_hooks
    kept = {*vars(nn.Module()), "require_backward_grad_sync"}
    vars(wrapper).update({key: value for key, value in vars(fresh).items() if key not in kept})
    for hook, state in comm_hooks:
        wrapper.register_comm_hook(state, hook)


def end_backward_pass(unit: Any) -> None:
    """If an FSDP2 unit is a root, reduce what it and the units in it hold, as a pass's end does."""
    state = unit._get_fsdp_state()
    if state._is_root:
        _call_in_backward(state._register_root_post_backward_final_callback)


def abandon_passes(unit: Any) -> None:
    """After an error, drop an FSDP2 unit's unreduced gradients, which `zero_grad` cannot reach."""
    state = unit._get_fsdp_state()
    for group in parameter_groups(state):
        group._partial_reduce_output = None
        for record in group.fsdp_params:
            if "unsharded_accumulated_grad" in vars(record):  # torch 2.16 has no such buffer
                record.unsharded_accumulated_grad = None
            if hasattr(record, "_unsharded_param"):
                record.unsharded_param.grad = None
    for group in groups_with_headers([unit]):
        group.forget_passes()
    if state._is_root and hasattr(unit, "reset_iter_state"):
        unit.reset_iter_state()
    reshard(unit)


def reshard(unit: Any) -> None:
    """Have an FSDP2 unit show its shards."""
    unit.reshard()


@contextmanager
def keeping_copies(units: list[Any], *, after_forward: bool) -> Iterator[None]:
    """Have FSDP2 units keep what they have gathered after a backward pass.

    Args:
        after_forward: And after a forward pass, even those that were asked to reshard.
    """
    states = [unit._get_fsdp_state() for unit in units]
    groups = [group for state in states for group in parameter_groups(state)]
    before = [(group.reshard_after_backward, group.post_forward_mesh_info) for group in groups]
    for group in groups:
        group.reshard_after_backward = False
        if after_forward:
            group.post_forward_mesh_info = None
    try:
        yield
    finally:
        for group, (reshards, mesh_info) in zip(groups, before, strict=True):
            group.reshard_after_backward = reshards
            if after_forward:
                group.post_forward_mesh_info = mesh_info
        for state in states:  # as FSDP2 decides in the first pass, which may have been in the block
            if state._is_root and state._auto_reshard_after_forward:
                for group in parameter_groups(state):
                    group.post_forward_mesh_info = None


def groups_with_headers(units: list[Any]) -> list[Any]:
    """The `ReplicatedParamGroup`s of FSDP2 units: those that `fully_shard` of ours has made."""
    groups = (group for unit in units for group in parameter_groups(unit._get_fsdp_state()))
    return [group for group in groups if hasattr(group, "begin_call")]


def announce_reading(groups: list[Any], wait: Callable[[Any], object]) -> None:
    """Have `ReplicatedParamGroup`s tell their replicas that the passes are over, once a mesh."""
    by_mesh = {group.mesh_info.mesh.mesh_dim_names: group for group in groups}
    for names in sorted(by_mesh):
        by_mesh[names].announce(wait=wait)


def asked_to_reshard(unit: Any) -> bool:
    """Whether an FSDP2 unit was made without `reshard_after_forward=False`."""
    state = unit._get_fsdp_state()
    groups = parameter_groups(state)
    return state._auto_reshard_after_forward or any(one.post_forward_mesh_info for one in groups)


def averages_gradients(unit: Any) -> bool:
    """Whether an FSDP2 unit divides its gradients by the number of its ranks, and has several."""
    return any(
        group.gradient_divide_factor is None and group.mesh_info.mesh.size() > 1
        for group in parameter_groups(unit._get_fsdp_state())
    )


def lone_mesh(device_type: str) -> DeviceMesh:
    """A mesh of this process alone, on which FSDP2 works even without torch.distributed."""
    return _LoneMesh(device_type, [0], mesh_dim_names=("alone",), _init_backend=False, _rank=0)


class _LoneMesh(DeviceMesh):
    def get_group(self, mesh_dim: int | str | None = None) -> dist.ProcessGroup:
        return self._group

    def get_rank(self) -> int:
        return 0

    def get_local_rank(self, mesh_dim: int | str | None = None) -> int:
        return 0

    @functools.cached_property
    def _group(self) -> dist.ProcessGroup:
        return dist.ProcessGroup(dist.HashStore(), 0, 1)  # FSDP2 only asks it for its size


def parameter_groups(state: Any) -> list[Any]:
    """Those of an FSDP2 unit's `FSDPState`."""
    if hasattr(state, "_fsdp_param_groups"):
        return state._fsdp_param_groups
    return [state._fsdp_param_group] if state._fsdp_param_group else []


def enclosed(module: nn.Module) -> nn.Module:
    """A module that only calls `module`, and has its attributes and its state dict."""
    return _Enclosure(module)


class _Enclosure(ActivationWrapper):
    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return self._checkpoint_wrapped_module(*args, **kwargs)
