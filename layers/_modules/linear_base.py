"""`ProjectingLayer`, the base of linear layers and MLPs: weights, FP8 state, forward."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from typing import Any

import torch

from fp8._calls import begin_call
from fp8._delayed import STATE_KEYS, Fp8Meta
from parallel_state import ArgumentError, ShardSpec
from parallel_state._sharding import Span, cut, whole
from parallel_state._torch_private import parameters_named

from .._backends import Norm
from .._ops import (
    MainGrad,
    Normalize,
    Parameters,
    TensorParallel,
    project,
    projection_for,
    shared_input,
)
from .base import Layer
from .config import LayerConfig, LayerOptions
from .init import InitMethod
from .te_keywords import check_keywords

_Tensors = dict[str, torch.Tensor]  # by name


@dataclass(frozen=True)
class LinearSettings:
    """The constructor keywords that the layers with matrix products share."""

    bias: bool = False
    sequence_parallel: bool = False
    init_method: InitMethod | None = None
    fuse_wgrad_accumulation: bool = False
    return_bias: bool = False
    output_init: InitMethod | None = None  # `output_layer_init_method`


@dataclass
class Product:
    """One matrix product (GEMM) of a layer, with the norm or activation that comes before it."""

    # The prefixes of its weights' and biases' names. Several are joined along the output features.
    prefixes: tuple[str, ...]
    mode: str | None  # the `parallel_mode`
    norm: Norm | None = None
    activation: str | None = None
    weights: tuple[str, ...] = field(init=False)
    biases: tuple[str, ...] = field(init=False)

    def __post_init__(self) -> None:
        self.weights = tuple(f"{prefix}weight" for prefix in self.prefixes)
        self.biases = tuple(f"{prefix}bias" for prefix in self.prefixes)

    def parameters(self, tensors: _Tensors, *, with_norm: bool) -> Parameters:
        """This product's parameters among its layer's `tensors`."""
        weight = tuple([tensors[name] for name in self.weights])
        bias = tensors.get(self.biases[0])
        if bias is not None and len(weight) > 1:
            bias = torch.cat([tensors[name] for name in self.biases])
        if not with_norm:
            return Parameters(weight, bias)
        return Parameters(
            weight, bias, tensors["layer_norm_weight"], tensors.get("layer_norm_bias")
        )


class ProjectingLayer(Layer):
    """A layer that runs matrix products in turn. A subclass declares their parameters."""

    def __init__(
        self,
        products: Sequence[Product],
        settings: LinearSettings,
        options: LayerOptions | LayerConfig,
    ) -> None:
        super().__init__(options)
        config = self._config
        self._products = tuple(products)
        self._is_parallel = settings.sequence_parallel or any(product.mode for product in products)
        if self._is_parallel:
            config.log_if_one_process()
        if any(product.mode for product in products):
            config.require_sequence_parallel_for_overlap(settings.sequence_parallel)
        self.sequence_parallel = settings.sequence_parallel and config.size > 1
        self.fuse_wgrad_accumulation = settings.fuse_wgrad_accumulation
        self.return_bias = settings.return_bias
        self.return_layernorm_output = False  # a subclass with a norm may set it
        self.fp8_meta = Fp8Meta(
            config.name,
            products=len(products),
            coordinates=config.coordinates,
            axis=config.axis if self._is_parallel else None,
            expert_index=config.expert_index,
        )
        if config.device.type != "meta":  # a lone rank may build on meta, to count parameters
            self.fp8_meta.take_identity()

    def forward(
        self, inp: torch.Tensor, is_first_microbatch: bool | None = None, **options: object
    ) -> Any:
        """Apply the layer.

        Args:
            inp: [sequence, ..., features].
            is_first_microbatch: With `fuse_wgrad_accumulation`, True overwrites `main_grad` instead
                of adding to it.
            options: Transformer Engine's other keywords. One that turns a feature on is refused.

        Returns:
            The output. Under `return_bias` or `return_layernorm_output` it is a tuple: the output,
                then the bias that was not added, then the norm's result, as far as asked for.
        """
        if options:
            check_keywords(self.forward, options)
        tensors = parameters_named(self, self.shard_specs)
        weight = tensors[self._products[0].weights[0]]
        dtype = self._check_input(inp, weight.shape[1], weight)
        group = self._config.group() if self._is_parallel else None
        if group is not None and self._needs_replicated_input:
            shared_input(inp, group, "activations", f"The input of {self._label}")
        leading = self._leading_shape(inp) if self.sequence_parallel else inp.shape[:-1]
        backend = self._backend_for(inp)
        fp8 = begin_call(self.fp8_meta, self.training, inp)
        tensors, main_grads = self._operands(tensors, overwrite=bool(is_first_microbatch))
        others = []
        if self.return_layernorm_output:
            gamma, beta = tensors["layer_norm_weight"], tensors.get("layer_norm_bias")
            rows = inp.reshape(-1, inp.shape[-1])
            rows = Normalize.apply(rows, gamma, beta, self._products[0].norm, backend).to(dtype)
            inp = rows.view(inp.shape)
            others.append(inp)
        parallel = TensorParallel(group, self.sequence_parallel, self._config.tp_comm_overlap)
        products = []
        for index, product in enumerate(self._products):
            norm = None if self.return_layernorm_output else product.norm  # it has run already
            projection = projection_for(product.mode, parallel)(
                backend, dtype, norm, product.activation, fp8, index, main_grads.get(index)
            )
            products.append((projection, product.parameters(tensors, with_norm=norm is not None)))
        if self.return_bias:
            projection, parameters = products[-1]
            products[-1] = projection, parameters._replace(bias=None)
            bias = parameters.bias
            others.insert(0, inp.new_empty(0, dtype=dtype) if bias is None else bias.to(dtype))
        y = project(inp, products, leading, self._queue_for_wgrads())
        return (y, *others) if others else y

    def _declare_input_norm(self, size: int, normalization: str) -> None:
        """Add the parameters of the first product's norm, if it has one."""
        if (norm := self._products[0].norm) is not None:
            partial_grad = self.sequence_parallel
            self._declare_norm(
                "layer_norm_", (size,), normalization, norm, partial_grad=partial_grad
            )

    def _declare_product(
        self, prefix: str, spec: ShardSpec, mode: str | None, settings: LinearSettings
    ) -> None:
        """Add the weight that `spec` describes, and its bias."""
        # Under sequence parallelism, whatever is applied to this rank's tokens alone has a partial
        # gradient.
        sees_own_tokens = self.sequence_parallel and mode is None
        weight_spec = replace(spec, partial_grad=spec.partial_grad or sees_own_tokens)
        self._declare(f"{prefix}weight", weight_spec, settings.init_method)

        shape = spec.global_shape[:1]
        if mode == "column":
            rows = [Span(piece.offsets[0], piece.sizes[0], piece.holders) for piece in spec.pieces]
            bias_spec = replace(cut(shape, 0, rows), partial_grad=spec.partial_grad)
        else:
            caller_adds_it = self.sequence_parallel and self.return_bias
            bias_spec = whole(shape, partial_grad=sees_own_tokens or caller_adds_it)
        self._declare(f"{prefix}bias", bias_spec if settings.bias else None, init=0.0)

    def _conventions(self) -> dict[str, int]:
        norm = self._products[0].norm
        return {} if norm is None else {"zero_centered_gamma": bool(norm.zero_centered)}

    def _operands(
        self, tensors: _Tensors, *, overwrite: bool
    ) -> tuple[_Tensors, dict[int, MainGrad]]:
        """The parameters to compute with, and each product's `MainGrad` by its number."""
        if not self.fuse_wgrad_accumulation:
            return self._with_gradient_sums(tensors), {}
        weights: _Tensors = {}
        main_grads = {}
        for number, product in enumerate(self._products):
            own = {name: tensors.pop(name) for name in product.weights}
            partial = {
                index: self.shard_specs[name]
                for index, name in enumerate(own)
                if self._sums_gradient(name, own[name])
            }
            group = self._config.group() if partial else None
            main_grads[number] = MainGrad(list(own.values()), overwrite, partial, group)
            weights |= own
        return self._with_gradient_sums(tensors) | weights, main_grads

    def _leading_shape(self, x: torch.Tensor) -> tuple[int, ...]:
        """The output's shape without its last dimension. Sequence parallelism changes the first."""
        ranks = self._config.size
        last_mode = self._products[-1].mode
        length = x.shape[0] * ranks if self._products[0].mode == "column" else x.shape[0]
        if x.dim() < 2 or (last_mode == "row" and length % ranks):
            raise ArgumentError(
                f"{self._label} splits the first dimension among {ranks} ranks, but its input has "
                f"shape {tuple(x.shape)}. Pass [sequence, ..., features], with a multiple of "
                f"{ranks} positions."
            )
        if last_mode == "row":
            length //= ranks
        return length, *x.shape[1:-1]

    @property
    def _needs_replicated_input(self) -> bool:
        """Whether all tensor-parallel ranks must be given the same input."""
        is_dense = self._config.expert_index is None
        return is_dense and self._products[0].mode == "column" and not self.sequence_parallel

    def _first_weight(self) -> torch.Tensor:
        return getattr(self, self._products[0].weights[0])

    def _reset_buffers(self) -> None:
        self.fp8_meta.load({}, self._first_weight().device)  # forget the old weights' amaxes

    @contextmanager
    def _converting(self) -> Iterator[None]:
        with super()._converting():
            yield
        self.fp8_meta.follow(self._first_weight().device)

    def _other_state(self) -> _Tensors:
        # Copy, because an FP8 manager keeps all layers' state as views of one tensor, and
        # safetensors refuses tensors that share memory.
        return {
            key: tensor.clone(memory_format=torch.contiguous_format)
            for key, tensor in self.fp8_meta.tensors().items()
        }

    @contextmanager
    def _loading(self, state: _Tensors, prefix: str) -> Iterator[None]:
        stored = pop_fp8_state(state, prefix)
        self.fp8_meta.check(stored)
        with super()._loading(state, prefix):
            yield
        # A partial load that has nothing for this layer leaves its scales alone.
        if stored or any(prefix + name in state for name in self.shard_specs):
            self.fp8_meta.load(stored, self._first_weight().device)


def pop_fp8_state(state: _Tensors, prefix: str) -> _Tensors:
    """Remove one layer's FP8 state from the state dict `state`, and return it."""
    return {key: state.pop(prefix + key) for key in STATE_KEYS if prefix + key in state}
