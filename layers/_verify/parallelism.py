"""Telling the model that the ranks train together from one that each of them fits alone."""

from collections.abc import Iterable

import torch
from torch import nn

from parallel_state._sharding import local

from .._modules import Layer


def parameters_in(modules: Iterable[nn.Module], kind: type = Layer) -> set[torch.Tensor]:
    """The trainable parameters of those of `modules` that are a `kind`, by default of ours."""
    # A constructor may have failed.
    chosen = [one for one in modules if isinstance(one, kind) and "_modules" in vars(one)]
    return {p for one in chosen for p in one.parameters() if p.requires_grad and not p.is_meta}


class LocalGradients:
    """The norm of each parameter's first gradient, before any sum over ranks.

    A script may split its work by code of its own. Then only these show that it does.
    """

    def __init__(self) -> None:
        self.norms: dict[torch.Tensor, float] = {}

    def watch(self, parameter: torch.Tensor) -> None:
        if parameter in self.norms or not isinstance(parameter, nn.Parameter):
            return

        def note(grad: torch.Tensor | None) -> None:
            handle.remove()
            if grad is not None:
                self.norms[parameter] = norm_of(grad)

        self.norms[parameter] = 0.0
        handle = parameter.register_hook(note)


def norm_of(grad: torch.Tensor | None) -> float:
    """Of this rank's part."""
    return 0.0 if grad is None else float(local(grad.detach()).double().norm())
