"""`Backend`: every kernel that the layers call, with its reference implementation in torch."""

from collections.abc import Callable
from functools import partial

import torch
import torch.nn.functional as F

from fp8._casts import CastConfig, Quantized, Stack, matmul, quantize
from parallel_state import _torch_private

from .interface import (
    ACTIVATIONS,
    GATED,
    QUICK_GELU_SLOPE,
    AttentionOptions,
    CrossEntropyRows,
    Normed,
    NormInputs,
    Operand,
    RowDropout,
    Slots,
    SoftmaxSums,
    TensorFunction,
    Weight,
    as_quantized,
    data_of,
)

_aten = torch.ops.aten
_CPU_BLOCK = 2**16  # so many values, with their temporaries, stay in a CPU's cache


def _quick_gelu(x: torch.Tensor) -> torch.Tensor:
    wide = at_least_float32(x)
    return (wide * torch.sigmoid(QUICK_GELU_SLOPE * wide)).to(x.dtype)


def _quick_gelu_backward(grad: torch.Tensor, x: torch.Tensor) -> torch.Tensor:
    """The gradient of quick GELU, whose derivative is SiLU's at `slope * x`."""
    at = QUICK_GELU_SLOPE * at_least_float32(x)
    return _aten.silu_backward(at_least_float32(grad), at).to(x.dtype)


def _sigmoid_backward(grad: torch.Tensor, x: torch.Tensor) -> torch.Tensor:
    y = torch.sigmoid(at_least_float32(x))
    return _aten.sigmoid_backward(at_least_float32(grad), y).to(x.dtype)


_FUNCTIONS: dict[str, TensorFunction] = {
    "gelu": partial(F.gelu, approximate="tanh"),
    "relu": F.relu,
    "silu": F.silu,
    "qgelu": _quick_gelu,
    "sigmoid": torch.sigmoid,
    "srelu": lambda x: F.relu(x) * F.relu(x),
}
_DERIVATIVES: dict[str, Callable[[torch.Tensor, torch.Tensor], torch.Tensor]] = {
    "gelu": lambda grad, x: _aten.gelu_backward.default(grad, x, approximate="tanh"),
    "relu": lambda grad, x: _aten.threshold_backward(grad, x, 0),
    "silu": _aten.silu_backward.default,
    "qgelu": _quick_gelu_backward,
    "sigmoid": _sigmoid_backward,
    "srelu": lambda grad, x: _aten.threshold_backward(grad * (2 * x), x, 0),
}


