"""`data_parallel`: torch's DDP or FSDP2, set up on a model's own groups."""

from itertools import groupby

import torch
from torch import nn

from parallel_state import ArgumentError, _torch_private
from parallel_state._log import log_once
from parallel_state._sharding import is_dtensor

from ..._checks.audit import register_model
from ..._index import ModelIndex
from ..._modules import DotProductAttention
from .ddp import disable_frozen_module_hooks, replicate
from .experts import in_stacks, warn_of_repeated_tokens
from .fsdp import Units, shard


def data_parallel(
    module: nn.Module,
    *,
    fsdp: bool = False,
    param_dtype: torch.dtype | None = None,
    reshard_after_forward: bool = True,
    units: Units | None = None,
    find_unused_parameters: bool = False,
) -> nn.Module:
    """Make `module` **sum** its gradients over DP x CP, with DDP or FSDP2.

    Divide each microbatch's loss by the token count of the global batch. Every token then has the
    gradient that it has in one process, which FP8 scales depend on. Make the optimiser afterwards.
    A stack of experts, as in `MoE`, is summed over `edp`. Layers with an `expert_index` are left to
    `GradientSync`. You may still freeze and unfreeze parameters, even all of them, and under DDP
    cast them. A parameter that no replica's backward pass has reached gets no gradient.

    Under DDP, a replica that skips a step's only synchronised backward pass joins the others' sum,
    with zeros, at `clip_grad_norm_`, `GradScaler` or an optimiser's step without a closure. If the
    loop has changed gradients before then, as torch's clipping does, that replica raises instead.

    Under FSDP2, `model.parameters()` gives the shards, and the next pass sees any change to them.
    Between a forward pass and its backward pass, an attribute such as `model.head.weight` is the
    gathered copy, which a loss may read. To read it whole after a pass under `no_grad`, call
    `model.unshard()`, and afterwards `model.reshard()`.

    Example:
        model = layers.data_parallel(model, param_dtype=torch.bfloat16)
        optimizer = torch.optim.AdamW(model.parameters())

    Args:
        module: The model, or one of its pipeline chunks.
        fsdp: Shard parameters, gradients and optimiser state with FSDP2, instead of replicating
            them with DDP. Each of `num_distributed_optimizer_instances` holds one copy.
        param_dtype: Compute in this dtype. The parameters that the optimiser sees are fp32, and so
            are the sums of their gradients. It implies `fsdp`, also on a single rank. Only a unit's
            first argument is cast, so rotary angles and loss weights keep their precision. Layers
            with an `expert_index` are refused: use `fsdp=True` under `torch.autocast`.
        reshard_after_forward: False keeps the gathered parameters until the backward pass, and
            under `Pipeline` until the step's last, which alone reduces the gradients. With several
            pipeline stages they are always kept, and so are the unsharded gradients.
        units: The modules that FSDP2 gathers one at a time, or their classes. By default they are
            the `TransformerLayer`s, or a converted model's layers. The rest is one more.
        find_unused_parameters: Have DDP look for the parameters that each pass leaves out, which
            is faster if that is common. Without it, a rank that lacks a gradient waits for the
            device at the end of the pass. Under FSDP2 such a rank waits regardless, so freeze
            parameters that are never used. All of FSDP2's replicas must run the same units.

    Returns:
        The module to call from now on: a wrapper, or `module` itself.
    """
    index = ModelIndex(module)
    index.require_layout("data_parallel()")
    fsdp = fsdp or param_dtype is not None
    _check_options(fsdp, param_dtype, reshard_after_forward, units)
    register_model(index)
    context = index.context
    stacks = in_stacks(index)
    sizes = index.coordinates.sizes
    has_replicas = sizes["dp"] * sizes["cp"] > 1 or (bool(stacks) and sizes["edp"] > 1)
    has_replicas = has_replicas and context is not None
    warn_of_repeated_tokens(index, stacks, stacklevel=2)
    if not has_replicas and param_dtype is None:
        log_once("data_parallel() leaves the module as it is, since it has no replicas.")
        return module
    if any(getattr(layer, "fuse_wgrad_accumulation", False) for layer in module.modules()):
        raise ArgumentError(
            "DDP and FSDP2 reduce .grad, so they would miss what fuse_wgrad_accumulation=True adds "
            "into main_grad. Turn that off, or reduce main_grad over the 'dp_cp' group yourself."
        )
    _refuse_dtensors(index, fsdp)
    _require_same_cp_comm_types(index)
    disable_frozen_module_hooks(module)
    if not fsdp:
        return replicate(index, find_unused_parameters)
    return shard(index, units, param_dtype, reshard_after_forward)


def _refuse_dtensors(index: ModelIndex, fsdp: bool) -> None:
    """Refuse DTensors: DDP takes none, and FSDP2 only those whose mesh is a slice of its own."""
    (module,) = index.chunks
    units = _torch_private.fsdp_units(module.modules()) if fsdp else []
    sharded = {parameter for unit in units for parameter in unit.parameters()}
    for entry in index.parameters:
        if is_dtensor(entry.tensor) and entry.tensor not in sharded:
            raise ArgumentError(
                f"{entry.name} is a DTensor, as parallelize_module() and fully_shard() make, but "
                "data_parallel() takes plain tensors. Split the model with our layers or declare() "
                'instead. Or stay with torch: take mesh = context.device_mesh("dp_cp", "tp"), give '
                'mesh["tp"] to parallelize_module() and mesh["dp_cp"] to fully_shard(), and to sum '
                "the gradients call set_gradient_divide_factor(1.0) and "
                "set_force_sum_reduction_for_comms(True) on each unit."
            )


def _require_same_cp_comm_types(index: ModelIndex) -> None:
    """Refuse CP ranks that differ in `cp_comm_type`, which would wait in different collectives."""
    types = [
        module.cp_comm_type or "all_gather"
        for _, module in index.named_modules()
        if isinstance(module, DotProductAttention)
    ]
    if types:
        runs = ", ".join(f"{len(list(run))} x {name}" for name, run in groupby(types))
        index.peers("cp").agree("data_parallel()", {"cp_comm_type of the layers": runs})


def _check_options(fsdp: bool, param_dtype: object, reshards: object, units: object) -> None:
    is_float = isinstance(param_dtype, torch.dtype) and param_dtype.is_floating_point
    if param_dtype is not None and not (is_float and param_dtype.itemsize > 1):  # type: ignore[attr-defined]
        raise ArgumentError(
            f"param_dtype={param_dtype!r} is not valid. Pass torch.bfloat16 or torch.float16, and "
            "for FP8 use fp8.autocast() as well."
        )
    if not isinstance(reshards, bool):
        raise ArgumentError(f"reshard_after_forward={reshards!r} is not valid. Pass True or False.")
    if not fsdp and (units is not None or not reshards):
        given = "reshard_after_forward=False" if units is None else "units="
        raise ArgumentError(f"{given} is an option of FSDP2. Pass fsdp=True or param_dtype too.")
