"""The matrix products and the FP8 state of a rank's experts, for `MoE` and `GroupedLinear`."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import nn

from fp8._calls import Fp8Call, GroupedCall, begin_calls
from fp8._casts import group_alignment, has_grouped_products

from ..._backends import Backend, at_least_float32
from ..._ops import (
    MOST_GROUPS,
    GroupedProjection,
    MainGrad,
    PaddedRows,
    Parameters,
    Projection,
    RowGroups,
    WgradQueue,
    project,
)
from ..config import LayerConfig
from ..linear_base import LinearSettings, Product, ProjectingLayer

_PerExpert = torch.Tensor | list[torch.Tensor]  # stacked along the first dimension, or listed
Operands = tuple[_PerExpert, _PerExpert | None]  # one product's weights, and its biases or None

# Grouped, E5M2 gradients are multiplied at bfloat16's speed. A product of this size keeps an H100
# busy for about as long as the host needs to launch it, so larger experts are better off in a loop.
_LARGE_PRODUCT_FLOPS = 1e11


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
        metas = [expert.fp8_meta for expert in experts]
        calls = begin_calls(metas, groups.sizes, self.training, x.device)
        # A grouped kernel would round the gradients for `main_grad` to 16 bits.
        if overwrite is not None or (calls and not _has_grouped_fp8(calls, x, operands)):
            return self._one_by_one(x.split(groups.sizes), operands, calls, backend, overwrite)
        return self._grouped(x, groups, operands, calls, backend)

    def _queue_for_wgrads(self) -> WgradQueue | None:
        first: Any = next(iter(self.values()))
        return first._queue_for_wgrads()

    def _grouped(
        self,
        x: torch.Tensor,
        groups: RowGroups,
        operands: Sequence[Operands],
        calls: list[Fp8Call] | None,
        backend: Backend,
    ) -> torch.Tensor:
        """Run each product for all experts at once."""
        padded = fp8 = None
        if calls is not None:
            padded = PaddedRows(groups, group_alignment(calls[0].gradient_format().microscaling))
            fp8 = GroupedCall(calls, padded.groups.tiles)
        chain = []
        for index, (weights, biases) in enumerate(operands):
            projection = GroupedProjection(
                backend,
                x.dtype,
                activation=self._activations[index],
                fp8=fp8,
                product=index,
                groups=groups if padded is None else padded.groups,
            )
            chain.append((projection, Parameters(_as_stacks(weights))))
            if biases is None and index < len(operands) - 1:
                continue
            x = project(
                x if padded is None else padded.pad(x), chain, queue=self._queue_for_wgrads()
            )
            x = x if padded is None else padded.unpad(x)
            chain = []
            if biases is not None:
                # Widened first, since its gradient is a sum over many rows.
                wide = at_least_float32(torch.cat(_as_stacks(biases)))
                x = (x + groups.of_each_row(wide)).to(x.dtype)
        return x

    def _one_by_one(
        self,
        parts: Sequence[torch.Tensor],
        operands: Sequence[Operands],
        calls: list[Fp8Call] | None,
        backend: Backend,
        overwrite: bool | None,
    ) -> torch.Tensor:
        """Run each expert as a dense layer, on its own rows."""
        by_expert = [(tuple(w), None if b is None else tuple(b)) for w, b in operands]
        results = []
        for expert, rows in enumerate(parts):
            products = []
            for index, (weights, biases) in enumerate(by_expert):
                projection = Projection(
                    backend,
                    rows.dtype,
                    activation=self._activations[index],
                    fp8=None if calls is None else calls[expert],
                    product=index,
                    main_grad=None if overwrite is None else MainGrad([weights[expert]], overwrite),
                )
                parameters = Parameters((weights[expert],), biases[expert] if biases else None)
                products.append((projection, parameters))
            results.append(project(rows, products, queue=self._queue_for_wgrads()))
        return torch.cat(results)


def _has_grouped_fp8(calls: list[Fp8Call], x: torch.Tensor, operands: Sequence[Operands]) -> bool:
    """Whether the experts of these `calls` can share their casts and products, and gain by it."""
    if not calls[0].casts or any(call.is_monitored for call in calls):
        return False
    gradient = calls[0].gradient_format()
    shapes = [weights[0].shape for weights, _ in operands]
    alignment = group_alignment(gradient.microscaling)
    if x.dtype != torch.bfloat16 or any(size % alignment for shape in shapes for size in shape):
        return False
    mean_flops = 2 * len(x) * min(shape.numel() for shape in shapes) / len(calls)
    if gradient.dtype == torch.float8_e5m2 and mean_flops > _LARGE_PRODUCT_FLOPS:
        return False
    return 1 < len(calls) <= MOST_GROUPS and has_grouped_products(x.device, gradient)


def _as_stacks(tensors: _PerExpert) -> tuple[torch.Tensor, ...]:
    """The parts of one stack of all experts' tensors."""
    return (tensors,) if isinstance(tensors, torch.Tensor) else tuple(one[None] for one in tensors)
