"""Reading an optimiser: its parameters, its settings, and any master weights that it keeps."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch.optim import Optimizer
from torch.optim.optimizer import ParamsT

from parallel_state import ArgumentError

from .._modules import mark_state_of

Optimizers = Optimizer | Sequence[Optimizer]

# These say how this process runs the update, and not what it computes.
_LOCAL_SETTINGS = ("params", "param_names", "foreach", "fused", "capturable", "differentiable")


class Expert(NamedTuple):
    """The place of one expert in a parameter that stacks several."""

    dim: int
    number: int  # in the whole stack


class Master(NamedTuple):
    """A master weight: all of a parameter, or of one `expert`, that this rank updates for all."""

    tensor: torch.Tensor
    expert: Expert | None


class OptimizerOfMasters(Optimizer):
    """An optimiser of a model's shards, whose inner optimiser steps on `Master` weights."""

    _inner: Optimizer
    _masters: dict[torch.Tensor, list[Master]]  # by parameter; other ranks update the rest

    def __init__(self, params: ParamsT, defaults: dict[str, object]) -> None:
        super().__init__(params, defaults)
        self.register_step_pre_hook(_mark_inner_state)


def _mark_inner_state(optimizer: OptimizerOfMasters, *_: object) -> None:
    mark_state_of(optimizer._inner, is_of_one_rank=True)


def optimizers_in(optimizer: Optimizers) -> list[Optimizer]:
    """A checked list, from an argument that is one optimiser or a list of them."""
    is_list = isinstance(optimizer, list | tuple)
    optimizers: list[Optimizer] = list(optimizer) if is_list else [optimizer]  # type: ignore[arg-type,list-item]
    for one in optimizers:
        if not isinstance(one, Optimizer):
            raise ArgumentError(
                f"optimizer {'holds' if is_list else 'is'} a {type(one).__name__}. Pass a "
                "torch.optim.Optimizer, or a list of them."
            )
    return optimizers


def parameters_of(optimizer: Optimizer) -> list[torch.Tensor]:
    """The parameters of all the optimiser's groups, in order."""
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


def settings_of(group: dict[str, object]) -> dict[str, object]:
    """The settings that decide a parameter group's update, in types that JSON can hold."""
    settings = {key: _plain(value) for key, value in group.items() if key not in _LOCAL_SETTINGS}
    return {key: value for key, value in settings.items() if is_plain(value)}


def _plain(value: Any) -> object:
    if isinstance(value, list | tuple):
        return [_plain(item) for item in value]
    if type(value) is dict:
        return {key: _plain(item) for key, item in value.items()}
    is_one_number = getattr(value, "shape", None) in ((), (1,))
    return value.item() if is_one_number else value


def is_plain(value: object) -> bool:
    """Whether `value` comes back from JSON unchanged."""
    if isinstance(value, list):
        return all(map(is_plain, value))
    if type(value) is dict:
        return all(isinstance(key, str) and is_plain(item) for key, item in value.items())
    return isinstance(value, int | float | str | None)
