"""The keywords of every layer (`LayerOptions`), and their checked form (`LayerConfig`)."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import TypedDict

import torch
import torch.distributed as dist

from parallel_state import ArgumentError, LayoutError, ParallelContext
from parallel_state._groups import Coordinates
from parallel_state._log import log_once
from parallel_state._sharding import Span, equal_shares
from parallel_state._validation import whole_number
from parallel_state.rng._internal import next_name

from .._backends import check_name
from .te_keywords import check_keywords


class LayerOptions(TypedDict, total=False):
    """The keywords that every layer takes. The docstring of `Linear` explains them."""

    name: str | None
    context: ParallelContext | None
    backend: str
    generator: torch.Generator | None
    expert_index: int | None
    device: torch.device | str | None
    params_dtype: torch.dtype | None
    tp_group: dist.ProcessGroup | None
    tp_size: int
    _config: LayerConfig  # from a parent layer, in place of all the others


_KEYWORDS = [key for key in LayerOptions.__annotations__ if not key.startswith("_")]


@dataclass(frozen=True)
class LayerConfig:
    """A layer's `LayerOptions`, checked and with the defaults filled in."""

    name: str
    is_named: bool  # by the user, rather than numbered
    coordinates: Coordinates
    backend: str
    generator: torch.Generator | None
    expert_index: int | None
    device: torch.device
    dtype: torch.dtype
    has_experts: bool  # the layer holds several, as a `GroupedLinear` does

    @classmethod
    def of(
        cls, layer: type, options: LayerOptions | LayerConfig, has_experts: bool = False
    ) -> LayerConfig:
        """Check the `options` that the class `layer` was given."""
        if isinstance(options, LayerConfig):
            return options
        if "_config" in options:
            return options["_config"]
        check_keywords(layer, options, _KEYWORDS)
        coordinates = Coordinates(options.get("context"))
        expert_index = options.get("expert_index")
        if expert_index is not None and has_experts:
            raise ArgumentError(
                f"{layer.__name__} numbers its experts itself. Leave expert_index out."
            )
        if expert_index is not None:
            expert_index = whole_number("expert_index", expert_index, least=0)
        name = options.get("name")
        if name is not None and not (isinstance(name, str) and name):
            raise ArgumentError(
                f"name={name!r} is not valid. Pass the layer's path in the model, such as "
                "'layers.3'."
            )
        device = options.get("device")
        config = cls(
            name=_name_of(name, coordinates, expert_index),
            is_named=name is not None,
            coordinates=coordinates,
            backend=check_name(options.get("backend", "auto")),
            generator=options.get("generator"),
            expert_index=expert_index,
            device=torch.get_default_device() if device is None else torch.device(device),
            dtype=options.get("params_dtype") or torch.get_default_dtype(),
            has_experts=has_experts,
        )
        config._take_tp_arguments(options.get("tp_group"), options.get("tp_size", 1))
        return config

    @property
    def axis(self) -> str:
        """The axis along which this layer's weights can be split."""
        return "etp" if self.has_experts or self.expert_index is not None else "tp"

    @property
    def size(self) -> int:
        return self.coordinates.sizes[self.axis]

    @property
    def rank(self) -> int:
        return self.coordinates.ranks[self.axis]

    def group(self) -> dist.ProcessGroup | None:
        """The process group along `axis`, or None if the axis has size 1."""
        return self.coordinates.group(self.axis)

    def log_if_one_process(self) -> None:
        """Log that a parallel layer is not split, if that is for lack of a context."""
        if self.coordinates.context is None and max(self.coordinates.sizes.values()) == 1:
            log_once(
                "A parallel layer was built with no context, so it is whole and runs as on one "
                "process. To split it, call initialize_model_parallel() first."
            )

    def child(self, name: str) -> LayerConfig:
        return replace(self, name=f"{self.name}.{name}")

    def share(self, argument: str, total: int, axis: str | None = None) -> int:
        """One rank's share of `total` along `axis`, which is by default the layer's own."""
        axis = axis or self.axis
        ranks = self.coordinates.sizes[axis]
        if total % ranks:
            raise LayoutError(
                f"{argument}={total} is not divisible by {axis}={ranks}, among which it is split. "
                f"Use a multiple of {ranks}, or another {axis}."
            )
        return total // ranks

    def spans(self, length: int, parts: int = 1) -> list[Span]:
        """This rank's span of `length` elements in each of `parts` consecutive blocks."""
        return equal_shares(length, parts, self.size, self.rank)

    def _take_tp_arguments(self, group: dist.ProcessGroup | None, size: int) -> None:
        if group is not None:
            self.coordinates.take_group("tp_group", self.axis, group)
        elif size not in (1, self.size):
            raise LayoutError(
                f"tp_size={size}, but the layer's context has {self.axis}={self.size}. "
                "Pass tp_group, or call initialize_model_parallel() before building the layer."
            )


def _name_of(given: str | None, coordinates: Coordinates, expert_index: int | None) -> str:
    """The layer's given name or its number, with the expert's index added if that is missing."""
    name = given or next_name(coordinates, expert_index)
    if expert_index is None:
        return name
    numbers = [part for part in name.split(".") if part.isdigit()]
    last_number = numbers[-1] if numbers else None
    has_the_index = given is not None and last_number == str(expert_index)
    return name if has_the_index else f"{name}.{expert_index}"
