"""What the rest of the library can ask about the modules of a converted model."""

from typing import Literal

from torch import nn

from parallel_state import _torch_private

_Mark = Literal["root", "unit", "experts", "fused"]
_ATTRIBUTE = "_converted_as"


def mark(module: nn.Module, kind: _Mark) -> None:
    vars(module).setdefault(_ATTRIBUTE, set()).add(kind)


def _has(module: nn.Module, kind: _Mark) -> bool:
    return kind in vars(module).get(_ATTRIBUTE, ())


def is_converted(model: nn.Module) -> bool:
    """Whether `model` was passed to `parallelize`, and so takes [batch, sequence, ...]."""
    return _has(_torch_private.unwrapped(model), "root")


def is_default_unit(module: nn.Module) -> bool:
    """Whether `module` is one of the repeated layers, which FSDP2 gathers one at a time."""
    return _has(module, "unit")


def is_converted_experts(module: nn.Module) -> bool:
    """Whether `module` is a stack of experts to which each TP rank sends its share of tokens."""
    return _has(module, "experts")


def is_fused(module: nn.Module) -> bool:
    """Whether `module` is a linear layer of a fused MLP. A hook on it would undo the fusion."""
    return _has(module, "fused")
