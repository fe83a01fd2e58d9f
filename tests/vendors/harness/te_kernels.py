"""CPU substitutes for `transformer_engine_torch`, with its kernels' signatures and Hopper rules."""

import functools
import math

import torch
import torch.distributed as dist
import torch.nn.functional as F

from . import device, norms
from .device import require, vjp

KERNELS = {"get_cudnn_version": lambda: 91200, "get_cublasLt_version": lambda: 130000}
_DTYPES = {
    4: torch.float32,
    5: torch.float16,
    6: torch.bfloat16,
    7: torch.float8_e4m3fn,
    8: torch.float8_e5m2,
}
_FLOATS = (torch.float32, torch.float16, torch.bfloat16)


def kernel(function, name=None):
    @functools.wraps(function)
    def launch(*args, **kwargs):
        require(device.is_current(torch.device("cpu")), "its operands' device is the current one")
        with torch.autocast("cpu", enabled=False):
            return function(*args, **kwargs)

    KERNELS[name or function.__name__] = launch
    return function


def _is_fp8(x):
    return hasattr(x, "_fp8_dtype")


def _values(x):
    if not _is_fp8(x):
        require(x.dtype in _FLOATS, "float32, float16 or bfloat16")
        return x.detach().float()
    data = x._transpose.movedim(0, -1) if x._data is None else x._data
    return data.view(_DTYPES[x._fp8_dtype]).float() * x._scale_inv


def _write(y, dtype, quantizer, out=None):
    """A kernel's float32 result.

    Only a cast with a known scale is spared the rounding to `dtype`.
    """
    if quantizer is not None:
        return _cast(
            y if hasattr(quantizer, "scale") else y.to(dtype).float(), dtype, quantizer, out
        )
    return y.to(dtype).contiguous() if out is None else out.copy_(y.view(out.shape))


# Casts


def _largest(x):
    return x.abs().nan_to_num(0.0, math.inf).amax(0)  # fmaxf passes over a NaN


def _scale(amax, otherwise, limit):
    scale = torch.where(amax.isfinite() & (amax > 0), torch.tensor(limit) / amax, otherwise)
    return scale.clamp(max=torch.finfo(torch.float32).max)


def _cast(x, dtype, quantizer, out):
    out = create_empty_quantized_tensor(quantizer, x.shape, dtype) if out is None else out
    fp8 = _DTYPES[quantizer.dtype]
    limit, amax = torch.finfo(fp8).max, _largest(x.flatten())
    if hasattr(quantizer, "scale"):
        scale = quantizer.scale
        require(scale.dtype == quantizer.amax.dtype == torch.float32, "a float32 scale and amax")
        quantizer.amax.copy_(torch.maximum(quantizer.amax, amax))
    else:
        if quantizer.with_amax_reduction:
            dist.all_reduce(amax, dist.ReduceOp.MAX, quantizer.amax_reduction_group)
        scale = _scale(amax.clamp(min=quantizer.amax_epsilon), 1.0, limit)
        scale = scale.log2().floor().exp2() if quantizer.force_pow_2_scales else scale
    out._data = (x * scale).clamp(-limit, limit).to(fp8).view(torch.uint8).contiguous()
    out._scale_inv, out._fp8_dtype = scale.reciprocal().reshape(1), quantizer.dtype
    out._transpose, out._transpose_invalid = None, True
    if quantizer.columnwise_usage:
        out._create_transpose()
    return out


@kernel
def create_empty_quantized_tensor(quantizer, shape, dtype, device=None, pin_memory=False):
    import transformer_engine.pytorch as te

    if not isinstance(quantizer, te.Float8Quantizer | te.Float8CurrentScalingQuantizer):
        raise NotImplementedError(f"{type(quantizer).__name__} has no CPU substitute")
    data = torch.empty(shape, dtype=torch.uint8)
    parts = {
        "data": data,
        "fp8_scale_inv": torch.ones(1),
        "fp8_dtype": quantizer.dtype,
        "quantizer": quantizer,
    }
    if quantizer.internal:
        return te.Float8TensorStorage(fake_dtype=dtype, **parts)
    return te.Float8Tensor(shape=tuple(shape), dtype=dtype, **parts)


@kernel
def quantize(tensor, quantizer, output=None, noop=None):
    return tensor if quantizer is None else _cast(_values(tensor), tensor.dtype, quantizer, output)


@kernel
def bgrad_quantize(grad, quantizer):
    return grad.flatten(0, -2).sum(0), quantize(grad, quantizer)


@kernel
def dequantize(input, otype):
    return _values(input).to(_DTYPES[otype])


@kernel
def fp8_transpose(input, dtype, *, out):
    require(input.is_contiguous() and input.dtype == torch.uint8, "contiguous bytes")
    return input.movedim(-1, 0).contiguous()


