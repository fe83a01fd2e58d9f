"""Torch's DDP and FSDP2, set up on a model's own groups."""

from functools import partial
from weakref import WeakSet

import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.weak import WeakTensorKeyDictionary

from parallel_state import _torch_private
from parallel_state._context import ParallelContext
from parallel_state._errors import ArgumentError

from .._modules.transformer import TransformerLayer
from .inventory import Inventory

_wrappers = WeakTensorKeyDictionary()  # each parameter's live DDP wrappers


def data_parallel(
    module: nn.Module, *, fsdp: bool = False, find_unused_parameters: bool = False
) -> nn.Module:
    """Make `module` **sum** its gradients over DP x CP, and return the module to call in its place.

    Divide each microbatch's loss by the token count of the global batch. Every token then has the
    gradient that it has in one process, which FP8 scales depend on. Make the optimiser afterwards.
    Expert layers are left to `GradientSync`, which sums them over their own group.

    Args:
        fsdp: Shard parameters, gradients and optimiser state with FSDP2, instead of replicating
            them with DDP.
        find_unused_parameters: DDP needs this if a forward pass can leave out a dense parameter.
    """
    inventory = Inventory(module)
    inventory.require_layout("data_parallel()")
    context = inventory.context
    if context is None or context.layout.dp * context.layout.cp == 1:
        return module
    if any(getattr(layer, "fuse_wgrad_accumulation", False) for layer in module.modules()):
        raise ArgumentError(
            "DDP and FSDP2 reduce .grad, so they would miss what fuse_wgrad_accumulation=True adds "
            "into main_grad. Turn that off, or reduce main_grad over the 'dp_cp' group yourself."
        )
    experts = {entry.tensor for entry in inventory.parameters() if entry.is_expert}
    for entry in inventory.parameters() if fsdp else ():
        # FSDP2 drops a user's marks with the parameter.
        if getattr(entry.tensor, "tensor_model_parallel", False):
            vars(entry.module).setdefault("shard_specs", {})[entry.path.rpartition(".")[2]] = (
                entry.spec
            )
    return (
        _shard(module, context, experts)
        if fsdp
        else _replicate(module, context, experts, find_unused_parameters)
    )


def _replicate(
    module: nn.Module, context: ParallelContext, experts: set[torch.Tensor], find_unused: bool
) -> nn.Module:
    group = context.group("dp_cp")
    dense = [p for p in module.parameters() if p.requires_grad and p not in experts]
    if not dense:
        return module
    if experts:
        _torch_private.hide_from_ddp(
            module, [name for name, p in module.named_parameters() if p in experts]
        )
    wrapper = _torch_private.replicate(
        module, process_group=group, find_unused_parameters=find_unused
    )
    for parameter in dense:
        if parameter not in _wrappers:
            _wrappers[parameter] = WeakSet()
            parameter.register_hook(partial(_undo_average, _wrappers[parameter]))
        _wrappers[parameter].add(wrapper)
    _settle_buckets(wrapper, dense)
    return wrapper


def _undo_average(wrappers: WeakSet[DistributedDataParallel], grad: torch.Tensor) -> torch.Tensor:
    """Scale each new term, so that DDP's average is a sum.

    A summing hook would sum earlier passes' terms again.
    """
    wrapper = next(iter(wrappers), None)
    return grad if wrapper is None else grad * wrapper.process_group.size()


def _settle_buckets(wrapper: DistributedDataParallel, parameters: list[nn.Parameter]) -> None:
    """Spend DDP's first backward pass, after which it lays its buckets out anew.

    An element's place in a bucket decides the order in which three or more ranks add it up, so the
    first step after a resume would otherwise differ in its last bits from the run that never
    stopped.
    """

    class Touch(nn.Module):
        def forward(self) -> torch.Tensor:
            return torch.stack([parameter.sum().float() for parameter in parameters]).sum()

    module, grads = wrapper.module, [parameter.grad for parameter in parameters]
    wrapper.module = Touch()
    for parameter in parameters:
        parameter.grad = None
    with torch.enable_grad():
        wrapper().backward()  # from the last parameter to the first, much as a real pass goes
    wrapper.module = module
    for parameter, grad in zip(parameters, grads, strict=True):
        parameter.grad = grad


def _shard(module: nn.Module, context: ParallelContext, experts: set[torch.Tensor]) -> nn.Module:
    from torch.distributed.fsdp import fully_shard  # slow to import

    device = next(module.parameters()).device
    mesh = context.device_mesh("dp_cp", device_type=None if device.type == "meta" else device.type)
    blocks = [
        block
        for block in module.modules()
        if isinstance(block, TransformerLayer) and block is not module
    ]
    for unit in (*blocks, module):
        sharded = fully_shard(unit, mesh=mesh, ignored_params=experts)  # type: ignore[arg-type]
        sharded.set_gradient_divide_factor(1.0)
        sharded.set_force_sum_reduction_for_comms(True)
    return module
