"""Linear layers."""

from typing_extensions import Unpack

from parallel_state._text import one_of, whole_number

from .._backends.interface import Norm
from .base import InitMethod
from .norm import NORMALIZATIONS
from .projecting import Product, ProjectingLayer
from .site import LayerOptions


class _SingleProduct(ProjectingLayer):
    def _declare_linear(
        self, in_features: int, out_features: int, bias: bool, init_method: InitMethod | None
    ) -> None:
        self.parallel_mode = self._products[0].mode
        self.in_features = whole_number("in_features", in_features)
        self.out_features = whole_number("out_features", out_features)
        spec = self._weight_spec(
            self.parallel_mode, ("in_features", in_features), ("out_features", out_features)
        )
        self._declare_product("", spec, self.parallel_mode, bias, init_method)

    def extra_repr(self) -> str:
        return (
            f"{self.in_features}, {self.out_features}, parallel_mode={self.parallel_mode!r}, "
            f"name={self.name!r}"
        )


class Linear(_SingleProduct):
    """`x @ weight.T + bias`. Sizes are those of the whole layer.

    Args:
        parallel_mode: "column" gives each tensor-parallel rank its part of the output features.
            "row" takes its part of the input features and sums the results. None leaves the layer
            whole.
        sequence_parallel: Outside a column-to-row pair, each rank holds its part of the first
            dimension.
        init_method: Fills the whole weight, of which each rank then keeps its shard.
        fuse_wgrad_accumulation: Add the weight's gradient into `weight.main_grad`, which the caller
            makes.
        options: `name`, `context`, `backend`, `generator`, `expert_index`, `device` and
            `params_dtype`.
    """

    def __init__(
        self,
        in_features: int,
        out_features: int,
        *,
        bias: bool = True,
        parallel_mode: str | None = None,
        sequence_parallel: bool = False,
        return_bias: bool = False,
        init_method: InitMethod | None = None,
        fuse_wgrad_accumulation: bool = False,
        **options: Unpack[LayerOptions],
    ) -> None:
        product = Product(("",), one_of("parallel_mode", parallel_mode, (None, "column", "row")))
        super().__init__(
            [product], sequence_parallel, return_bias, fuse_wgrad_accumulation, options
        )
        self._declare_linear(in_features, out_features, bias, init_method)


class LayerNormLinear(_SingleProduct):
    """A norm and a `Linear`, whose arguments it shares.

    It cannot be row-parallel: a norm needs whole rows.

    Args:
        normalization: "LayerNorm" or "RMSNorm".
        zero_centered_gamma: Store the norm's weight minus one.
    """

    def __init__(
        self,
        in_features: int,
        out_features: int,
        *,
        eps: float = 1e-5,
        normalization: str = "LayerNorm",
        zero_centered_gamma: bool = False,
        bias: bool = True,
        parallel_mode: str | None = None,
        sequence_parallel: bool = False,
        return_bias: bool = False,
        init_method: InitMethod | None = None,
        fuse_wgrad_accumulation: bool = False,
        **options: Unpack[LayerOptions],
    ) -> None:
        norm, kind = (
            Norm(eps, zero_centered_gamma),
            one_of("normalization", normalization, NORMALIZATIONS),
        )
        product = Product(("",), one_of("parallel_mode", parallel_mode, (None, "column")), norm)
        super().__init__(
            [product], sequence_parallel, return_bias, fuse_wgrad_accumulation, options
        )
        self._declare_norm(
            "layer_norm_", whole_number("in_features", in_features), kind, norm, sequence_parallel
        )
        self._declare_linear(in_features, out_features, bias, init_method)
