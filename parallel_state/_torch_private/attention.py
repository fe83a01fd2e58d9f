"""Torch's fused attention kernels, with the log-sum-exp that its public function hides.

Tensors are [sequence, batch, heads, head size], and the log-sum-exp is [sequence, batch, heads].
A backward kernel takes `(grad, q, k, v, out, lse)`. Its `out` and `lse` may be those of more keys
than it is given, and its results are then these keys' terms of the gradients.
"""

from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel

_aten = torch.ops.aten

_LSE_ALIGNMENT = 32  # of the memory-efficient kernel
_BIAS_ALIGNMENT = 16
_HALVES = (torch.float16, torch.bfloat16)
_IS_FLASH_BUILT = torch.backends.cuda.is_flash_attention_available() and not torch.version.hip
_OLDEST_FLASH_GPU = (8, 0)
_NEWEST_FLASH_GPU = (12, 1)
_LARGEST_HEAD = 256
# On these GPUs, FlashAttention's backward pass refuses most larger heads, and all with dropout.
_SMALL_SHARED_MEMORY = ((8, 6), (8, 7), (8, 9), (12, 0), (12, 1))
_LARGEST_HEAD_THERE = 192
_ROUND_LENGTH = 512
_ALL_BUT_CUDNN = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]


class Varlen(NamedTuple):
    """The arguments of FlashAttention's varlen kernel, for sequences that lie end to end."""

    cu_seqlens_q: torch.Tensor  # int32
    cu_seqlens_k: torch.Tensor
    longest: int  # at least the length of every sequence, of queries or of keys
    window: tuple[int, int]  # round the diagonal that ends at the bottom right; -1 is no limit
    scale: float
    dropout: float


def has_flash_attention(q: torch.Tensor, k: torch.Tensor, v: torch.Tensor) -> bool:
    """Whether `flash_attention` takes these tensors. ROCm's kernel has other shapes and no window.

    These are the conditions of torch's `can_use_flash_attention`, whose `SDPAParams` Dynamo cannot
    trace on every release.
    """
    if not (q.is_cuda and _IS_FLASH_BUILT and torch._C._get_flash_sdp_enabled()):
        return False
    gpu = torch.cuda.get_device_properties(q.device)
    capability = gpu.major, gpu.minor
    # Torch applies the lower limit only if a gradient is needed. A pass and its recomputation could
    # then get different kernels, and so different dropout masks.
    largest = _LARGEST_HEAD_THERE if capability in _SMALL_SHARED_MEMORY else _LARGEST_HEAD
    size = q.shape[3]
    return (
        _OLDEST_FLASH_GPU <= capability <= _NEWEST_FLASH_GPU
        and q.dtype in _HALVES
        and size % 8 == 0
        and size <= largest
        and all(x.shape[3] == size and x.stride(3) == 1 and len(x) > 0 for x in (q, k, v))
    )


def cudnn_for_round_lengths(q: torch.Tensor, k: torch.Tensor) -> AbstractContextManager[object]:
    """A context in which `F.scaled_dot_product_attention` uses cuDNN only for multiples of 512.

    Torch prefers cuDNN on Hopper and Blackwell, and cuDNN builds a plan for each new shape. Such
    lengths are few. The rule keeps no history, so a recomputation and a resumed run choose alike.
    """
    if not q.is_cuda or _are_lengths_round(q, k):
        return nullcontext()
    return sdpa_kernel(_ALL_BUT_CUDNN) if _are_all_kernels_enabled() else nullcontext()


def chooses_cudnn(
    q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, is_causal: bool, dropout: float
) -> bool:
    """Whether torch is free to choose this call's kernel, and would choose cuDNN's."""
    if not (q.is_cuda and _are_lengths_round(q, k) and _are_all_kernels_enabled()):
        return False
    q, k, v = (x.permute(1, 2, 0, 3) for x in (q, k, v))
    choice = torch._fused_sdp_choice(q, k, v, None, dropout, is_causal, enable_gqa=True)
    return choice == SDPBackend.CUDNN_ATTENTION.value


def _are_lengths_round(q: torch.Tensor, k: torch.Tensor) -> bool:
    return len(q) % _ROUND_LENGTH == 0 and len(k) % _ROUND_LENGTH == 0


def _are_all_kernels_enabled() -> bool:
    """Whether the user has left the choice to torch, and not used `sdpa_kernel` or the like."""
    return (
        torch._C._get_cudnn_sdp_enabled()
        and torch._C._get_flash_sdp_enabled()
        and torch._C._get_mem_efficient_sdp_enabled()
        and torch._C._get_math_sdp_enabled()
        and torch._C._get_overrideable_sdp_enabled()
    )


def flash_attention(
    q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, call: Varlen
) -> tuple[torch.Tensor, torch.Tensor]:
    """FlashAttention's differentiable output, and log-sum-exp. Dropout uses torch's generator."""
    # Every sample has the same sequences, so the batch passes for more heads.
    out, lse, *_ = _aten._flash_attention_forward(
        *(x.flatten(1, 2) for x in (q, k, v)), *_flash_arguments(call), False, **_keywords(call)
    )
    return out.unflatten(1, q.shape[1:3]), lse.t().unflatten(1, q.shape[1:3])


