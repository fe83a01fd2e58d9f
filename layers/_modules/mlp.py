"""The feed-forward half of a transformer layer."""

from typing_extensions import Unpack

from parallel_state._text import one_of, whole_number

from .._backends.interface import ACTIVATIONS, GATED, Norm
from .base import InitMethod
from .norm import NORMALIZATIONS
from .projecting import Product, ProjectingLayer
from .site import LayerOptions


class LayerNormMLP(ProjectingLayer):
    """A norm, `fc1`, an activation and `fc2`. Other arguments are those of `LayerNormLinear`.

    Args:
        activation: "gelu" (the tanh form), "relu", "silu", "geglu" or "swiglu". With the last two,
            the whole `fc1_weight` is the gate's rows and then the linear part's, and each rank
            holds a share of both.
        set_parallel_mode: Make `fc1` column-parallel and `fc2` row-parallel.
        output_layer_init_method: Fills `fc2_weight`, as `init_method` fills `fc1_weight`.
    """

    def __init__(
        self,
        hidden_size: int,
        ffn_hidden_size: int,
        *,
        eps: float = 1e-5,
        normalization: str = "LayerNorm",
        zero_centered_gamma: bool = False,
        activation: str = "gelu",
        bias: bool = True,
        set_parallel_mode: bool = False,
        sequence_parallel: bool = False,
        return_bias: bool = False,
        init_method: InitMethod | None = None,
        output_layer_init_method: InitMethod | None = None,
        fuse_wgrad_accumulation: bool = False,
        **options: Unpack[LayerOptions],
    ) -> None:
        norm, kind = (
            Norm(eps, zero_centered_gamma),
            one_of("normalization", normalization, NORMALIZATIONS),
        )
        up, down = ("column", "row") if set_parallel_mode else (None, None)
        products = (
            Product(("fc1_",), up, norm),
            Product(("fc2_",), down, None, one_of("activation", activation, ACTIVATIONS)),
        )
        super().__init__(products, sequence_parallel, return_bias, fuse_wgrad_accumulation, options)
        self.hidden_size = whole_number("hidden_size", hidden_size)
        self.ffn_hidden_size, self.activation = (
            whole_number("ffn_hidden_size", ffn_hidden_size),
            activation,
        )

        outer, inner = ("hidden_size", hidden_size), ("ffn_hidden_size", ffn_hidden_size)
        self._declare_norm("layer_norm_", hidden_size, kind, norm, sequence_parallel)
        self._declare_product(
            "fc1_",
            self._weight_spec(up, outer, inner, 2 if activation in GATED else 1),
            up,
            bias,
            init_method,
        )
        self._declare_product(
            "fc2_", self._weight_spec(down, inner, outer), down, bias, output_layer_init_method
        )

    def extra_repr(self) -> str:
        return (
            f"{self.hidden_size}, {self.ffn_hidden_size}, activation={self.activation!r}, "
            f"name={self.name!r}"
        )
