"""What a `MoE` is built from: its shared expert, its initial values and its checked arguments."""

import math
from dataclasses import dataclass
from numbers import Real
from typing import Any

import torch

from parallel_state import ArgumentError
from parallel_state._validation import one_of, whole_number

from ..._backends import GATED
from ..._ops import RouterScoring
from ..config import LayerConfig
from ..init import InitMethod, Normal
from ..projecting import Features, Product, ProjectingLayer


class SharedExpert(ProjectingLayer):
    """A tensor-parallel `LayerNormMLP` without its norm."""

    def __init__(
        self,
        config: LayerConfig,
        sizes: tuple[int, int],
        init_methods: tuple[InitMethod | None, InitMethod | None],
        *,
        activation: str,
        bias: bool,
        sequence_parallel: bool,
    ) -> None:
        super().__init__(
            [Product(("fc1_",), "column"), Product(("fc2_",), "row", activation=activation)],
            {"_config": config},
            sequence_parallel=sequence_parallel,
            return_bias=False,
            fuse_wgrad_accumulation=False,
        )
        outer = Features("hidden_size", sizes[0])
        inner = Features("shared_ffn_hidden_size", whole_number("shared_ffn_hidden_size", sizes[1]))
        parts = 2 if activation in GATED else 1
        fc1 = self._weight_spec("column", inputs=outer, outputs=inner, parts=parts)
        fc2 = self._weight_spec("row", inputs=inner, outputs=outer)
        self._declare_product("fc1_", fc1, "column", bias, init_methods[0])
        self._declare_product("fc2_", fc2, "row", bias, init_methods[1])


@dataclass(frozen=True)
class _EachExpert:
    method: InitMethod

    def __call__(self, stack: torch.Tensor) -> None:
        for matrix in stack:
            self.method(matrix)


def for_each_expert(method: InitMethod | None) -> InitMethod | None:
    """An `init_method` for a stack. On the stack itself, `method` would find the wrong fan-in."""
    return method if method is None or isinstance(method, Normal) else _EachExpert(method)


def checked_scoring(scoring: RouterScoring, num_experts: int) -> RouterScoring:
    one_of("score_function", scoring.score_function, ("softmax", "sigmoid"))
    coefficient("scaling_factor", scoring.scaling_factor)
    groups = whole_number("num_groups", scoring.num_groups)
    open_groups = whole_number("group_top_k", scoring.group_top_k)
    if num_experts % groups or open_groups > groups:
        raise ArgumentError(
            f"num_experts={num_experts} cannot be cut into num_groups={groups}, of which a token "
            f"takes group_top_k={open_groups}. Use equal groups, and no more than there are."
        )
    size = num_experts // groups
    if whole_number("top_k", scoring.top_k) > size * open_groups:
        raise ArgumentError(
            f"top_k={scoring.top_k}, but a token has only {size * open_groups} experts to choose "
            "from. Lower it."
        )
    if whole_number("group_score_experts", scoring.group_score_experts) > size and (
        open_groups < groups
    ):
        raise ArgumentError(
            f"group_score_experts={scoring.group_score_experts}, but a group has only {size} "
            "experts. Lower it."
        )
    return scoring


def coefficient(argument: str, value: Any) -> float:
    if isinstance(value, bool) or not isinstance(value, Real) or not 0 <= float(value) < math.inf:
        raise ArgumentError(f"{argument}={value!r} is not valid. Pass a number of at least 0.")
    return float(value)