def flash_attention_backward(
    tensors: Sequence[torch.Tensor], call: Varlen, seed: int
) -> list[torch.Tensor]:
    """The gradients of q, k and v. With dropout, the forward pass's generator had `seed`."""
    grad, q, k, v, out, lse = (x.flatten(1, 2) for x in tensors)
    seed_and_offset = torch.zeros(2, dtype=torch.int64, device=q.device)
    if call.dropout:
        seed_and_offset[:1].fill_(seed)
    grads = _aten._flash_attention_backward(
        grad,
        q,
        k,
        v,
        out,
        lse.t().contiguous(),
        *_flash_arguments(call),
        seed_and_offset.view(torch.uint64),
        q.new_empty(0),
        **_keywords(call),
    )
    return [x.unflatten(1, (tensors[0].shape[1], -1)) for x in grads]


def _flash_arguments(call: Varlen) -> tuple[object, ...]:
    # One bound serves both sides, since the kernel takes that of the keys for "no limit" to a
    # window. A bound of 1 would select a path for decoding.
    longest = max(2, call.longest)
    return call.cu_seqlens_q, call.cu_seqlens_k, longest, longest, call.dropout, False


def _keywords(call: Varlen) -> dict[str, float]:
    left, right = call.window
    return {"scale": call.scale, "window_size_left": left, "window_size_right": right}


def has_biased_attention(q: torch.Tensor, v: torch.Tensor) -> bool:
    """Whether `biased_attention` takes these tensors."""
    if q.is_cpu:
        return q.shape[3] == v.shape[3]
    is_aligned = q.shape[3] % 8 == 0 and v.shape[3] % 8 == 0
    if not q.is_cuda or torch.version.hip or q.dtype == torch.float64 or not is_aligned:
        return False
    return q.dtype != torch.bfloat16 or torch.cuda.get_device_properties(q.device).major >= 8


def biased_attention(
    tensors: Sequence[torch.Tensor], bias: torch.Tensor | None, is_causal: bool, scale: float
) -> tuple[torch.Tensor, torch.Tensor]:
    """The output and log-sum-exp of attention on `(q, k, v)`, with `bias` added to the scores.

    A CPU runs its flash kernel, and a GPU the memory-efficient one. The causal diagonal starts at
    the top left. A row that `bias` hides wholly gets a wrong log-sum-exp.
    """
    q, k, v = (x.permute(1, 2, 0, 3) for x in tensors)
    if q.is_cpu:
        out, lse = _aten._scaled_dot_product_flash_attention_for_cpu(
            q, k, v, 0.0, is_causal, attn_mask=bias, scale=scale
        )
    else:
        k, v = _repeat_kv_heads(q, k, v)
        out, lse, *_ = _aten._scaled_dot_product_efficient_attention(
            q, k, v, _aligned_bias(bias, q, k), True, 0.0, is_causal, scale=scale
        )
    return out.permute(2, 0, 1, 3), lse[..., : q.shape[2]].permute(2, 0, 1)


def biased_attention_backward(
    tensors: Sequence[torch.Tensor], bias: torch.Tensor | None, is_causal: bool, scale: float
) -> list[torch.Tensor]:
    grad, q, k, v, out, lse = (x.movedim(0, 2) for x in tensors)
    if q.is_cpu:
        grads = _aten._scaled_dot_product_flash_attention_for_cpu_backward(
            grad, q, k, v, out, lse, 0.0, is_causal, attn_mask=bias, scale=scale
        )
        return [x.permute(2, 0, 1, 3) for x in grads]

    groups = k.shape[1]
    k, v = _repeat_kv_heads(q, k, v)
    out = out.transpose(1, 2).contiguous().transpose(1, 2)  # the kernel assumes these strides
    lse = F.pad(lse, (0, -q.shape[2] % _LSE_ALIGNMENT), value=torch.inf).contiguous()
    no_seed = torch.zeros((), dtype=torch.int64, device="cpu")
    wanted = [True, True, True, False]  # the gradients of q, k, v and the bias
    grad_q, *others, _ = _aten._scaled_dot_product_efficient_attention_backward(
        *(grad, q, k, v, _aligned_bias(bias, q, k), out, lse),
        *(no_seed, no_seed, 0.0, wanted, is_causal),
        scale=scale,
    )
    by_group = [x.unflatten(1, (groups, -1)).sum(2, dtype=torch.float32) for x in others]
    return [x.permute(2, 0, 1, 3) for x in (grad_q, *by_group)]


def _repeat_kv_heads(q: torch.Tensor, k: torch.Tensor, v: torch.Tensor) -> list[torch.Tensor]:
    """`k` and `v` with a head for each query head, as the memory-efficient kernel needs them."""
    group_size = q.shape[1] // k.shape[1]
    return [x if group_size == 1 else x.repeat_interleave(group_size, 1) for x in (k, v)]


def _aligned_bias(
    bias: torch.Tensor | None, q: torch.Tensor, k: torch.Tensor
) -> torch.Tensor | None:
    if bias is None:
        return None
    keys = k.shape[2]
    padded = F.pad(bias, (0, -keys % _BIAS_ALIGNMENT)).contiguous()
    return padded[..., :keys].expand(*q.shape[:3], keys)
