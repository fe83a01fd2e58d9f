"""CPU versions of the operators that torch has only for CUDA, or with other arguments on a CPU.

Each takes CPU tensors, and may give its results in any dtype, or None to leave one as it is.
"""

from collections.abc import Callable, Sequence
from functools import partial
from itertools import pairwise

import torch
import torch.nn.functional as F
from torch import Tensor
from torch._ops import OpOverload

from parallel_state._validation import ceil_div

from . import attention

_BLOCK = 128  # the size of a block with one scale, on Hopper


def _widened(x: Tensor) -> Tensor:
    """`x` in at least float32, in which CUDA's kernels compute."""
    return x.float() if x.is_floating_point() and x.dtype.itemsize < 4 else x


def _in_float32(operator: OpOverload, *args: object) -> object:
    """`operator` on float32 inputs. It suits norms, whose statistics CUDA keeps in float32."""
    return operator(*(_widened(x) if isinstance(x, Tensor) else x for x in args))


def _product(operator: OpOverload, *args: object, out: object = None, **factors: float) -> Tensor:
    """A matrix product in float32. CPUs take no `out_dtype`, and many are slow in 16 bits."""
    return operator(*(_widened(x) for x in args if isinstance(x, Tensor)), **factors)


def _softmax(operator: OpOverload, x: Tensor, dim: int, _half_to_float: bool) -> Tensor:
    return operator(_widened(x), dim, False)


def _softmax_backward(
    operator: OpOverload, grad: Tensor, output: Tensor, dim: int, _input_dtype: torch.dtype
) -> Tensor:
    return operator(_widened(grad), _widened(output), dim, _widened(grad).dtype)


def _rms_norm(
    x: Tensor, shape: Sequence[int], weight: Tensor | None, eps: float | None
) -> tuple[Tensor, Tensor]:
    x = _widened(x)
    eps = torch.finfo(x.dtype).eps if eps is None else eps
    rstd = (x.square().mean(list(range(-len(shape), 0)), keepdim=True) + eps).rsqrt()
    return x * rstd if weight is None else x * rstd * weight, rstd


def _rms_norm_backward(
    grad: Tensor,
    x: Tensor,
    shape: Sequence[int],
    rstd: Tensor,
    weight: Tensor | None,
    _mask: object,
) -> tuple[Tensor, Tensor]:
    grad, x = (_widened(one).reshape(rstd.numel(), -1) for one in (grad, x))
    rstd = rstd.reshape(-1, 1)
    normalized = x * rstd
    weighted = grad if weight is None else grad * weight.flatten()
    along = (weighted * normalized).mean(1, keepdim=True)
    return (weighted - normalized * along) * rstd, (grad * normalized).sum(0)


def _dequantized(data: Tensor, scales: Tensor) -> Tensor:
    """`data` times its scales. A dimension has a single scale, or one for each element or block."""
    scales = scales.reshape(1, 1) if scales.numel() == 1 else scales
    for dim, size in enumerate(data.shape):
        if scales.shape[dim] not in (1, size):
            scales = scales.repeat_interleave(_BLOCK, dim).narrow(dim, 0, size)
    return data.float() * scales


def _scaled_mm(
    a: Tensor,
    b: Tensor,
    scale_a: Tensor,
    scale_b: Tensor,
    bias: Tensor | None = None,
    *_options: object,
    out: Tensor | None = None,
) -> Tensor:
    product = _dequantized(a, scale_a) @ _dequantized(b, scale_b)
    return product if bias is None else product + bias


def _scaled_mm_v2(
    a: Tensor,
    b: Tensor,
    scale_a: list[Tensor],
    recipe_a: list[int],
    _swizzle_a: list[int],
    scale_b: list[Tensor],
    recipe_b: list[int],
    _swizzle_b: list[int],
    bias: Tensor | None,
    *_options: object,
    out: Tensor | None = None,
) -> Tensor:
    """`_scaled_mm` for block scales in cuBLAS's layout: [rows or columns, summed dimension]."""
    blocks = ceil_div(a.shape[1], _BLOCK)
    by_row = F.ScalingType.BlockWise1x128.value
    by_tile = F.ScalingType.BlockWise128x128.value  # transposed, and padded to four blocks
    (of_a,), (of_b,) = scale_a, scale_b
    if recipe_a == [by_tile]:
        of_a = of_a[:blocks].t()
    if recipe_b == [by_tile]:
        of_b = of_b[:blocks]
    elif recipe_b == [by_row]:
        of_b = of_b.t()
    return _scaled_mm(a, b, of_a, of_b, bias)


def _scaled_grouped_mm(
    a: Tensor, b: Tensor, scale_a: Tensor, scale_b: Tensor, ends: Tensor, *_options: object
) -> Tensor:
    """For a scale in each row and column. Groups cut the rows of `a`, or if `b` is 2-D the sum."""
    groups = [slice(*bounds) for bounds in pairwise([0, *ends.tolist()])]
    a, b, of_b = a.float(), b.float(), scale_b.view(len(groups), 1, -1)
    if b.dim() == 2:
        products = torch.stack([a[:, group] @ b[group] for group in groups])
        return products * scale_a.view(len(groups), -1, 1) * of_b
    product = a.new_zeros(len(a), b.shape[2])
    for group, matrix, scales in zip(groups, b, of_b, strict=True):
        product[group] = a[group] @ matrix * scales
    return product * scale_a[:, None]


def _counterparts() -> dict[OpOverload, Callable[..., object]]:
    aten = torch.ops.aten
    found: dict[OpOverload, Callable[..., object]] = {
        aten._flash_attention_forward.default: attention.flash_forward,
        aten._flash_attention_backward.default: attention.flash_backward,
        aten._efficient_attention_forward.default: attention.efficient_forward,
        aten._efficient_attention_backward.default: attention.efficient_backward,
        aten._fused_rms_norm.default: _rms_norm,
        aten._fused_rms_norm_backward.default: _rms_norm_backward,
        aten._scaled_grouped_mm.default: _scaled_grouped_mm,
        aten.log_sigmoid_backward.default: lambda grad, x, _buffer: grad * _widened(-x).sigmoid(),
    }
    for packet in (aten.native_layer_norm, aten.native_layer_norm_backward):
        found[packet.default] = partial(_in_float32, packet.default)
    for packet in (aten._softmax, aten._log_softmax):
        found[packet.default] = partial(_softmax, packet.default)
    for packet in (aten._softmax_backward_data, aten._log_softmax_backward_data):
        found[packet.default] = partial(_softmax_backward, packet.default)
    for packet in (aten.mm, aten.addmm, aten.bmm, aten.baddbmm):
        overloads = packet.default, packet.out, packet.dtype, packet.dtype_out
        found |= dict.fromkeys(overloads, partial(_product, packet.default))
    for packet, function in ((aten._scaled_mm, _scaled_mm), (aten._scaled_mm_v2, _scaled_mm_v2)):
        found[packet.default] = found[packet.out] = function
    return found


COUNTERPARTS = _counterparts()
