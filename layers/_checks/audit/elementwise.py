"""Whether an optimiser updates each element on its own, so that a shard is as good as the whole."""

import re
import warnings
from typing import Any

import torch
from torch import nn, optim

from parallel_state import _torch_private

from ..._index import Entry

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


def is_elementwise(optimizer: optim.Optimizer, group: dict[str, Any], shard: Entry) -> bool | None:
    """Whether its update of `shard` needs no other shard, with the settings of `group`.

    A class that is not known is tried on a small tensor. None if that fails, as it does for one
    that needs more arguments, a GPU or other ranks.
    """
    kind = type(optimizer)
    if kind in _ELEMENTWISE or kind is optim.LBFGS:  # which needs a closure
        return kind in _ELEMENTWISE
    try:
        return torch.equal(_corner(kind, group, shard, 1.0), _corner(kind, group, shard, -3.0))
    except Exception:
        return None


def is_known_to_need_whole_tensors(optimizer: optim.Optimizer) -> bool:
    """By the name of its class."""
    return _NAMES_OF_OTHERS.search(type(optimizer).__name__) is not None


def split_dims(shard: Entry) -> tuple[bool, ...]:
    """For each dimension, whether other ranks hold a part of it."""
    sizes = zip(shard.spec.local_shape, shard.spec.global_shape, strict=True)
    return tuple(local < whole for local, whole in sizes)


def _corner(kind: Any, group: dict[str, Any], shard: Entry, factor: float) -> torch.Tensor:
    """Step a tensor whose other shard is scaled by `factor`, and return the first shard."""
    own = tuple(slice(_SIZE // 2 if is_split else _SIZE) for is_split in split_dims(shard))
    with (
        torch.random.fork_rng(devices=[]),
        warnings.catch_warnings(),
        _torch_private.refusing_collectives(),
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
