"""`LayerNorm` and `RMSNorm` as separate layers."""

import math
from collections.abc import Sequence
from typing import TypeVar

import torch
from typing_extensions import Unpack

from parallel_state import ArgumentError
from parallel_state._torch_private import reshape_result
from parallel_state._validation import whole_number

from .._backends import Norm
from .._ops import Normalize
from .base import Layer
from .config import LayerOptions
from .te_positions import with_te_positions

_T = TypeVar("_T")


class _NormLayer(Layer):
    weight: torch.Tensor | None
    bias: torch.Tensor | None
    _kind: str

    @with_te_positions
    def __init__(
        self,
        normalized_shape: int | Sequence[int] | None = None,
        eps: float = 1e-5,
        *,
        hidden_size: int | None = None,
        dtype: torch.dtype | None = None,
        zero_centered_gamma: bool = False,
        sequence_parallel: bool = False,
        elementwise_affine: bool = True,
        **options: Unpack[LayerOptions],
    ) -> None:
        options["params_dtype"] = _either(params_dtype=options.get("params_dtype"), dtype=dtype)
        super().__init__(options)
        shape = _either(normalized_shape=normalized_shape, hidden_size=hidden_size)
        sizes = shape if isinstance(shape, Sequence) and shape else [shape]
        self.normalized_shape = tuple(whole_number("normalized_shape", size) for size in sizes)
        self._norm = Norm(eps, zero_centered_gamma and elementwise_affine)
        self.sequence_parallel = sequence_parallel = bool(sequence_parallel)
        if elementwise_affine:
            self._declare_norm(
                "", self.normalized_shape, self._kind, self._norm, partial_grad=sequence_parallel
            )
        else:
            self._declare("weight", None)
            self._declare("bias", None)
        self._after_tensors_replaced()

    def forward(self, inp: torch.Tensor) -> torch.Tensor:
        """Normalise the last dimensions.

        Args:
            inp: [..., *normalized_shape]. The result has its dtype, whatever the parameters have.
        """
        shape, weight = self.normalized_shape, self.weight
        self._check_width_and_device(inp, shape[-1], inp if weight is None else weight)
        if inp.shape[-len(shape) :] != shape:
            raise ArgumentError(
                f"{self._label} has normalized_shape={shape}, but its input has shape "
                f"{tuple(inp.shape)}. Pass one that ends in those sizes."
            )
        size = math.prod(shape)
        gamma: torch.Tensor | None
        if weight is None:
            gamma = inp.new_ones(size)
            beta = inp.new_zeros(size) if self._kind == "LayerNorm" else None
        else:
            if self.sequence_parallel:
                self._config.group()  # refuses a layer that predates the layout
            affine = self._with_gradient_sums({"weight": weight, "bias": self.bias})
            gamma, beta = (x if x is None else x.flatten() for x in affine.values())
        rows = inp.reshape(-1, size)
        normed = Normalize.apply(rows, gamma, beta, self._norm, self._backend_for(inp))
        return reshape_result(normed, tuple(inp.shape))

    def _after_tensors_replaced(self) -> None:
        """Mark the parameters `sequence_parallel` if there is no group to sum their gradients over.

        That asks the caller to sum them, as Transformer Engine does.
        """
        config = self._config
        if self.sequence_parallel and config.coordinates.context is None and config.size == 1:
            for parameter in self.parameters():
                vars(parameter)["sequence_parallel"] = True

    def _conventions(self) -> dict[str, int]:
        return {"zero_centered_gamma": bool(self._norm.zero_centered)}

    def extra_repr(self) -> str:
        sizes = " x ".join(map(str, self.normalized_shape))
        return f"{sizes}, eps={self._norm.eps}, name={self.name!r}"


class LayerNorm(_NormLayer):
    """Layer norm: `(x - mean) / sqrt(variance + eps) * weight + bias` over the last dimension.

    Args:
        normalized_shape: The size of that dimension, or the sizes of several.
        eps: Added to the variance.
        zero_centered_gamma: Store the weight minus one.
        sequence_parallel: Tensor-parallel ranks feed it different rows, so sum its gradients over
            them.
        elementwise_affine: False leaves the parameters out.
        hidden_size: Transformer Engine's other name for `normalized_shape`.
        dtype: Transformer Engine's other name for `params_dtype`.
        options: The keywords of every layer: see `Linear`.
    """

    _kind = "LayerNorm"


class RMSNorm(_NormLayer):
    """RMS norm: `x / sqrt(mean(x**2) + eps) * weight` over the last dimension.

    Args:
        normalized_shape: The size of that dimension, or the sizes of several.
        eps: Added to the mean square.
        zero_centered_gamma: Store the weight minus one.
        sequence_parallel: Tensor-parallel ranks feed it different rows, so sum its gradients over
            them.
        elementwise_affine: False leaves the parameters out.
        hidden_size: Transformer Engine's other name for `normalized_shape`.
        dtype: Transformer Engine's other name for `params_dtype`.
        options: The keywords of every layer: see `Linear`.
    """

    _kind = "RMSNorm"


NORMALIZATIONS = {"LayerNorm": LayerNorm, "RMSNorm": RMSNorm}


def _either(**names: _T) -> _T:
    """The value of an argument that has two names."""
    first, second = names.values()
    if first is not None and second is not None:
        raise ArgumentError(f"{' and '.join(names)} are one argument. Pass only one of them.")
    return second if first is None else first
