"""The bytes that a call of an operator moves, and the FLOPs of products that cuBLAS does not do."""

from collections.abc import Callable, Mapping
from functools import cache
from typing import Any

import torch
from torch._ops import OpOverload

from .._hardware import KernelCost
from . import stub

_Arguments = Mapping[str, Any]

_ONLY_WRITE = ("copy_", "fill_", "zero_", "_foreach_copy_", "_foreach_zero_", "normal_", "uniform_")
# These touch only a part of their first tensor.
_INDEXING = ("index", "index_select", "gather", "index_add_", "index_copy_", "_index_put_impl_")
_BACKWARD_FACTOR = 2.5  # attention's backward pass has five products, and its forward pass two


def cost_of(
    operator: OpOverload, args: tuple[object, ...], kwargs: _Arguments, result: object
) -> KernelCost:
    name, names, written = _schema_of(operator)
    given = dict(zip(names, args, strict=False), **kwargs)
    outputs = [given.get(key) for key in written] if written else result
    if name in _INDEXING:
        return KernelCost(2 * bytes_of(args[1:] if written else outputs))
    inputs = args[1:] if name in _ONLY_WRITE else args
    moved = bytes_of(inputs) + bytes_of(outputs)
    if name not in _FLOPS:
        return KernelCost(moved)
    itemsize = stub.tensors_in(args)[0].element_size()
    precision = {1: "fp8", 2: "bf16"}.get(itemsize, "fp32")
    return KernelCost(moved, _FLOPS[name](args, given), precision)


@cache
def _schema_of(operator: OpOverload) -> tuple[str, list[str], list[str]]:
    """An operator's name, those of its arguments, and those of the ones that it writes."""
    arguments = operator._schema.arguments
    written = [one.name for one in arguments if one.is_write]
    return operator.overloadpacket.__name__, [one.name for one in arguments], written


def bytes_of(value: object) -> int:
    """The bytes of the CUDA tensors in `value`. An expanded one has fewer than its shape says."""
    total = 0
    for x in stub.tensors_in(value):
        if x.is_cuda and x.layout == torch.strided:
            total += min(x.nbytes, x.untyped_storage().nbytes()) if 0 in x.stride() else x.nbytes
    return total


def _product_flops(args: Any, _given: _Arguments) -> float:
    """Of `a @ b`. In a grouped product, one of the two may have a matrix for each group."""
    a, b = args[:2]
    if a.dim() > b.dim():
        return 2.0 * b.numel() * a.shape[-2]
    return 2.0 * a.numel() * b.shape[-1]


def _attention_flops(_args: Any, given: _Arguments) -> float:
    """Of the scores that the mask leaves. Tensors are [..., tokens, heads, head size]."""
    query, key, value = given["query"], given["key"], given["value"]
    queries, keys = query.shape[-3], key.shape[-3]
    if (starts := given.get("cum_seq_k", given.get("cu_seqlens_k"))) is not None:
        queries, keys = (count / (len(starts) - 1) for count in (queries, keys))  # their means
    if given.get("is_causal") or given.get("custom_mask_type") or _has(given, "window_size_right"):
        keys -= min(queries, keys) / 2
    if _has(given, "window_size_left"):
        keys = min(keys, given["window_size_left"] + 1)
    rows = query.numel() / query.shape[-1]
    return 2.0 * rows * keys * (query.shape[-1] + value.shape[-1])


def _has(given: _Arguments, side: str) -> bool:
    """Whether attention's window ends on that side."""
    return given.get(side) is not None and given[side] >= 0


def _attention_backward_flops(args: Any, given: _Arguments) -> float:
    return _BACKWARD_FACTOR * _attention_flops(args, given)


_FLOPS: dict[str, Callable[[Any, _Arguments], float]] = {
    **dict.fromkeys(("_scaled_mm", "_scaled_mm_v2"), _product_flops),
    **dict.fromkeys(("_grouped_mm", "_scaled_grouped_mm"), _product_flops),
    "_flash_attention_forward": _attention_flops,
    "_efficient_attention_forward": _attention_flops,
    "_flash_attention_backward": _attention_backward_flops,
    "_efficient_attention_backward": _attention_backward_flops,
}
