"""Norms on their own."""

from collections.abc import Sequence

import torch
from typing_extensions import Unpack

from parallel_state._errors import ArgumentError
from parallel_state._text import whole_number
from parallel_state._torch_private import reshape_result

from .._backends.interface import Norm
from .._ops.norm import Normalize
from .base import Layer
from .site import LayerOptions


class _NormLayer(Layer):
    weight: torch.Tensor
    _kind: str

    def __init__(
        self,
        normalized_shape: int | Sequence[int],
        eps: float = 1e-5,
        *,
        zero_centered_gamma: bool = False,
        sequence_parallel: bool = False,
        **options: Unpack[LayerOptions],
    ) -> None:
        super().__init__(options)
        size, *more = (
            normalized_shape if isinstance(normalized_shape, Sequence) else [normalized_shape]
        )
        if more:
            raise ArgumentError(
                f"normalized_shape={normalized_shape} has several dimensions. Flatten them into "
                "one."
            )
        self._norm, self.sequence_parallel = Norm(eps, zero_centered_gamma), sequence_parallel
        self._declare_norm(
            "", whole_number("normalized_shape", size), self._kind, self._norm, sequence_parallel
        )

    def forward(self, inp: torch.Tensor) -> torch.Tensor:
        """Normalise the last dimension.

        The result has the input's dtype, whatever the parameters have.
        """
        size = self.weight.shape[0]
        self._check_width_and_device(inp, size, self.weight)
        if self.sequence_parallel:
            self._site.placement.group(self._site.axis)  # refuses a layer that predates the layout
        affine = self._completed(("weight", "bias"))
        rows = inp.reshape(-1, size)
        normed = Normalize.apply(
            rows, affine["weight"], affine["bias"], self._norm, self._kernels(inp)
        )
        return reshape_result(normed, tuple(inp.shape))

    def extra_repr(self) -> str:
        return f"{self.weight.shape[0]}, eps={self._norm.eps}, name={self.name!r}"


class LayerNorm(_NormLayer):
    """`(x - mean) / sqrt(variance + eps) * weight + bias` over the last dimension.

    Args:
        zero_centered_gamma: Store the weight minus one.
        sequence_parallel: Tensor-parallel ranks feed it different rows, so sum its gradients over
            them.
    """

    _kind = "LayerNorm"


class RMSNorm(_NormLayer):
    """`x / sqrt(mean(x**2) + eps) * weight` over the last dimension."""

    _kind = "RMSNorm"


NORMALIZATIONS = {"LayerNorm": LayerNorm, "RMSNorm": RMSNorm}
