"""What the layers with matrix products share: weights, FP8 state and the call of a projection."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, TypeVar

import torch

from fp8._begin import begin_call
from fp8._state import STATE_KEYS, Fp8Meta
from parallel_state._errors import ArgumentError
from parallel_state._sharding import ShardSpec, cut, whole
from parallel_state._torch_private import reshape_result

from .._backends.interface import Norm
from .._ops.chain import project
from .._ops.gradients import IntoMainGrad, MainGrad
from .._ops.projection import Parameters, Projection
from .base import InitMethod, Layer
from .site import LayerOptions

_Self = TypeVar("_Self", bound="ProjectingLayer")


@dataclass(frozen=True)
class Product:
    """One matrix product of a layer."""

    # Of its weights and biases; several are joined along the output features.
    prefixes: tuple[str, ...]
    mode: str | None
    norm: Norm | None = None
    activation: str | None = None


class ProjectingLayer(Layer):
    """Runs `products` one after the other. A subclass declares their parameters."""

    def __init__(
        self,
        products: Sequence[Product],
        sequence_parallel: bool,
        return_bias: bool,
        fuse_wgrad_accumulation: bool,
        options: LayerOptions,
    ) -> None:
        super().__init__(options)
        site = self._site
        self._products = tuple(products)
        self._is_parallel = sequence_parallel or any(product.mode for product in products)
        self.sequence_parallel = sequence_parallel and site.size > 1
        self.return_bias, self.fuse_wgrad_accumulation = return_bias, fuse_wgrad_accumulation
        self.fp8_meta = Fp8Meta(
            site.name,
            len(products),
            site.placement,
            site.axis if self._is_parallel else None,
            site.expert_index,
        )

    def forward(self, inp: torch.Tensor, is_first_microbatch: bool | None = None) -> Any:
        """Apply the layer to [sequence, ..., features].

        With `return_bias`, returns the last bias too, not added. With `fuse_wgrad_accumulation`, a
        true `is_first_microbatch` overwrites `main_grad` instead of adding.
        """
        first, last = self._products[0], self._products[-1]
        weight = self._first_weight()
        dtype = self._check_input(inp, weight.shape[1], weight)
        group = self._site.placement.group(self._site.axis) if self._is_parallel else None
        leading = self._leading_shape(inp, first.mode, last.mode)
        backend, fp8 = self._kernels(inp), begin_call(self.fp8_meta, self.training, inp)

        tensors, direct = self._operands(bool(is_first_microbatch))
        products = []
        for index, product in enumerate(self._products):
            projection = Projection(
                backend,
                dtype,
                mode=product.mode if group is not None else None,
                group=group,
                sequence_parallel=self.sequence_parallel,
                norm=product.norm,
                activation=product.activation,
                fp8=fp8,
                product=index,
                main_grad=direct.get(f"{product.prefixes[0]}weight"),
            )
            bias = _join([tensors.get(f"{prefix}bias") for prefix in product.prefixes])
            parameters = Parameters(
                weight=tuple(tensors[f"{prefix}weight"] for prefix in product.prefixes),
                bias=None if self.return_bias and product is last else bias,
                gamma=tensors["layer_norm_weight"] if product.norm else None,
                beta=tensors.get("layer_norm_bias") if product.norm else None,
            )
            products.append((projection, parameters))
        x = project(inp.reshape(-1, inp.shape[-1]), products)
        y = reshape_result(x, (*leading, x.shape[1]))
        if not self.return_bias:
            return y
        return y, y.new_empty(0) if bias is None else bias.to(dtype)

    def _declare_product(
        self,
        prefix: str,
        spec: ShardSpec,
        mode: str | None,
        has_bias: bool,
        init_method: InitMethod | None,
    ) -> None:
        """Add the weight that `spec` describes, and its bias."""
        # Under sequence parallelism, whatever is applied to this rank's tokens alone has a partial
        # gradient.
        sees_own_tokens = self.sequence_parallel and mode is None
        self._declare(
            f"{prefix}weight",
            replace(spec, partial_grad=spec.partial_grad or sees_own_tokens),
            init_method,
        )
        if not has_bias:
            self.register_parameter(f"{prefix}bias", None)
        elif mode == "column":
            spans = [(piece.offsets[0], piece.sizes[0], piece.holders) for piece in spec.pieces]
            bias = cut(spec.global_shape[:1], 0, spans)  # type: ignore[arg-type]
            self._declare(f"{prefix}bias", replace(bias, partial_grad=spec.partial_grad), 0.0)
        else:
            partial = sees_own_tokens or (self.sequence_parallel and self.return_bias)
            self._declare(f"{prefix}bias", whole(spec.global_shape[:1], partial_grad=partial), 0.0)

    def _weight_spec(
        self, mode: str | None, inputs: tuple[str, int], outputs: tuple[str, int], parts: int = 1
    ) -> ShardSpec:
        """The shard of a weight, given (argument, size) pairs.

        Its outputs are `parts` blocks, each split alike.
        """
        site, shape = self._site, (outputs[1] * parts, inputs[1])
        if mode == "row":
            return cut(shape, 1, [site.span(0, site.share(*inputs))])
        if mode == "column":
            return cut(
                shape,
                0,
                [site.span(part * outputs[1], site.share(*outputs)) for part in range(parts)],
            )
        return whole(shape)

    def _operands(self, overwrite: bool) -> tuple[dict[str, Any], dict[str, MainGrad]]:
        """The parameters to compute with, and the weights that go straight into `main_grad`."""
        direct, diverted = {}, {}
        for product in self._products if self.fuse_wgrad_accumulation else ():
            for name in (f"{prefix}weight" for prefix in product.prefixes):
                target = MainGrad(getattr(self, name), overwrite)
                if len(product.prefixes) == 1 and not self.shard_specs[name].partial_grad:
                    direct[name] = target
                else:
                    diverted[name] = IntoMainGrad.apply(target.weight, target)
        return self._completed(self.shard_specs, diverted), direct

    def _leading_shape(
        self, x: torch.Tensor, first_mode: str | None, last_mode: str | None
    ) -> tuple[int, ...]:
        """The output's shape, but for its features."""
        if not self.sequence_parallel:
            return tuple(x.shape[:-1])
        ranks = self._site.size
        length = x.shape[0] * ranks if first_mode == "column" else x.shape[0]
        if x.dim() < 2 or (last_mode == "row" and length % ranks):
            raise ArgumentError(
                f"{self._label} splits the first dimension among {ranks} ranks, but its input has "
                f"shape {tuple(x.shape)}. Pass [sequence, ..., features], with a multiple of "
                f"{ranks} positions."
            )
        return length // ranks if last_mode == "row" else length, *x.shape[1:-1]

    def _first_weight(self) -> torch.Tensor:
        return getattr(self, f"{self._products[0].prefixes[0]}weight")

    def _apply(
        self: _Self, fn: Callable[[torch.Tensor], torch.Tensor], recurse: bool = True
    ) -> _Self:
        super()._apply(fn, recurse)
        self.fp8_meta.follow(self._first_weight().device)
        return self

    def _save_to_state_dict(
        self, destination: dict[str, Any], prefix: str, keep_vars: bool
    ) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        # Copies, because a manager keeps all layers' state in one tensor, which safetensors would
        # refuse.
        for key, tensor in self.fp8_meta.tensors().items():
            destination[prefix + key] = tensor.clone(memory_format=torch.contiguous_format)

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *args: Any) -> None:
        stored = {
            key: state_dict.pop(prefix + key) for key in STATE_KEYS if prefix + key in state_dict
        }
        self.fp8_meta.check(stored)
        super()._load_from_state_dict(state_dict, prefix, *args)
        # A partial load that passes this layer by leaves its scales alone.
        if stored or any(prefix + name in state_dict for name in self.shard_specs):
            self.fp8_meta.load(stored, self._first_weight().device)


def _join(parts: list[Any]) -> Any:
    return parts[0] if len(parts) == 1 or parts[0] is None else torch.cat(parts)
