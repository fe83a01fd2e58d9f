"""Conversions between a caller's `qkv_format` and the layers' own [sequence, batch, hidden]."""

import torch

from parallel_state import ArgumentError

from .masks import Boundaries

FORMATS = ("sbhd", "bshd", "thd")


def to_sequence_first(x: torch.Tensor, order: str, label: str) -> torch.Tensor:
    """View `x` as [sequence, batch, hidden]. `label` names the layer in an error."""
    if x.dim() == 2:
        return x.unsqueeze(1)
    if x.dim() != 3:
        leading = "batch, sequence" if order == "bshd" else "sequence, batch"
        raise ArgumentError(
            f"{label} got an input of shape {tuple(x.shape)}. "
            f"Pass [{leading}, hidden], or [tokens, hidden] with cu_seqlens."
        )
    return x.transpose(0, 1) if order == "bshd" else x


def sequence_first_ids(position_ids: torch.Tensor | None, order: str) -> torch.Tensor | None:
    if position_ids is None:
        return None
    if not isinstance(position_ids, torch.Tensor):
        raise ArgumentError(f"position_ids is a {type(position_ids).__name__}. Pass a tensor.")
    return position_ids.t() if order == "bshd" and position_ids.dim() == 2 else position_ids


def from_sequence_first(y: torch.Tensor, given: torch.Tensor, order: str) -> torch.Tensor:
    """Convert the output `y` back to the format of the input that was `given`."""
    if given.dim() == 2:
        return y.squeeze(1)
    return y.transpose(0, 1).contiguous() if order == "bshd" else y


def is_packed_input(x: torch.Tensor, order: str, boundaries: Boundaries) -> bool:
    """Whether `x` is packed documents. Megatron passes those with a batch dimension of one."""
    if x.dim() == 2:
        return True
    return order == "thd" and x.shape[1] == 1 and boundaries.cu_seqlens_q is not None