class Backend:
    """The torch back end, for any device, and the base of the others. `torch.compile` can trace it.

    Kernels keep nothing between calls, and their matrices have a row for each token. A kernel
    records no gradients, unless it is listed as differentiable. One that takes `cast` returns its
    result in FP8 unless that is None, exactly as if `quantize` had followed it.
    """

    name = "torch"

    # Casts, norms and activations

    def quantize(self, x: torch.Tensor | Stack, cast: CastConfig) -> Quantized:
        return quantize(x, cast)

    def norm(self, inputs: NormInputs, dtype: torch.dtype, cast: CastConfig | None) -> Normed:
        """The norm of `x` in `dtype`, each row's mean (LayerNorm only), and its 1 / deviation."""
        x, gamma, beta = in_working_precision(inputs)
        mean = None
        if beta is not None:
            y, mean, rstd = torch.native_layer_norm(x, gamma.shape, gamma, beta, inputs.norm.eps)
            mean = mean.flatten()
        elif _torch_private.has_fused_rms_norm(x):
            y, rstd = _torch_private.fused_rms_norm(x, gamma, inputs.norm.eps)
        else:
            rstd = x.square().mean(1, keepdim=True).add_(inputs.norm.eps).rsqrt_()
            y = (x * rstd).mul_(gamma)
        return self._cast(y if y.dtype == dtype else y.to(dtype), cast), mean, rstd.flatten()

    def norm_backward(
        self, grad: torch.Tensor, inputs: NormInputs, mean: torch.Tensor | None, rstd: torch.Tensor
    ) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor | None]:
        """The gradients of x, gamma and beta. `mean` and `rstd` may be another back end's."""
        x, gamma, beta = in_working_precision(inputs)
        grad = grad if grad.dtype == x.dtype else grad.to(x.dtype)
        if mean is None and _torch_private.has_fused_rms_norm(x):
            return *_torch_private.fused_rms_norm_backward(grad, x, gamma, rstd), None
        rstd = rstd.unsqueeze(1)
        if mean is not None:
            wanted = [True, True, True]  # the gradients of x, gamma and beta
            return _aten.native_layer_norm_backward.default(
                grad, x, gamma.shape, mean.unsqueeze(1), rstd, gamma, beta, wanted
            )
        normed = x * rstd
        weighted = grad * gamma
        grad_x = (weighted - normed * (weighted * normed).mean(1, keepdim=True)).mul_(rstd)
        return grad_x, (grad * normed).sum(0), None

    def has_fused_norm(self, inputs: NormInputs, dtype: torch.dtype) -> bool:
        """Whether a norm to `dtype` and its backward pass need no copies of `x`."""
        x, gamma, _, norm = inputs
        return (
            _torch_private.has_fused_rms_norm(x)
            and x.dtype == gamma.dtype == dtype
            and not norm.zero_centered
        )

    def activation(self, x: torch.Tensor, kind: str, cast: CastConfig | None) -> Operand:
        """Apply `kind`, which is one of `ACTIVATIONS`."""
        function = _FUNCTIONS[ACTIVATIONS[kind]]
        if kind not in GATED:
            return self._cast(function(x), cast)
        gate, up = x.chunk(2, 1)
        return self._cast(function(gate).mul_(up), cast)

    def activation_backward(
        self, grad: torch.Tensor, x: torch.Tensor, kind: str, cast: CastConfig | None
    ) -> Operand:
        function = _FUNCTIONS[ACTIVATIONS[kind]]
        derivative = _DERIVATIVES[ACTIVATIONS[kind]]
        if kind not in GATED:
            return self._cast(derivative(grad, x), cast)

        def of_both_halves(
            grad: torch.Tensor, x: torch.Tensor, out: torch.Tensor | None = None
        ) -> torch.Tensor:
            gate, up = x.chunk(2, 1)
            return torch.cat([derivative(grad * up, gate), grad * function(gate)], 1, out=out)

        if not (x.is_cpu and _torch_private.are_plain_tensors(grad, x)) or x.numel() <= _CPU_BLOCK:
            return self._cast(of_both_halves(grad, x), cast)
        result = x.new_empty(x.shape, dtype=torch.promote_types(grad.dtype, x.dtype))
        rows = max(1, _CPU_BLOCK // x.shape[1])
        for block in zip(grad.split(rows), x.split(rows), result.split(rows), strict=True):
            of_both_halves(*block)
        return self._cast(result, cast)

    def has_fused_activation(self, kind: str) -> bool:
        """Whether that activation and its backward pass are one kernel each."""
        return kind in ("gelu", "relu", "silu")

    # Matrix products

    def output(
        self,
        x: Operand,
        weight: Weight,
        bias: torch.Tensor | None,
        dtype: torch.dtype,
        out: torch.Tensor | None = None,
    ) -> torch.Tensor:
        """`x @ weight.T + bias`. In every product, both operands are in FP8 or neither is.

        Args:
            out: A contiguous matrix to write the result into.
        """
        if isinstance(weight, Quantized):
            # Gradients are sums of many small terms, so only this product may use the narrow
            # accumulators.
            return matmul(as_quantized(x), weight.t(), dtype, bias, fast_accum=True, out=out)
        x = data_of(x)
        if len(weight) == 1:
            return _product(x, weight[0].t(), bias, out)
        widths = [part.shape[0] for part in weight]
        biases = [None] * len(weight) if bias is None else bias.split(widths)
        parts = [(part.t(), part_bias) for part, part_bias in zip(weight, biases, strict=True)]
        if out is None:
            # A compiler cannot trace a product into part of a tensor, and a selective checkpoint
            # would skip the write.
            is_plain = _torch_private.are_plain_tensors(x, *weight)
            if not is_plain or _torch_private.in_selective_checkpoint():
                return torch.cat([_product(x, *part) for part in parts], 1)
            out = x.new_empty(x.shape[0], sum(widths))
        for part, columns in zip(parts, out.split(widths, 1), strict=True):
            _product(x, *part, columns)
        return out

    def input_gradient(
        self, grad: Operand, weight: Weight, dtype: torch.dtype, out: torch.Tensor | None = None
    ) -> torch.Tensor:
        """`grad @ weight`."""
        if isinstance(weight, Quantized):
            return matmul(as_quantized(grad), weight, dtype, out=out)
        if len(weight) == 1:
            return _product(data_of(grad), weight[0], None, out)
        grads = data_of(grad).split([part.shape[0] for part in weight], 1)
        total = _product(grads[0], weight[0], None, out)
        for columns, part in zip(grads[1:], weight[1:], strict=True):
            torch.addmm(total, columns, part, out=total)  # torch's FLOP counter misses `addmm_`
        return total

    def weight_gradient(self, grad: Operand, x: Operand, dtype: torch.dtype) -> torch.Tensor:
        """`grad.T @ x`."""
        if isinstance(x, Quantized):
            return matmul(as_quantized(grad).t(), x, dtype)
        return torch.mm(data_of(grad).t(), x)

    def accumulate_weight_gradient(self, grad: Operand, x: Operand, total: torch.Tensor) -> None:
        """`total += grad.T @ x`, without rounding the product to the operands' precision."""
        if isinstance(x, Quantized):
            total.add_(matmul(as_quantized(grad).t(), x, total.dtype))
        elif total.dtype == torch.float32 and _has_float32_product(x):
            total.add_(torch.mm(data_of(grad).t(), x, out_dtype=torch.float32))
        else:
            total.addmm_(data_of(grad).t().to(total.dtype), x.to(total.dtype))

    # Differentiable kernels on [sequence, batch, ...]

    def attention(
        self, q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, options: AttentionOptions
    ) -> torch.Tensor:
        """Attention on [sequence, batch, heads, head size]. There may be fewer K and V heads."""
        causal, scale, dropout = options
        group_size = q.shape[2] // k.shape[2]
        if group_size > 1 and q.is_cuda and not _torch_private.has_flash_attention(q, k, v):
            # The other fused kernel has no grouped heads, and torch's fallback keeps every score.
            k, v = (x.repeat_interleave(group_size, 2) for x in (k, v))
        with _torch_private.cudnn_for_round_lengths(q, k):
            q, k, v = (x.permute(1, 2, 0, 3) for x in (q, k, v))
            y = F.scaled_dot_product_attention(
                q, k, v, None, dropout, causal, scale=scale, enable_gqa=k.shape[1] != q.shape[1]
            )
        return y.permute(2, 0, 1, 3)

    def rotate(
        self, x: torch.Tensor, cos: torch.Tensor, sin: torch.Tensor, is_interleaved: bool = False
    ) -> torch.Tensor:
        """Apply rotary embeddings to the first `span` values of each head.

        Value i is paired with value i + span / 2, or with its neighbour if `is_interleaved`. `x` is
        [sequence, batch, heads, head size], and `cos` and `sin` are [sequence, 1, 1, span].
        """
        span = cos.shape[-1]
        leading = x if span == x.shape[-1] else x[..., :span]
        if is_interleaved:
            partners = torch.stack([-leading[..., 1::2], leading[..., ::2]], -1).flatten(-2)
        else:
            first, second = leading.chunk(2, -1)
            partners = torch.cat([-second, first], -1)
        rotated = (leading * cos + partners * sin).to(x.dtype)
        return rotated if span == x.shape[-1] else torch.cat([rotated, x[..., span:]], -1)

    def dropout_add(
        self, x: torch.Tensor, residual: torch.Tensor | None, dropout: RowDropout
    ) -> torch.Tensor:
        """`residual + dropout(x)`."""
        mask, positions, length = dropout
        _, batch, width = x.shape
        indices = (
            positions,
            torch.arange(batch, device=x.device),
            torch.arange(width, device=x.device),
        )
        dropped = mask.apply(x, indices, strides=(width, length * width, 1), sample_dim=1)
        return dropped if residual is None else residual + dropped

    # Combining experts' results

    def sum_slots(
        self, rows: torch.Tensor, slots: Slots, weights: torch.Tensor | None
    ) -> torch.Tensor:
        """Each token's sum of its rows, times their [tokens, top_k] `weights`, in a fixed order."""
        terms = _by_slot(rows, slots)
        if weights is not None:
            terms.mul_(weights[..., None])
        return terms.sum(1, dtype=rows.dtype)

    def sum_slots_backward(
        self, grad: torch.Tensor, rows: torch.Tensor, slots: Slots, weights: torch.Tensor
    ) -> tuple[torch.Tensor, torch.Tensor]:
        """The gradients of `rows` and `weights`."""
        of_rows = grad.index_select(0, slots.slot_of_row // weights.shape[1])
        of_weights = (of_rows * rows).sum(1, dtype=weights.dtype)
        of_rows.mul_(weights.flatten()[slots.slot_of_row, None])
        return of_rows, _by_slot(of_weights, slots)

    # Cross entropy on a shard of the vocabulary

    def softmax_sums(
        self, logits: torch.Tensor, sums_logits: bool, largest: TensorFunction
    ) -> SoftmaxSums:
        """The sums that the softmax of each row needs, in float32 or wider.

        `largest` is called once, and turns this rank's row maxima into those of all ranks.
        """
        rows, columns = logits.shape
        logits = at_least_float32(logits)
        top = largest(logits.amax(1) if columns else logits.new_full((rows,), -torch.inf))
        shifted = logits - top[:, None]
        return SoftmaxSums(top, shifted.exp().sum(1), shifted.sum(1) if sums_logits else None)

    def cross_entropy_gradient(
        self,
        logits: torch.Tensor,
        columns: int,
        rows: CrossEntropyRows,
        smoothing: float,
        vocab_size: int,
    ) -> torch.Tensor:
        """The gradient of `logits`. Logits past the first `columns` are padding, and get zero."""
        probabilities = (logits - rows.top[:, None]).sub_(rows.log_total[:, None]).exp_()
        result = probabilities.sub_(smoothing / vocab_size)
        column = rows.target.clamp(0, logits.shape[1] - 1)
        is_here = (column == rows.target).to(result.dtype)
        result.scatter_add_(1, column[:, None], is_here[:, None] * (smoothing - 1))
        result[:, columns:] = 0
        return result.mul_(rows.grad[:, None])

    def has_fused_cross_entropy(self, logits: torch.Tensor) -> bool:
        """Whether the two kernels above beat `F.cross_entropy`, which keeps float32 logits."""
        return False

    def _cast(self, x: torch.Tensor, cast: CastConfig | None) -> Operand:
        return x if cast is None else self.quantize(x, cast)


def at_least_float32(x: torch.Tensor) -> torch.Tensor:
    return x.to(torch.promote_types(x.dtype, torch.float32))


def _by_slot(rows: torch.Tensor, slots: Slots) -> torch.Tensor:
    """Put each row in its slot of [tokens, top_k, ...], with zeros for padding tokens."""
    count = slots.row_of_slot.numel()
    make = rows.new_empty if len(rows) == count else rows.new_zeros
    filled = make(count, *rows.shape[1:]).index_copy_(0, slots.slot_of_row, rows)
    return filled.unflatten(0, slots.row_of_slot.shape)


def _has_float32_product(x: torch.Tensor) -> bool:
    """Whether `torch.mm` takes `out_dtype=torch.float32` for `x`. For bfloat16 it needs Ampere."""
    if not x.is_cuda or x.dtype.itemsize != 2:
        return False
    return x.dtype == torch.float16 or torch.cuda.get_device_properties(x.device).major >= 8


def _product(
    a: torch.Tensor, b: torch.Tensor, bias: torch.Tensor | None, out: torch.Tensor | None = None
) -> torch.Tensor:
    return torch.mm(a, b, out=out) if bias is None else torch.addmm(bias, a, b, out=out)


def in_working_precision(
    inputs: NormInputs, for_vendor: bool = False
) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor | None]:
    """A norm's operands, in float32 or wider unless a GPU's fused kernel widens them itself.

    Apex's (`for_vendor`) always does. A CPU's LayerNorm sums the gradients of gamma and beta in
    their own dtype. A zero-centred gamma gets its 1 in float32, as 16 bits would round gamma away.
    """
    x, gamma, beta, norm = inputs
    is_fused = _torch_private.has_fused_rms_norm(x) if beta is None else not x.is_cpu
    is_wide = x.dtype.itemsize >= 4
    if not (for_vendor or is_fused or is_wide) or norm.zero_centered or x.dtype != gamma.dtype:
        x = at_least_float32(x)
        gamma = gamma.to(x.dtype)
        beta = None if beta is None else beta.to(x.dtype)
    return x, gamma + 1 if norm.zero_centered else gamma, beta
