"""Whether an optimiser updates each element on its own, so that a shard is as good as the whole."""

import re
import warnings
from collections.abc import Iterator

import torch
from torch import nn, optim

from parallel_state import LayoutWarning, _torch_private
from parallel_state._peers import Finding
from parallel_state._sharding import is_whole

from ..._index import Entry, ModelIndex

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


def check_optimizer(index: ModelIndex, optimizer: optim.Optimizer) -> Iterator[Finding]:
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
