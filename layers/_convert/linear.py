"""`ConvertedLinear`, which takes the place of an `nn.Linear` and keeps its parameters."""

import math
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import nn

from fp8._calls import begin_call
from parallel_state import ShardSpec

from .._modules import (
    Declaration,
    Initializer,
    LayerConfig,
    LinearSettings,
    Product,
    ProjectingLayer,
)
from .._ops import (
    Parameters,
    Projection,
    TensorParallel,
    gather_from_tensor_model_parallel_region,
    project,
    projection_for,
    scatter_to_tensor_model_parallel_region,
)
from .blocks import Block, by_rank
from .operations import one_operation
from .plan import LinearStyle


@dataclass(frozen=True)
class LinearPlan:
    """What a linear layer is to become. `specs` has the shard of its weight, and of any bias."""

    style: LinearStyle
    specs: dict[str, ShardSpec]
    block: Block
    uses_fp8: bool
    has_adapter: bool  # which adds to its output, but may be off in some calls
    is_transposed: bool  # its weight is [inputs, outputs], as in GPT-2


class ConvertedLinear(ProjectingLayer):
    """A linear layer on [batch, sequence, features], split as a plan says.

    Attributes:
        in_features, out_features: The whole sizes.
        gathers_output: Whether a column-parallel layer gathers its output. A head's is turned off
            while its model computes a loss, which takes split logits.
    """

    weight: torch.Tensor
    bias: torch.Tensor | None

    def __init__(self, linear: nn.Module, plan: LinearPlan, config: LayerConfig) -> None:
        mode = plan.style.mode
        on_own_tokens = mode is None and plan.specs["weight"].partial_grad
        settings = LinearSettings(sequence_parallel=on_own_tokens)
        super().__init__([Product(("",), mode)], settings, config)
        shape = plan.specs["weight"].global_shape
        self.out_features, self.in_features = reversed(shape) if plan.is_transposed else shape
        self.parallel_mode = mode
        self.style = plan.style
        self.gathers_output = mode == "column" and plan.style.is_whole_outside
        self.block = plan.block
        self._uses_fp8 = plan.uses_fp8
        self._has_adapter = plan.has_adapter
        self._is_transposed = plan.is_transposed

        bound = 1 / math.sqrt(self.in_features or 1)  # as for `nn.Linear.reset_parameters`
        uniform = partial(nn.init.uniform_, a=-bound, b=bound)
        for name, spec in plan.specs.items():
            initializer = Initializer(uniform, f"{config.name}.{name}")
            declaration = Declaration.of_layer(spec, config.coordinates, initializer)
            self._add_parameter(name, getattr(linear, name), spec, declaration)
        if "bias" not in plan.specs:
            self.register_parameter("bias", None)

    def forward(self, input: torch.Tensor) -> torch.Tensor:  # type: ignore[override]
        """Apply the layer. The argument has torch's name."""
        return apply_linear(self, input)

    def product(
        self, x: torch.Tensor, mode: str | None, sequence_parallel: bool = False
    ) -> tuple[Projection, Parameters]:
        """The layer's matrix product for one call, with the collectives of `mode`."""
        group = None if mode is None else self._config.group()
        backend, dtype = self._backend_for(x), self._check_dtype(x, self.weight)
        fp8 = begin_call(self.fp8_meta, self.training, x) if self._uses_fp8 else None
        parallel = TensorParallel(group, sequence_parallel, overlaps=False)
        projection = projection_for(mode, parallel)(backend, dtype, fp8=fp8)
        return projection, self.operands()

    def operands(self) -> Parameters:
        tensors: Any = self._with_gradient_sums({"weight": self.weight, "bias": self.bias})
        weight = tensors["weight"].mT if self._is_transposed else tensors["weight"]
        return Parameters((weight,), tensors["bias"])

    def extra_repr(self) -> str:
        return f"{self.in_features}, {self.out_features}, parallel_mode={self.parallel_mode!r}"

    def _multiply(
        self, x: torch.Tensor, mode: str | None = None, scatters: bool = False
    ) -> torch.Tensor:
        width = self.weight.shape[0 if self._is_transposed else 1]
        self._check_width_and_device(x, width, self.weight)
        leading = (len(x) // self._config.size, *x.shape[1:-1]) if scatters else x.shape[:-1]
        return project(x, [self.product(x, mode, scatters)], leading, self._queue_for_wgrads())


def has_split_output(module: nn.Module) -> bool:
    """Whether `module` is a column-parallel layer whose output stays split, as by heads."""
    style = module.style if isinstance(module, ConvertedLinear) else LinearStyle()
    return style.mode == "column" and not style.is_whole_outside


@one_operation
def apply_linear(layer: ConvertedLinear, x: torch.Tensor) -> torch.Tensor:
    group = None if layer.parallel_mode is None else layer._config.group()
    block = layer.block
    if group is None:
        return layer._multiply(x)

    if layer.parallel_mode == "column":
        y = layer._multiply(block.input_for_columns(x, group, layer.name))
        if not layer.gathers_output:
            block.has_split_features = True
            return y
        y = gather_from_tensor_model_parallel_region(y, group)
        return y if y.shape[-1] == layer.out_features else y[..., : layer.out_features].contiguous()

    if layer.style.is_whole_outside:
        x = scatter_to_tensor_model_parallel_region(x, group)
    scatters = not layer._has_adapter and block.scatters(layer.name)
    y = layer._multiply(by_rank(x, group.size()) if scatters else x, "row", scatters)
    block.note_output(layer.name, y)
    return y
