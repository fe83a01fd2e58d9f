"""What the layers with several experts share: their products, in FP8 or not."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import nn

from fp8._calls import Fp8Call, begin_call

from ..._backends import Backend
from ..._ops import Parameters, Projection, RowGroups, grouped_products, project
from ..config import LayerConfig
from ..projecting import Product, ProjectingLayer

# One product's weights, and its biases or None. Each is a stack, or a tensor for each expert.
Operands = tuple[Any, Any]


class ExpertScales(ProjectingLayer):
    """One expert's FP8 state. Its weights are in the layer around it."""

    def __init__(self, config: LayerConfig, index: int, activations: Sequence[str | None]) -> None:
        super().__init__(
            [Product((), mode=None, activation=activation) for activation in activations],
            {"_config": replace(config.child(f"experts.{index}"), expert_index=index)},
            sequence_parallel=False,
            return_bias=False,
            fuse_wgrad_accumulation=False,
        )
        # With no parameter, this is what follows the model to a device.
        self.register_buffer("_anchor", torch.empty(0, device=config.device), persistent=False)

    def _first_weight(self) -> torch.Tensor:
        return self.get_buffer("_anchor")


class Experts(nn.ModuleDict):
    """This rank's experts, by their index over all ranks.

    Args:
        activations: What comes before each of an expert's products.
    """

    def __init__(
        self, config: LayerConfig, count: int, activations: Sequence[str | None] = (None,)
    ) -> None:
        first = config.coordinates.ranks["ep"] * count
        indices = range(first, first + count)
        super().__init__({str(i): ExpertScales(config, i, activations) for i in indices})
        self._activations = tuple(activations)

    def __repr__(self) -> str:
        first, *_ = self
        return f"Experts({first} to {int(first) + len(self) - 1})"

    def apply_to(
        self, x: torch.Tensor, groups: RowGroups, operands: Sequence[Operands], backend: Backend
    ) -> torch.Tensor:
        """Each expert's products of its rows of `x`, in the dtype of that."""
        experts: list[Any] = list(self.values())
        first = begin_call(experts[0].fp8_meta, self.training, x[: groups.sizes[0]])
        if first is None:
            return self._grouped(x, groups, operands, backend)

        parts = x.split(groups.sizes)
        calls = [first] + [
            begin_call(expert.fp8_meta, self.training, rows)
            for expert, rows in zip(experts[1:], parts[1:], strict=True)
        ]
        by_expert = [(tuple(w), None if b is None else tuple(b)) for w, b in operands]
        results = [
            self._one_in_fp8(rows, call, backend, [(w[i], b and b[i]) for w, b in by_expert])
            for i, (rows, call) in enumerate(zip(parts, calls, strict=True))
        ]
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

    def _one_in_fp8(
        self, x: torch.Tensor, call: Fp8Call | None, backend: Backend, operands: Sequence[Operands]
    ) -> torch.Tensor:
        """As a dense layer would, so that every recipe casts each expert on its own."""
        products = [
            (
                Projection(backend, x.dtype, activation=activation, fp8=call, product=index),
                Parameters((operands[index][0],), operands[index][1]),
            )
            for index, activation in enumerate(self._activations)
        ]
        return project(x, products)


def _stacked(tensors: Any) -> torch.Tensor:
    return tensors if isinstance(tensors, torch.Tensor) else torch.stack(tensors)
