"""What the layers ask of a back end."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import torch

from fp8._casts import CastConfig, Quantized, Stack
from parallel_state.rng._internal import Mask

Operand = torch.Tensor | Quantized
Weight = Stack | Quantized

# Each activation's function. GELU is the tanh form, as in Transformer Engine.
GATED = {  # function(first half) * second half
    "geglu": "gelu",
    "glu": "sigmoid",
    "qgeglu": "qgelu",
    "reglu": "relu",
    "sreglu": "srelu",
    "swiglu": "silu",
}
ACTIVATIONS = {name: name for name in ("gelu", "qgelu", "relu", "silu", "srelu")} | GATED
QUICK_GELU_SLOPE = 1.702  # it is x * sigmoid(slope * x)


@dataclass(frozen=True)
class Norm:
    """A LayerNorm, or an RMSNorm if it is given no beta."""

    eps: float
    zero_centered: bool  # the stored weight is gamma - 1


class SoftmaxSums(NamedTuple):
    """For each row of logits: its shift, and sums over this rank's shifted columns."""

    top: torch.Tensor
    exponentials: torch.Tensor
    logits: torch.Tensor | None


class CrossEntropyRows(NamedTuple):
    """What the gradient of the cross entropy needs of each row."""

    top: torch.Tensor
    log_total: torch.Tensor  # of the shifted exponentials, over the whole vocabulary
    target: torch.Tensor  # its column, which is out of range if another rank has it
    grad: torch.Tensor  # of the row's loss


class Backend(ABC):
    """Kernels that keep nothing between calls.

    Matrices have a row for each token. A kernel records no gradients, unless it says that it is
    differentiable. One that takes `cast` returns its result in FP8 unless that is None, exactly as
    if `quantize` had followed it.
    """

    name: str

    # Casts, norms and activations

    @abstractmethod
    def quantize(self, x: torch.Tensor | Stack, cast: CastConfig) -> Quantized:
        """The matrix in FP8."""

    @abstractmethod
    def norm(
        self,
        x: torch.Tensor,
        gamma: torch.Tensor,
        beta: torch.Tensor | None,
        norm: Norm,
        dtype: torch.dtype,
        cast: CastConfig | None,
    ) -> tuple[Operand, torch.Tensor | None, torch.Tensor]:
        """The result in `dtype`, each row's mean (LayerNorm only), and its reciprocal deviation."""

    @abstractmethod
    def norm_backward(
        self,
        grad: torch.Tensor,
        x: torch.Tensor,
        gamma: torch.Tensor,
        beta: torch.Tensor | None,
        norm: Norm,
        mean: torch.Tensor | None,
        rstd: torch.Tensor,
    ) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor | None]:
        """The gradients of x, gamma and beta. The statistics may be another back end's."""

    @abstractmethod
    def has_fused_norm(
        self, x: torch.Tensor, gamma: torch.Tensor, norm: Norm, dtype: torch.dtype
    ) -> bool:
        """Whether a norm to `dtype` and its backward pass need no copies of `x`."""

    @abstractmethod
    def activation(self, x: torch.Tensor, kind: str, cast: CastConfig | None) -> Operand:
        """One of `ACTIVATIONS`."""

    @abstractmethod
    def activation_backward(
        self, grad: torch.Tensor, x: torch.Tensor, kind: str, cast: CastConfig | None
    ) -> Operand:
        """The gradient of x."""

    @abstractmethod
    def has_fused_activation(self, kind: str) -> bool:
        """Whether that activation and its backward pass are one kernel each."""

    # Matrix products

    @abstractmethod
    def output(
        self, x: Operand, weight: Weight, bias: torch.Tensor | None, dtype: torch.dtype
    ) -> torch.Tensor:
        """`x @ weight.T + bias`."""

    @abstractmethod
    def input_gradient(self, grad: Operand, weight: Weight, dtype: torch.dtype) -> torch.Tensor:
        """`grad @ weight`."""

    @abstractmethod
    def weight_gradient(self, grad: Operand, x: Operand, dtype: torch.dtype) -> torch.Tensor:
        """`grad.T @ x`."""

    @abstractmethod
    def accumulate_weight_gradient(self, grad: Operand, x: Operand, total: torch.Tensor) -> None:
        """`total += grad.T @ x`, without rounding the product to the operands' precision."""

    # Differentiable kernels on [sequence, batch, ...]

    @abstractmethod
    def attention(
        self,
        q: torch.Tensor,
        k: torch.Tensor,
        v: torch.Tensor,
        causal: bool,
        scale: float,
        dropout: float,
    ) -> torch.Tensor:
        """Attention on [sequence, batch, heads, head size]. There may be fewer K and V heads.

        Under `causal`, there are as many queries as keys.
        """

    @abstractmethod
    def rotate(
        self, x: torch.Tensor, cos: torch.Tensor, sin: torch.Tensor, is_interleaved: bool = False
    ) -> torch.Tensor:
        """Rotate the leading values of each head.

        Value i is paired with the one half a rotated span further, or with its neighbour if
        `is_interleaved`. `x` is [sequence, batch, heads, head size], and the others are [sequence,
        1, 1, span].
        """

    @abstractmethod
    def dropout_add(
        self,
        x: torch.Tensor,
        residual: torch.Tensor | None,
        mask: Mask,
        positions: torch.Tensor,
        length: int,
    ) -> torch.Tensor:
        """`residual + dropout(x)` on [sequence, batch, hidden].

        The rows are `positions` of a whole sequence of `length`.
        """

    # Cross entropy on a shard of the vocabulary

    @abstractmethod
    def softmax_sums(
        self,
        logits: torch.Tensor,
        sums_logits: bool,
        largest: Callable[[torch.Tensor], torch.Tensor],
    ) -> SoftmaxSums:
        """In float32 or wider.

        `largest` is called once, and turns this rank's row maxima into all ranks'.
        """

    @abstractmethod
    def cross_entropy_gradient(
        self,
        logits: torch.Tensor,
        columns: int,
        rows: CrossEntropyRows,
        smoothing: float,
        vocab_size: int,
    ) -> torch.Tensor:
        """The gradient of `logits`. Those past the first `columns` are padding, and get zero."""

    @abstractmethod
    def has_fused_cross_entropy(self, logits: torch.Tensor) -> bool:
        """Whether those two beat `F.cross_entropy`, which keeps the whole vocabulary in float32."""
