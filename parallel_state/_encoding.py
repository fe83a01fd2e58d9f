"""Encoding dtypes and text for JSON and for tensors of bytes. Nothing is pickled."""

import json
from typing import Any

import torch


def dtype_name(dtype: torch.dtype) -> str:
    """The name of a dtype in JSON, such as "bfloat16"."""
    return str(dtype).removeprefix("torch.")


def dtype_named(name: str) -> torch.dtype:
    """The inverse of `dtype_name`."""
    dtype = vars(torch).get(name)
    if not isinstance(dtype, torch.dtype):
        raise ValueError(f"{name!r} is not a dtype")
    return dtype


def as_bytes(text: bytes) -> torch.Tensor:
    """A uint8 tensor on the CPU, with a copy of `text`."""
    return torch.frombuffer(bytearray(text), dtype=torch.uint8)


def from_json_bytes(data: torch.Tensor) -> Any:
    """The value whose JSON is in a uint8 tensor. Blanks at the end are ignored."""
    return json.loads(data.cpu().numpy().tobytes())
