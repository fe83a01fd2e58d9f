"""Finding the process's modules and optimisers, as torch tells a step hook only the optimiser."""

import gc
from collections.abc import Iterable
from typing import TypeVar

import torch
from torch import nn
from torch.optim import Optimizer

_T = TypeVar("_T")


def _live_objects(kind: type[_T]) -> list[_T]:
    """Every instance of `kind` in this process. The search takes about 0.1 s, so do it rarely.

    Neither a parameter nor a module knows what holds it, so only the garbage collector can say.
    """
    is_frozen = gc.get_freeze_count() > 0  # `get_objects` leaves out what `gc.freeze` has frozen
    if is_frozen:
        gc.collect()  # or the garbage would be frozen too
        gc.unfreeze()
    # Unlike `isinstance`, this runs no code of the objects', some of which are lazy proxies.
    found = [one for one in gc.get_objects() if issubclass(type(one), kind)]
    if is_frozen:
        gc.freeze()
    return found


def live_modules() -> list[nn.Module]:
    """Every module in this process whose constructor has run."""
    return [module for module in _live_objects(nn.Module) if "_modules" in vars(module)]


def live_optimizers() -> list[Optimizer]:
    """Every optimiser in this process, except those that only wrap another."""
    found = _live_objects(Optimizer)
    return [one for one in found if {"state", "param_groups"} <= vars(one).keys()]


def holders_of(parameters: Iterable[torch.Tensor], modules: list[nn.Module]) -> list[nn.Module]:
    """The fewest and smallest of `modules` that hold `parameters`, in the parameters' order."""
    places = {parameter: place for place, parameter in enumerate(parameters)}
    held = {
        module: {places[one] for one in module.parameters() if one in places} for module in modules
    }
    candidates = [module for module in held if held[module]]
    candidates.sort(key=lambda module: (-len(held[module]), len(list(module.modules()))))
    holders = []
    covered: set[int] = set()
    for module in candidates:
        if not held[module] <= covered:
            holders.append(module)
            covered |= held[module]
    return sorted(holders, key=lambda module: min(held[module]))
