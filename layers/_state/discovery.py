"""Finding the model that an optimiser trains. Torch tells a step's hook only the optimiser."""

import gc
from collections.abc import Iterable

import torch
from torch import nn


def live_modules() -> list[nn.Module]:
    """Every module of this process. It takes about 0.1 s, so keep what you learn from it.

    Neither a parameter nor a module knows what holds it, so only the garbage collector can say.
    """
    # Unlike `isinstance`, this runs no code of the objects', some of which are lazy proxies.
    return [found for found in gc.get_objects() if issubclass(type(found), nn.Module)]


def holders_of(parameters: Iterable[torch.Tensor], modules: list[nn.Module]) -> list[nn.Module]:
    """The fewest and smallest of `modules` that hold `parameters`, in the order of those."""
    places = {parameter: place for place, parameter in enumerate(parameters)}
    held = {
        module: {places[one] for one in module.parameters() if one in places}
        for module in modules
        if "_modules" in vars(module)  # its constructor may have failed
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
