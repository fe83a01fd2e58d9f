"""Checks of the torch tools that would take a shard for a whole tensor.

No comparison of ranks can see these faults: all copies stay equal, and all are wrong.
"""

import re
import warnings
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

import torch
import torch.distributed as dist
from torch import nn, optim
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer

from parallel_state import LayoutWarning, ParallelContext, _torch_private
from parallel_state._peers import Finding
from parallel_state._sharding import is_dtensor, is_whole
from parallel_state._validation import name_ranks

from ..._index import Entry, ModelIndex, OptimizerOfMasters

_SIZE = 8  # of each dimension in a trial
_MEGATRON_MARKS = ("tensor_model_parallel", "partition_dim", "partition_stride", "allreduce")

_ELEMENTWISE = (
    optim.ASGD,
    optim.SGD,
    optim.Adadelta,
    optim.Adagrad,
    optim.Adam,
    optim.AdamW,
    optim.Adamax,
    optim.NAdam,
    optim.RAdam,
    optim.RMSprop,
    optim.Rprop,
    optim.SparseAdam,
)
# Optimisers that are known not to be element-wise, for a class that cannot be tried out.
_NAMES_OF_OTHERS = re.compile("adafactor|lamb|lars|lbfgs|muon|novograd|shampoo|soap", re.IGNORECASE)


def check_tools(
    context: ParallelContext,
    index: ModelIndex,
    optimizer: Optimizer,
    wrappers: list[DistributedDataParallel],
) -> Iterator[Finding]:
    """Check `optimizer`, the scaler that steps it, and the model's DDP and FSDP2 wrappers."""
    yield from _check_wrappers(context, index, wrappers)
    if not isinstance(optimizer, OptimizerOfMasters):
        yield from _check_optimizer(index, optimizer)
    if index.is_split and _torch_private.is_stepped_by_torchs_scaler(optimizer):
        yield Finding(
            "scaler",
            "torch.amp.GradScaler sees only this rank's gradients, so after an overflow some ranks "
            "would skip the step and lower their scale, and others would not. Use "
            "layers.GradScaler(model).",
        )


def wrappers_of(index: ModelIndex, modules: list[nn.Module]) -> list[DistributedDataParallel]:
    """Those of `modules` that are DDP wrappers of some of the model, and have other ranks."""
    parameters = {entry.tensor for entry in index.parameters}
    return [
        module
        for module in modules
        if isinstance(module, DistributedDataParallel)
        and "reducer" in vars(module)  # its constructor may have failed
        and module.process_group.size() > 1
        and not parameters.isdisjoint(module.parameters())
    ]


def _check_wrappers(
    context: ParallelContext, index: ModelIndex, wrappers: list[DistributedDataParallel]
) -> Iterator[Finding]:
    places = {rank: place for place, rank in enumerate(context.members())}
    for tool, members, entries in _reductions(index, wrappers):
        # The first parameter in whose place the other ranks along each axis hold other values.
        firsts = {axis: one for one in reversed(entries) for axis in ("pp", *one.spec.split_axes)}
        for axis, entry in firsts.items():
            indices = {context.layout.index(places[one], axis) for one in members if one in places}
            if len(indices) > 1:
                yield Finding(
                    "wrapper",
                    f"{tool} takes {entry.name} for the same tensor on {name_ranks(members)}, but "
                    f"they hold different ones along {axis}. Wrap the model with "
                    "layers.data_parallel() instead.",
                )


def _reductions(
    index: ModelIndex, wrappers: list[DistributedDataParallel]
) -> Iterator[tuple[str, list[int], list[Entry]]]:
    """For each wrapper: its name, its global ranks, and the parameters that it reduces."""
    entries: dict[Any, Entry] = {entry.tensor: entry for entry in index.parameters}
    for wrapper in wrappers:
        reduced = _torch_private.reduced_parameters(wrapper)
        own = [entries[parameter] for parameter in reduced if parameter in entries]
        yield "DistributedDataParallel", dist.get_process_group_ranks(wrapper.process_group), own
    by_mesh = defaultdict(list)
    for tensor in filter(is_dtensor, entries):
        by_mesh[tensor.device_mesh].append(entries[tensor])
    for mesh, own in by_mesh.items():
        yield "fully_shard()", mesh.mesh.flatten().tolist(), own


def _check_optimizer(index: ModelIndex, optimizer: Optimizer) -> Iterator[Finding]:
    """Find the shards that `optimizer` would update otherwise than it does the whole tensor."""
    shards = {entry.tensor: entry for entry in index.parameters if not is_whole(entry.spec)}
    name = type(optimizer).__name__
    for group in optimizer.param_groups:
        entries = [shards[parameter] for parameter in group["params"] if parameter in shards]
        # Shards that are split along the same dimensions need only one trial.
        for entry in {_split_dims(one): one for one in reversed(entries)}.values():
            is_elementwise = _is_elementwise(type(optimizer), group, entry)
            message = (
                f"{name} updates an element by others of its tensor, but this rank has only a "
                f"shard of {entry.name}, so the step is not one process's. Use "
                f"layers.WholeTensorOptimizer(model, {name}, ...)."
            )
            if is_elementwise is False:
                yield Finding("optimizer", message)
            elif is_elementwise is None and _NAMES_OF_OTHERS.search(name):
                unless = "Unless it gathers the shards itself"
                warnings.warn(f"{unless}, {message}", LayoutWarning, stacklevel=1)
                return


def _is_elementwise(kind: type, group: dict[str, object], shard: Entry) -> bool | None:
    """Whether that optimiser's update of `shard` needs no other shard, with `group`'s settings.

    A class that is not known is tried on a small tensor. None if that fails, as it does for one
    that needs more arguments, a GPU or other ranks.
    """
    if kind in _ELEMENTWISE or kind is optim.LBFGS:  # a trial of LBFGS would need a closure
        return kind in _ELEMENTWISE
    try:
        return torch.equal(
            _try_steps(kind, group, shard, 1.0), _try_steps(kind, group, shard, -3.0)
        )
    except Exception:
        return None


def _split_dims(shard: Entry) -> tuple[bool, ...]:
    """For each dimension, whether other ranks hold a part of it."""
    sizes = zip(shard.spec.local_shape, shard.spec.global_shape, strict=True)
    return tuple(local < whole for local, whole in sizes)


def _try_steps(kind: type, group: dict[str, object], shard: Entry, factor: float) -> torch.Tensor:
    """Step a tensor whose other shard is scaled by `factor`, and return the first shard."""
    own = tuple(slice(_SIZE // 2 if is_split else _SIZE) for is_split in _split_dims(shard))
    with (
        torch.random.fork_rng(devices=[]),
        warnings.catch_warnings(),
        _torch_private.NoCollectivesMode(),
    ):
        warnings.simplefilter("ignore")
        torch.default_generator.manual_seed(0)
        scales = torch.full([_SIZE] * len(own), factor, dtype=torch.float32, device="cpu")
        scales[own] = 1
        weight, *gradients = (torch.randn_like(scales) * scales for _ in range(4))
        parameter = nn.Parameter(weight)
        # An optimiser that knows Megatron's marks then asks for the other shards.
        vars(parameter).update({key: getattr(shard.tensor, key, None) for key in _MEGATRON_MARKS})
        settings = {key: value for key, value in group.items() if key != "param_names"}
        trial = kind([{**settings, "params": [parameter], "lr": 0.1}])  # a warm-up may start at 0
        for gradient in gradients:
            parameter.grad = gradient
            trial.step()
    if not parameter.isfinite().all():
        raise ArithmeticError
    return parameter.detach()[own]
