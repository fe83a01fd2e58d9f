"""`Linear` and `LayerNormLinear`: column-parallel, row-parallel or unsplit."""

from collections.abc import Mapping, Sequence

from typing_extensions import Unpack

from parallel_state import ArgumentError
from parallel_state._validation import one_of, whole_number

from .._backends import Norm
from .config import LayerOptions
from .init import InitMethod
from .linear_base import LinearSettings, Product, ProjectingLayer
from .norm import NORMALIZATIONS
from .te_positions import with_te_positions

_Split = Sequence[str] | Mapping[str, int] | None


class _SingleProduct(ProjectingLayer):
    """The base class of the layers with one matrix product."""

    def _declare_linear(
        self, in_features: int, rows: dict[str, int], settings: LinearSettings
    ) -> None:
        """Add the weights and biases. `rows` has each weight's output features, by its prefix."""
        self.parallel_mode = self._products[0].mode
        self.in_features = whole_number("in_features", in_features)
        self.out_features = sum(rows.values())
        for prefix, size in rows.items():
            outputs = f"parameters_split[{prefix[:-1]!r}]" if prefix else "out_features"
            argument = "in_features" if self.parallel_mode == "row" else outputs
            spec = self._config.shard((size, in_features), self.parallel_mode, argument)
            self._declare_product(prefix, spec, self.parallel_mode, settings)

    def extra_repr(self) -> str:
        return (
            f"{self.in_features}, {self.out_features}, parallel_mode={self.parallel_mode!r}, "
            f"name={self.name!r}"
        )


class Linear(_SingleProduct):
    """A linear layer, `x @ weight.T + bias`. It takes the whole sizes, and builds its shard.

    Example:
        up = layers.Linear(64, 256, parallel_mode="column", name="mlp.up")
        down = layers.Linear(256, 64, parallel_mode="row", name="mlp.down")
        y = down(F.gelu(up(x)))

    Args:
        in_features: The size of each input.
        out_features: The size of each output.
        bias: Whether to add a learned bias.
        parallel_mode: "column" gives each tensor-parallel rank its part of the output features.
            "row" takes its part of the input features, and sums the results. None leaves it whole.
        sequence_parallel: Outside a column-to-row pair, each rank holds its part of the first
            dimension.
        return_bias: Return the bias beside the product, and do not add it.
        init_method: Fills the whole weight, of which each rank then keeps its shard. By default
            `normal_init(0.023)`.
        fuse_wgrad_accumulation: Add the weight's gradient into `weight.main_grad`, without rounding
            it to 16 bits, and leave `weight.grad` None. You create and reduce `main_grad`. Biases
            and norms still use `grad`.
        parameters_split: Keep the weight and the bias in parts along the output features, as
            `<name>_weight` and `<name>_bias`. Pass names for equal parts, or each one's size. Under
            "column", the output is this rank's share of each in turn.
        options: The keywords of every layer, which follow.

    Keyword Args:
        name: Its path in the whole model, which keys its random values and stored state. Layers
            with one name on several stages are tied. By default it is numbered.
        context: The `ParallelContext` that the layer keeps; by default the current one.
        backend: "auto", "te", "triton", "apex" or "torch". On the meta device, all mean "torch".
        generator: Draw initial values as torch would draw the whole tensors from it.
        expert_index: Makes it a layer of that expert, counted over all ranks, on the expert groups.
            With no `name`, it is stored under its module path, with the last number replaced by the
            index: `experts.0` with `expert_index=4` becomes `experts.4`.
        device: Where to make the parameters; by default torch's default device.
        params_dtype: The parameters' dtype; by default torch's default dtype.
        tp_comm_overlap: Run each collective of sequence parallelism in chunks, beside its product.
            A parallel layer then needs `sequence_parallel`. Transformer Engine's `ub_*` flags turn
            it on too.
        delay_wgrad_compute: Leave the weights' gradients out of the backward pass, until
            `backward_dw()`. Inside a `Pipeline`, its schedule decides instead.
        tp_group, tp_size: Transformer Engine's. They are checked against the context, and a layer
            with no context is split over `tp_group`.
    """

    @with_te_positions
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
        parameters_split: _Split = None,
        **options: Unpack[LayerOptions],
    ) -> None:
        one_of("parallel_mode", parallel_mode, (None, "column", "row"))
        rows = _rows_by_prefix(out_features, parameters_split)
        settings = LinearSettings(
            bias, sequence_parallel, init_method, fuse_wgrad_accumulation, return_bias
        )
        super().__init__([Product(tuple(rows), parallel_mode)], settings, options)
        self._declare_linear(in_features, rows, settings)


class LayerNormLinear(_SingleProduct):
    """A norm, and then a `Linear`.

    Args:
        in_features: The size of each input.
        out_features: The size of each output.
        eps: Added to the variance.
        normalization: "LayerNorm" or "RMSNorm".
        zero_centered_gamma: Store the norm's weight minus one.
        bias: Whether the product adds a learned bias.
        parallel_mode: "column" gives each tensor-parallel rank its part of the output features.
            None leaves it whole. It cannot be "row", since a norm needs whole rows.
        sequence_parallel: The layer takes this rank's part of the first dimension.
        return_bias: Return the bias beside the product, and do not add it.
        init_method: Fills the whole weight, of which each rank then keeps its shard.
        fuse_wgrad_accumulation: Add the weight's gradient into `weight.main_grad`.
        parameters_split: As for `Linear`.
        return_layernorm_output: Return the norm's result too, last.
        options: The keywords of every layer: see `Linear`.
    """

    @with_te_positions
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
        parameters_split: _Split = None,
        return_layernorm_output: bool = False,
        **options: Unpack[LayerOptions],
    ) -> None:
        one_of("normalization", normalization, NORMALIZATIONS)
        one_of("parallel_mode", parallel_mode, (None, "column"))
        norm = Norm(eps, zero_centered_gamma)
        rows = _rows_by_prefix(out_features, parameters_split)
        settings = LinearSettings(
            bias, sequence_parallel, init_method, fuse_wgrad_accumulation, return_bias
        )
        super().__init__([Product(tuple(rows), parallel_mode, norm)], settings, options)
        self.return_layernorm_output = return_layernorm_output
        self._declare_input_norm(whole_number("in_features", in_features), normalization)
        self._declare_linear(in_features, rows, settings)


def _rows_by_prefix(out_features: int, split: _Split) -> dict[str, int]:
    """Check `parameters_split`, and return each weight's output features by its name's prefix."""
    whole_number("out_features", out_features)
    if not split:
        return {"": out_features}
    is_listed = isinstance(split, Mapping | Sequence) and not isinstance(split, str)
    if not is_listed or not all(isinstance(name, str) and name.isidentifier() for name in split):
        raise ArgumentError(
            f"parameters_split={split!r} is not valid. Pass names such as ('query', 'key'), or a "
            "dictionary of their sizes."
        )
    sizes = (
        split if isinstance(split, Mapping) else dict.fromkeys(split, out_features // len(split))
    )
    rows = {
        f"{name.rstrip('_')}_": whole_number(f"parameters_split[{name!r}]", size)
        for name, size in sizes.items()
    }
    if "layer_norm_" in rows or sum(rows.values()) != out_features:
        raise ArgumentError(
            f"parameters_split={split!r} does not cut out_features={out_features} into named "
            "parts. Pass different names whose number divides it, or sizes that add up to it."
        )
    return rows
