"""The matrix products and the FP8 state of a rank's experts, for `MoE` and `GroupedLinear`."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import nn

from fp8._calls import begin_call

from ..._backends import Backend
from ..._ops import MainGrad, Parameters, Projection, RowGroups, grouped_products, project
from ..config import LayerConfig
from ..linear_base import LinearSettings, Product, ProjectingLayer

_PerExpert = torch.Tensor | list[torch.Tensor]  # stacked along the first dimension, or listed
Operands = tuple[_PerExpert, _PerExpert | None]  # one product's weights, and its biases or None


class ExpertFp8State(ProjectingLayer):
    """One expert's FP8 state. The expert's weights are in the enclosing layer."""

    def __init__(self, config: LayerConfig, index: int, activations: Sequence[str | None]) -> None:
        products = [Product((), mode=None, activation=activation) for activation in activations]
        config = replace(config.child(f"experts.{index}"), expert_index=index, axis="etp")
        super().__init__(products, LinearSettings(), config)
        # The module has no parameter, so this buffer shows which device the model has moved to.
        self.register_buffer(
            "_device_marker", torch.empty(0, device=config.device), persistent=False
        )

    def _first_weight(self) -> torch.Tensor:
        return self.get_buffer("_device_marker")


class Experts(nn.ModuleDict):
    """This rank's experts, by their index over all ranks.

    Args:
        activations: The activation before each of an expert's products, or None.
    """

    def __init__(
        self, config: LayerConfig, count: int, activations: Sequence[str | None] = (None,)
    ) -> None:
        first = config.coordinates.ranks["ep"] * count
        indices = range(first, first + count)
        super().__init__({str(i): ExpertFp8State(config, i, activations) for i in indices})
        self._activations = tuple(activations)

    def __repr__(self) -> str:
        first, *_ = self
        return f"Experts({first} to {int(first) + len(self) - 1})"

    def apply_to(
        self,
        x: torch.Tensor,
        groups: RowGroups,
        operands: Sequence[Operands],
        backend: Backend,
        overwrite: bool | None = None,
    ) -> torch.Tensor:
        """Apply each expert's products to its rows of `x`, in the dtype of `x`.

        Args:
            overwrite: Whether weight gradients overwrite `main_grad`, or add to it. With None
                they go to `grad` instead.
        """
        experts: list[Any] = list(self.values())
        first = begin_call(experts[0].fp8_meta, self.training, x[: groups.sizes[0]])
        if first is None and overwrite is None:
            return self._grouped(x, groups, operands, backend)

        # Run each expert as a dense layer, so that every FP8 recipe casts it on its own. The
        # grouped kernel would also round the gradients for `main_grad` to 16 bits.
        parts = x.split(groups.sizes)
        calls = [first] + [
            begin_call(expert.fp8_meta, self.training, rows)
            for expert, rows in zip(experts[1:], parts[1:], strict=True)
        ]
        by_expert = [(tuple(w), None if b is None else tuple(b)) for w, b in operands]
        results = []
        for expert, (rows, call) in enumerate(zip(parts, calls, strict=True)):
            products = []
            for index, (weights, biases) in enumerate(by_expert):
                projection = Projection(
                    backend,
                    x.dtype,
                    activation=self._activations[index],
                    fp8=call,
                    product=index,
                    main_grad=None if overwrite is None else MainGrad([weights[expert]], overwrite),
                )
                parameters = Parameters((weights[expert],), biases[expert] if biases else None)
                products.append((projection, parameters))
            results.append(project(rows, products))
        return torch.cat(results)

    def _grouped(
        self, x: torch.Tensor, groups: RowGroups, operands: Sequence[Operands], backend: Backend
    ) -> torch.Tensor:
        weights = [_stacked(weight).to(x.dtype) for weight, _ in operands]
        biases = [bias for _, bias in operands]
        if all(bias is None for bias in biases):
            return grouped_products(x, weights, self._activations, groups, backend)
        for activation, weight, bias in zip(self._activations, weights, biases, strict=True):
            x = grouped_products(x, [weight], [activation], groups, backend)
            if bias is not None:
                # Widened first, since its gradient is a sum over many rows.
                wide = _stacked(bias).to(torch.promote_types(x.dtype, torch.float32))
                x = (x + groups.of_each_row(wide)).to(x.dtype)
        return x


def _stacked(tensors: _PerExpert) -> torch.Tensor:
    return tensors if isinstance(tensors, torch.Tensor) else torch.stack(tensors)
