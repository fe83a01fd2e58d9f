"""Norms on their own."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from typing_extensions import Unpack

from parallel_state import ArgumentError
from parallel_state._torch_private import reshape_result
from parallel_state._validation import whole_number

from .._backends import Norm
from .._ops import Normalize
from .base import Layer
from .config import LayerOptions


class _NormLayer(Layer):
    weight: torch.Tensor
    bias: torch.Tensor | None
    _kind: str

    def __init__(
        self,
        normalized_shape: int | Sequence[int] | None = None,
        eps: float = 1e-5,
        *,
        hidden_size: int | None = None,
        dtype: torch.dtype | None = None,
        zero_centered_gamma: bool = False,
        sequence_parallel: bool = False,
        **options: Unpack[LayerOptions],
    ) -> None:
        options["params_dtype"] = _either(params_dtype=options.get("params_dtype"), dtype=dtype)
        super().__init__(options)
        shape = _either(normalized_shape=normalized_shape, hidden_size=hidden_size)
        size, *more = shape if isinstance(shape, Sequence) else [shape]
        if more:
            raise ArgumentError(
                f"normalized_shape={normalized_shape} has several dimensions. Flatten them into "
                "one."
            )
        self._norm = Norm(eps, zero_centered_gamma)
        self.sequence_parallel = sequence_parallel = bool(sequence_parallel)
        size = whole_number("normalized_shape", size)
        self._declare_norm("", size, self._kind, self._norm, partial_grad=sequence_parallel)
        self._mark_partial_gradients()

    def forward(self, inp: torch.Tensor) -> torch.Tensor:
        """Normalise the last dimension.

        Args:
            inp: [..., features]. The result has its dtype, whatever the parameters have.
        """
        size = self.weight.shape[0]
        self._check_width_and_device(inp, size, self.weight)
        if self.sequence_parallel:
            # Refuses a layer that predates the layout.
            self._config.group()
        affine = self._with_gradient_sums({"weight": self.weight, "bias": self.bias})
        rows = inp.reshape(-1, size)
        normed = Normalize.apply(
            rows, affine["weight"], affine["bias"], self._norm, self._kernels(inp)
        )
        return reshape_result(normed, tuple(inp.shape))

    def _mark_partial_gradients(self) -> None:
        """With no group to sum over, ask the caller to, as Transformer Engine does.

        The mark is lost whenever a parameter is replaced.
        """
        config = self._config
        if self.sequence_parallel and config.coordinates.context is None and config.size == 1:
            for parameter in self.parameters():
                vars(parameter)["sequence_parallel"] = True

    @contextmanager
    def _converting(self) -> Iterator[None]:
        with super()._converting():
            yield
        self._mark_partial_gradients()

    @contextmanager
    def _loading(self, state: dict[str, Any], prefix: str) -> Iterator[None]:
        with super()._loading(state, prefix):
            yield
        self._mark_partial_gradients()

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self._mark_partial_gradients()

    def _conventions(self) -> dict[str, Any]:
        return {"zero_centered_gamma": bool(self._norm.zero_centered)}

    def extra_repr(self) -> str:
        return f"{self.weight.shape[0]}, eps={self._norm.eps}, name={self.name!r}"


class LayerNorm(_NormLayer):
    """`(x - mean) / sqrt(variance + eps) * weight + bias` over the last dimension.

    Args:
        normalized_shape: The size of that dimension.
        eps: Added to the variance.
        zero_centered_gamma: Store the weight minus one.
        sequence_parallel: Tensor-parallel ranks feed it different rows, so sum its gradients over
            them.
        hidden_size: Transformer Engine's other name for `normalized_shape`.
        dtype: Its other name for `params_dtype`.
        options: The keywords of every layer: see `Linear`.
    """

    _kind = "LayerNorm"


class RMSNorm(_NormLayer):
    """`x / sqrt(mean(x**2) + eps) * weight` over the last dimension.

    Args:
        normalized_shape: The size of that dimension.
        eps: Added to the mean square.
        zero_centered_gamma: Store the weight minus one.
        sequence_parallel: Tensor-parallel ranks feed it different rows, so sum its gradients over
            them.
        hidden_size: Transformer Engine's other name for `normalized_shape`.
        dtype: Its other name for `params_dtype`.
        options: The keywords of every layer: see `Linear`.
    """

    _kind = "RMSNorm"


NORMALIZATIONS = {"LayerNorm": LayerNorm, "RMSNorm": RMSNorm}


def _either(**names: Any) -> Any:
    """The value of an argument that has two names."""
    first, second = names.values()
    if first is not None and second is not None:
        raise ArgumentError(f"{' and '.join(names)} are one argument. Pass only one of them.")
    return second if first is None else first
