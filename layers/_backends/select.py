"""Choosing a back end for a device."""

from dataclasses import dataclass

import torch

from parallel_state._text import one_of

from .native import Backend

_TORCH = Backend()


@dataclass(frozen=True)
class Choice:
    """The kernels that serve a device, and why."""

    backend: Backend
    reason: str


def check_name(requested: str) -> str:
    return one_of("backend", requested, ("auto", "torch"))


def choose(requested: str, device: torch.device) -> Choice:
    """The back end for tensors on `device`."""
    return Choice(_TORCH, "it is the only back end")