@kernel
def fused_amax_and_scale_update_after_reduction(
    reduced, histories, scales, algorithm, dtype, margin
):
    limit = torch.finfo(_DTYPES[dtype]).max / 2**margin
    for now, history, scale in zip(
        reduced.split([len(s) for s in scales]), histories, scales, strict=True
    ):
        now = torch.where(now != 0, now, history[0])
        rolled = torch.cat([history[1:], now[None]])
        amax = _largest(rolled) if algorithm == "max" else now
        rolled[0] = 0
        history.copy_(torch.where(now != 0, rolled, history))  # an idle column is not rolled
        scale.copy_(torch.where(now != 0, _scale(amax, scale, limit), scale))


# Matrix products


def _check_gemm_operand(x, by_rows):
    if not _is_fp8(x):
        require(x.is_contiguous(), "contiguous operands")
        return
    data = x._data if by_rows else None if x._transpose_invalid else x._transpose
    require(data is not None, "FP8 data laid out along the summed dimension")
    require(data.is_contiguous() and data.data_ptr() % 16 == 0, "contiguous and aligned FP8 data")
    require(
        (data.shape[-1] if by_rows else data[0].numel()) % 16 == 0, "a summed size that 16 divides"
    )
    require(x._scale_inv.dtype == torch.float32 and x._scale_inv.shape == (1,), "one float32 scale")


@kernel
def generic_gemm(
    A, transa, B, transb, D, quantizer, out_dtype, bias, bias_type, gelu, gelu_in, grad, workspace,
    workspace_size, accumulate, use_split_accumulator, comm_overlap=None, comm_type=None,
    extra_output=None, bulk_overlap=False, alpha=1.0, beta=None,
):  # fmt: skip
    if gelu or comm_overlap is not None:
        raise NotImplementedError("GELU epilogues and userbuffers have no CPU substitute")
    dtype = A.dtype if out_dtype is None else _DTYPES[out_dtype]
    _check_gemm_operand(A, by_rows=transa)
    _check_gemm_operand(B, by_rows=not transb)
    a, b = _values(A).flatten(0, -2), _values(B)
    y = alpha * (b.flatten(0, -2).T if transb else b) @ (a.T if transa else a)
    if _is_fp8(A):
        require(
            _is_fp8(B) and y.shape[-1] * dtype.itemsize % 16 == 0,
            "two FP8 operands, and aligned output rows",
        )
    else:
        require(A.dtype == B.dtype and dtype in (A.dtype, torch.float32), "operands of one dtype")
    require(D is None or D.dtype == dtype, "an output of the stated dtype")
    if bias is not None and not grad:
        require(
            bias.dtype == (torch.bfloat16 if _is_fp8(A) and dtype == torch.float32 else dtype),
            "the bias's dtype",
        )
        y = y + bias
    if accumulate:
        y = y + (1.0 if beta is None else beta) * D
    grad_bias = b.flatten(0, -2).sum(0).to(dtype) if bias is not None and grad else None
    return [_write(y, dtype, quantizer, D), grad_bias, None, None]


# Norms


@kernel
def layernorm_fwd(
    input, weight, bias, eps, ln_out, quantizer, otype, sm_margin, zero_centered_gamma
):
    operands, dtype = [x for x in (input, weight, bias) if x is not None], _DTYPES[otype]
    require(input.numel() > 0, "at least one row")
    require(
        all(x.is_contiguous() and x.dtype == input.dtype for x in operands),
        "contiguous operands of one dtype",
    )
    require(
        input.dtype in (dtype, torch.float32),
        "a result in the input's dtype, unless that is float32",
    )
    y, mean, rstd = norms.forward(
        _values(input).flatten(0, -2), _values(weight) + zero_centered_gamma, bias, eps
    )
    return [_write(y.view(input.shape), dtype, quantizer, ln_out), mean, rstd]


@kernel
def rmsnorm_fwd(input, weight, eps, ln_out, quantizer, otype, sm_margin, zero_centered_gamma):
    return layernorm_fwd(
        input, weight, None, eps, ln_out, quantizer, otype, sm_margin, zero_centered_gamma
    )


@kernel
def layernorm_bwd(grad, x, mean, rstd, gamma, sm_margin, zero_centered_gamma, /):
    rows = x.flatten(0, -2)
    require(
        grad.shape == x.shape and rstd.shape == rows.shape[:1],
        "a gradient like x, and a statistic a row",
    )
    require(
        grad.dtype == gamma.dtype and x.dtype in (gamma.dtype, torch.float32),
        "a gradient in gamma's dtype",
    )
    grad_x, *others = norms.backward(
        grad.flatten(0, -2), rows, _values(gamma) + zero_centered_gamma, mean, rstd
    )
    return [grad_x.to(x.dtype).view(x.shape), *(other.to(gamma.dtype) for other in others)]


