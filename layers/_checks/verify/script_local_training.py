"""Telling a model that a script's ranks train together from one that each trains alone."""

from collections.abc import Iterable

import torch
from torch import nn

from parallel_state._sharding import is_dtensor, local

from ..._modules import Layer


def parameters_in(modules: Iterable[nn.Module], kind: type = Layer) -> set[torch.Tensor]:
    """The trainable parameters of those of `modules` that are a `kind`, by default of ours."""
    chosen = [one for one in modules if isinstance(one, kind)]
    return {p for one in chosen for p in one.parameters() if p.requires_grad and not p.is_meta}


def is_sharded(parameter: torch.Tensor) -> bool:
    """Whether `parameter` is meant to be split, even if there is only one rank."""
    return is_dtensor(parameter) or getattr(parameter, "tensor_model_parallel", False)


class LocalTraining:
    """What the forward and backward passes show of training, with no optimiser's help.

    Attributes:
        gradients: The norm of each parameter's first gradient, before any sum over ranks. If a
            script splits its work by code of its own, only these show that it does.
        changed: The modules with a parameter that has had a gradient, and has changed.
    """

    def __init__(self) -> None:
        self.gradients: dict[torch.Tensor, float] = {}
        self.changed: set[nn.Module] = set()
        self._first_norms: dict[torch.Tensor, float] = {}

    def watch(self, module: nn.Module, parameter: torch.Tensor) -> None:
        """Note the parameter's first gradient and any later change. Called at each forward pass."""
        if module in self.changed or not isinstance(parameter, nn.Parameter):
            return

        def note(grad: torch.Tensor | None) -> None:
            handle.remove()
            self.gradients[parameter] = norm_of(grad)

        if parameter not in self._first_norms:
            self._first_norms[parameter] = norm_of(parameter)
            handle = parameter.register_hook(note)
        elif self.gradients.get(parameter) and norm_of(parameter) != self._first_norms[parameter]:
            self.changed.add(module)


def norm_of(tensor: torch.Tensor | None) -> float:
    """The norm of this rank's part of `tensor`, or 0 if it has no values."""
    if tensor is None or tensor.is_meta:
        return 0.0
    return float(local(tensor.detach()).double().norm())
