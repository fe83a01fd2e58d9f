"""The keywords of every layer (`LayerOptions`), and their checked form (`LayerConfig`)."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import TypedDict

import torch
import torch.distributed as dist

from parallel_state import ArgumentError, LayoutError, ParallelContext, ShardSpec
from parallel_state._groups import Coordinates
from parallel_state._log import log_once
from parallel_state._sharding import cut, equal_shares, whole
from parallel_state._validation import whole_number
from parallel_state.rng._internal import next_name

from .._backends import check_name
from .te_keywords import OVERLAP_FLAGS, check_keywords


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
    tp_comm_overlap: bool
    delay_wgrad_compute: bool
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
    axis: str  # along which the layer's weights can be split: "tp", or for experts "etp"
    tp_comm_overlap: bool = False
    delay_wgrad_compute: bool = False

    @classmethod
    def of(
        cls, layer: type, options: LayerOptions | LayerConfig, has_experts: bool = False
    ) -> LayerConfig:
        """Check the `options` of the class `layer`. `has_experts` is true for `GroupedLinear`."""
        if isinstance(options, LayerConfig):
            return options
        if "_config" in options:
            return options["_config"]
        check_keywords(layer, options, [*_KEYWORDS, *OVERLAP_FLAGS])
        coordinates = Coordinates(options.get("context"))
        expert_index = options.get("expert_index")
        if expert_index is not None and has_experts:
            raise ArgumentError(
                f"{layer.__name__} numbers its experts itself. Leave expert_index out."
            )
        if expert_index is not None:
            expert_index = whole_number("expert_index", expert_index, least=0)
        name = options.get("name")
        check_label("name", name, "the layer's path in the model, such as 'layers.3'")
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
            axis="etp" if has_experts or expert_index is not None else "tp",
            tp_comm_overlap=any(map(options.get, ("tp_comm_overlap", *OVERLAP_FLAGS))),
            delay_wgrad_compute=bool(options.get("delay_wgrad_compute")),
        )
        tp_size = options.get("tp_size", 1)
        if (tp_group := options.get("tp_group")) is not None:
            coordinates.take_group("tp_group", config.axis, tp_group)
        elif tp_size not in (1, config.size):
            raise LayoutError(
                f"tp_size={tp_size}, but the layer's context has {config.axis}={config.size}. "
                "Pass tp_group, or call initialize_model_parallel() before building the layer."
            )
        return config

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

    def require_sequence_parallel_for_overlap(self, sequence_parallel: bool) -> None:
        """Refuse `tp_comm_overlap` on a parallel layer that would all-reduce."""
        if self.tp_comm_overlap and self.size > 1 and not sequence_parallel:
            raise ArgumentError(
                f"Layer {self.name} has tp_comm_overlap=True or a ub_* flag, which overlaps the "
                "collectives of sequence parallelism. Pass sequence_parallel=True too, or leave "
                "it out."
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

    def shard(
        self, shape: tuple[int, ...], mode: str | None, argument: str, parts: int = 1
    ) -> ShardSpec:
        """This rank's shard of a linear layer's weight or bias, under the `parallel_mode` `mode`.

        Args:
            argument: The name of the size that `mode` splits, for an error message.
            parts: That dimension is this many blocks of that size, each split alike.
        """
        if mode is None:
            return whole(shape)
        dim = 0 if mode == "column" else 1
        length = self.share(argument, shape[dim] // parts)
        return cut(shape, dim, equal_shares(length, parts, self.size, self.rank))


def check_label(argument: str, value: object, wanted: str) -> None:
    if value is not None and not (isinstance(value, str) and value):
        raise ArgumentError(f"{argument}={value!r} is not valid. Pass {wanted}.")


def _name_of(given: str | None, coordinates: Coordinates, expert_index: int | None) -> str:
    """The layer's given name or its number, with the expert's index added if that is missing."""
    name = given or next_name(coordinates, expert_index)
    if expert_index is None:
        return name
    numbers = [part for part in name.split(".") if part.isdigit()]
    last_number = numbers[-1] if numbers else None
    has_the_index = given is not None and last_number == str(expert_index)
    return name if has_the_index else f"{name}.{expert_index}"
