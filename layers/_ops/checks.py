"""Checks that several operations make of their inputs."""

import torch

from parallel_state import ArgumentError, StateError, _torch_private


def is_among(size: object, *allowed: object) -> bool:
    """`size in allowed`, for sizes or shapes. Dynamo's `in` never finds a dynamic size."""
    return any(size == one for one in allowed)


def require_all(holds: torch.Tensor, values: torch.Tensor, noun: str, rule: str) -> None:
    """Refuse `values` unless all of `holds` is true. A GPU or graph asserts it without a wait."""
    if not values.is_cpu or torch.compiler.is_compiling():
        _torch_private.assert_on_device(holds.all(), f"A {noun} {rule}")
    elif not holds.all():
        position = tuple((~holds).nonzero()[0].tolist())
        raise ArgumentError(
            f"The {noun} {values[position].item()} at index {list(position)} {rule}"
        )


def require_indices(argument: str, indices: torch.Tensor, device: torch.device) -> None:
    if indices.dtype not in (torch.int64, torch.int32):
        raise ArgumentError(
            f"{argument} has dtype {indices.dtype}, but it holds indices. Pass torch.int64."
        )
    if indices.device != device:
        raise ArgumentError(
            f"{argument} is on {indices.device}, but is used on {device}. Move it there."
        )


def refuse_second_derivative() -> None:
    """Raise under `create_graph=True`: our backward passes record nothing, and would miss terms."""
    if torch.is_grad_enabled():
        raise StateError(
            "These layers have no second derivative. Run backward() without create_graph=True."
        )
