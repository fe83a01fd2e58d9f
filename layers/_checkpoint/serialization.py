"""Python values with tensors in them, as bytes and without pickle.

docs/checkpoint-format.md specifies the encoding, which is part of the checkpoint format.
"""

import hashlib
import json
from collections import Counter, OrderedDict, deque
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch

from parallel_state import ArgumentError
from parallel_state._encoding import as_bytes, dtype_name, dtype_named
from parallel_state._sharding import is_dtensor

_LENGTH_BYTES = 8
# Subclasses come first. Any other subclass comes back as its base.
_MAPPINGS = {"Counter": Counter, "OrderedDict": OrderedDict, "dict": dict}
_COLLECTIONS = {"Size": torch.Size, "tuple": tuple, "set": set, "frozenset": frozenset}
_BYTES = {"bytes": bytes, "bytearray": bytearray}


def serialize(value: object, name: str) -> torch.Tensor:
    """A copy of `value`, as bytes on the CPU. `name` is what an error message calls it."""
    encoder = _ValueEncoder()
    try:
        text = json.dumps(encoder.encode(value), separators=(",", ":")).encode()
    except (TypeError, RecursionError) as error:
        raise ArgumentError(
            f"{name} cannot be stored without pickle: {error}. Use tensors, arrays, numbers, "
            "strings and bytes, in lists, tuples, sets and dicts."
        ) from None
    return torch.cat([as_bytes(len(text).to_bytes(_LENGTH_BYTES, "little") + text), *encoder.data])


def deserialize(data: torch.Tensor, device: torch.device) -> Any:
    """The inverse of `serialize`. Tensors that were not on the CPU go to `device`."""
    end = _LENGTH_BYTES + int.from_bytes(data[:_LENGTH_BYTES].numpy().tobytes(), "little")
    return _decode(json.loads(data[_LENGTH_BYTES:end].numpy().tobytes()), data[end:], device)


def digest_of(data: torch.Tensor) -> str:
    return hashlib.sha256(data.numpy().data).hexdigest()[:32]


def bytes_of(tensor: torch.Tensor) -> torch.Tensor:
    """A tensor's values in row-major order, as bytes on the CPU. They may be its own memory."""
    dense = tensor.detach().cpu().resolve_conj().resolve_neg().contiguous()
    flat = dense.as_strided((dense.numel(),), (1,))  # `view` would keep a lone element's stride
    return flat.view(torch.uint8)


class _ValueEncoder:
    """Turns a value into JSON, and collects the `data` that the JSON points into."""

    def __init__(self) -> None:
        self.data: list[torch.Tensor] = []
        self._size = 0

    def encode(self, value: Any) -> object:
        if isinstance(value, np.ndarray | np.generic):
            return self._array(value)
        if isinstance(value, int | float | str | None):
            return value
        if isinstance(value, torch.Tensor):
            return self._tensor(value)
        if isinstance(value, torch.dtype):
            return {"dtype": dtype_name(value)}
        if isinstance(value, list):
            return list(map(self.encode, value))
        if isinstance(value, deque):
            return {"deque": [self.encode(list(value)), value.maxlen]}
        if kind := _kind_of(value, _MAPPINGS):
            return {kind: [self.encode(list(pair)) for pair in value.items()]}
        if kind := _kind_of(value, _COLLECTIONS):
            items = list(map(self.encode, value))
            # A set's order differs between processes.
            return {kind: items if isinstance(value, tuple) else sorted(items, key=json.dumps)}
        if kind := _kind_of(value, _BYTES):
            return {kind: [self._add_bytes(value)]}
        raise TypeError(f"it holds a value of type {type(value).__name__}")

    def _tensor(self, tensor: torch.Tensor) -> object:
        is_dense = tensor.layout == torch.strided and not (tensor.is_quantized or tensor.is_nested)
        if is_dtensor(tensor) or tensor.is_meta or not is_dense:
            raise TypeError("it holds a DTensor, or a tensor that is not dense or has no values")
        span = self._add(bytes_of(tensor))
        return {"tensor": [span, dtype_name(tensor.dtype), tensor.shape, tensor.is_cpu]}

    def _array(self, array: np.ndarray | np.generic) -> object:
        if array.dtype.kind in "OV":
            raise TypeError(f"it holds an array of dtype {array.dtype}")
        shape = array.shape if isinstance(array, np.ndarray) else None
        return {"array": [self._add_bytes(array.tobytes()), array.dtype.str, shape]}

    def _add_bytes(self, data: bytes) -> tuple[int, int]:
        return self._add(as_bytes(data)) if data else (0, 0)

    def _add(self, data: torch.Tensor) -> tuple[int, int]:
        self.data.append(data)
        self._size += len(data)
        return self._size - len(data), self._size


def _kind_of(value: object, kinds: Mapping[str, type]) -> str | None:
    return next((kind for kind, base in kinds.items() if isinstance(value, base)), None)


def _decode(value: object, data: torch.Tensor, device: torch.device) -> Any:
    if isinstance(value, list):
        return [_decode(item, data, device) for item in value]
    if not isinstance(value, dict):
        return value
    ((kind, fields),) = value.items()
    fields = _decode(fields, data, device)
    if kind == "dtype":
        return dtype_named(fields)
    if kind == "deque":
        return deque(*fields)
    if kind in _MAPPINGS:
        return _MAPPINGS[kind](dict(fields))
    if kind in _COLLECTIONS:
        return _COLLECTIONS[kind](fields)
    own = data[slice(*fields[0])].clone()  # aligned, and with memory of its own
    if kind in _BYTES:
        return _BYTES[kind](own.numpy().data)
    if kind == "array":
        _, dtype, shape = fields
        flat = np.frombuffer(own.numpy(), dtype)
        return flat[0] if shape is None else flat.reshape(shape)
    _, dtype, shape, is_cpu = fields
    return own.view(dtype_named(dtype)).view(shape).to("cpu" if is_cpu else device)