@kernel
def rmsnorm_bwd(grad, x, rstd, gamma, sm_margin, zero_centered_gamma, /):
    return layernorm_bwd(grad, x, None, rstd, gamma, sm_margin, zero_centered_gamma)


# Activations


def _add_activation(name, function):
    def derivative(grad, x, quantizer):
        require(grad.dtype == x.dtype, "a gradient in the input's dtype")
        return _write(vjp(function, grad, x), x.dtype, quantizer)

    kernel(lambda x, quantizer: _write(function(_values(x)), x.dtype, quantizer), name)
    kernel(derivative, f"d{name}")
    kernel(
        lambda grad, x, quantizer: bgrad_quantize(derivative(grad, x, None), quantizer),
        f"dbias_d{name}",
    )


def _gated(function):
    return lambda x: function(x.chunk(2, -1)[0]) * x.chunk(2, -1)[1]


_gelu = functools.partial(F.gelu, approximate="tanh")
_add_activation("gelu", _gelu)
_add_activation("geglu", _gated(_gelu))
_add_activation("silu", F.silu)
_add_activation("swiglu", _gated(F.silu))
_add_activation("relu", lambda x: torch.where(x > 0, x, 0))  # fmaxf again
_add_activation("reglu", _gated(F.relu))
_add_activation("glu", _gated(torch.sigmoid))
_add_activation("qgelu", _quick_gelu := lambda x: x * torch.sigmoid(1.702 * x))
_add_activation("qgeglu", _gated(_quick_gelu))
_add_activation("srelu", _squared_relu := lambda x: F.relu(x).square())
_add_activation("sreglu", _gated(_squared_relu))


# cuDNN's attention, on [sequence, batch, heads, head size] tensors


def _attend(q, k, v, scale, dropout, layout, mask_type, seed):
    lookahead = {
        "NVTE_NO_MASK": len(k),
        "NVTE_CAUSAL_MASK": 0,
        "NVTE_CAUSAL_BOTTOM_RIGHT_MASK": len(k) - len(q),
    }
    if not layout.__name__.startswith("NVTE_SB") or mask_type.__name__ not in lookahead:
        raise NotImplementedError(
            f"{layout.__name__} with {mask_type.__name__} has no CPU substitute"
        )
    q, k, v = (
        x.repeat_interleave(q.shape[2] // x.shape[2], 2).permute(1, 2, 0, 3) for x in (q, k, v)
    )
    scores = q @ k.mT * scale
    scores = scores + torch.full(scores.shape[2:], -math.inf).triu(
        1 + lookahead[mask_type.__name__]
    )
    keep = torch.rand(scores.shape, generator=torch.Generator().manual_seed(int(seed))) >= dropout
    return (scores.softmax(-1) * keep / (1 - dropout) @ v).permute(2, 0, 1, 3)


def _get_fused_attn_backend(params):
    return (
        (1, "")
        if _DTYPES[params.qkv_dtype].itemsize == 2 and params.head_dim_qk % 8 == 0
        else (-1, "unsupported")
    )


@kernel
def fused_attn_fwd(
    max_seqlen_q, max_seqlen_kv, is_training, scale, dropout, set_zero, layout, o_format,
    scale_inv_format, bias_type, mask_type, softmax_type, window, bottom_right_diagonal,
    cu_seqlens_q, cu_seqlens_kv, q, k, v, dtype, *unused,
):  # fmt: skip
    separate = layout.__name__ == "NVTE_SBHD_SBHD_SBHD"
    require(all(x.is_contiguous() for x in (q, k, v)) or not separate, "the layout that was stated")
    seed = torch.randint(2**62, ()) if dropout else torch.zeros((), dtype=torch.int64)
    y = _attend(
        q.float(),
        k.float(),
        v.float(),
        scale,
        dropout if is_training else 0.0,
        layout,
        mask_type,
        seed,
    )
    return [y.to(dtype).contiguous(), torch.empty(0), seed]


def _fused_attn_bwd(
    max_seqlen_q, max_seqlen_kv, scale, dropout, set_zero, layout, o_format, do_format, dqkv_layout,
    scale_inv_format, do_scale_inv_format, bias_type, mask_type, softmax_type, window,
    bottom_right_diagonal, deterministic, cu_seqlens_q, cu_seqlens_kv, q, k, v, y, grad, dtype,
    saved, *unused,
):  # fmt: skip
    with torch.enable_grad(), torch.autocast("cpu", enabled=False):
        leaves = [x.detach().float().requires_grad_() for x in (q, k, v)]
        y = _attend(*leaves, scale, dropout, layout, mask_type, saved[1])
        return [
            *(x.to(dtype) for x in torch.autograd.grad(y, leaves, grad.float().view(y.shape))),
            None,
            None,
        ]


# Neither needs a guard: one launches nothing, and autograd makes the device current for the other.
KERNELS.update(get_fused_attn_backend=_get_fused_attn_backend, fused_attn_bwd=_fused_attn_bwd)
