"""The dense MLPs: `LayerNormMLP`, and the shared expert of a `MoE`."""

from dataclasses import replace

from typing_extensions import Unpack

from parallel_state._validation import one_of, whole_number

from .._backends import ACTIVATIONS, GATED, Norm
from .config import LayerConfig, LayerOptions
from .init import InitMethod
from .linear_base import LinearSettings, Product, ProjectingLayer
from .norm import NORMALIZATIONS
from .te_positions import with_te_positions


class _MLPBase(ProjectingLayer):
    """The base class of the layers with two matrix products, `fc1` and `fc2`."""

    def _declare_mlp(self, outer: int, inner: int, argument: str, settings: LinearSettings) -> None:
        """Add both products' parameters. `argument` is the name of the size `inner`."""
        fc1, fc2 = self._products
        parts = 2 if fc2.activation in GATED else 1
        fc1_spec = self._config.shard((parts * inner, outer), fc1.mode, argument, parts)
        fc2_spec = self._config.shard((outer, inner), fc2.mode, argument)
        self._declare_product("fc1_", fc1_spec, fc1.mode, settings)
        fc2_settings = replace(settings, init_method=settings.output_init)
        self._declare_product("fc2_", fc2_spec, fc2.mode, fc2_settings)


class SharedExpert(_MLPBase):
    """The expert that takes every token: a tensor-parallel `LayerNormMLP` without its norm."""

    def __init__(
        self, config: LayerConfig, outer: int, inner: int, activation: str, settings: LinearSettings
    ) -> None:
        products = [Product(("fc1_",), "column"), Product(("fc2_",), "row", activation=activation)]
        super().__init__(products, settings, config)
        self._declare_mlp(outer, inner, "shared_ffn_hidden_size", settings)


class LayerNormMLP(_MLPBase):
    """The feed-forward half of a transformer layer: a norm, `fc1`, an activation and `fc2`.

    Example:
        mlp = layers.LayerNormMLP(64, 256, activation="swiglu", set_parallel_mode=True, name="mlp")
        x = x + mlp(x)

    Args:
        hidden_size: The size of each input and output.
        ffn_hidden_size: The size between the two products, over all ranks.
        eps: Added to the variance.
        normalization: "LayerNorm" or "RMSNorm".
        zero_centered_gamma: Store the norm's weight minus one.
        activation: "gelu" (the tanh form), "qgelu" (the sigmoid form), "relu", "srelu" (squared)
            or "silu"; their gated forms "geglu", "qgeglu", "reglu", "sreglu" and "swiglu"; or
            "glu". With a gate, the whole `fc1_weight` is its rows and then the linear part's, and
            each rank holds a share of both.
        bias: Whether the linear products add a learned bias.
        set_parallel_mode: Make `fc1` column-parallel and `fc2` row-parallel.
        sequence_parallel: The layer takes and returns this rank's part of the first dimension.
        return_bias: Return `fc2_bias` beside the result, and do not add it.
        return_layernorm_output: Return the norm's result too, last.
        init_method: Fills the whole `fc1_weight`, of which each rank then keeps its shard.
        output_layer_init_method: Fills the whole `fc2_weight`.
        fuse_wgrad_accumulation: Add each weight's gradient into its `main_grad`.
        options: The keywords of every layer: see `Linear`.
    """

    @with_te_positions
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
        return_layernorm_output: bool = False,
        init_method: InitMethod | None = None,
        output_layer_init_method: InitMethod | None = None,
        fuse_wgrad_accumulation: bool = False,
        **options: Unpack[LayerOptions],
    ) -> None:
        one_of("normalization", normalization, NORMALIZATIONS)
        one_of("activation", activation, ACTIVATIONS)
        norm = Norm(eps, zero_centered_gamma)
        fc1 = Product(("fc1_",), mode="column" if set_parallel_mode else None, norm=norm)
        fc2 = Product(("fc2_",), mode="row" if set_parallel_mode else None, activation=activation)
        settings = LinearSettings(
            bias=bias,
            sequence_parallel=sequence_parallel,
            init_method=init_method,
            fuse_wgrad_accumulation=fuse_wgrad_accumulation,
            return_bias=return_bias,
            output_init=output_layer_init_method,
        )
        super().__init__([fc1, fc2], settings, options)
        self.hidden_size = whole_number("hidden_size", hidden_size)
        self.ffn_hidden_size = whole_number("ffn_hidden_size", ffn_hidden_size)
        self.activation = activation
        self.return_layernorm_output = return_layernorm_output
        self._declare_input_norm(hidden_size, normalization)
        self._declare_mlp(hidden_size, ffn_hidden_size, "ffn_hidden_size", settings)

    def extra_repr(self) -> str:
        return (
            f"{self.hidden_size}, {self.ffn_hidden_size}, activation={self.activation!r}, "
            f"name={self.name!r}"
        )
