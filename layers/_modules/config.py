"""The keywords that every layer takes: where it stands in the model, and where it runs."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, TypedDict

import torch
import torch.distributed as dist

from parallel_state import ArgumentError, LayoutError, ParallelContext
from parallel_state._checks import suggest, whole_number
from parallel_state._runtime import Coordinates
from parallel_state._sharding import Span, equal_shares
from parallel_state.rng._internal import next_name

from .._backends import check_name


class LayerOptions(TypedDict, total=False):
    """Keywords of every layer.

    Attributes:
        name: The layer's path in the whole model. It keys random values and stored state.
        context: By default the current one. The layer keeps it.
        backend: "auto", "te", "triton", "apex" or "torch".
        generator: Draw initial values as torch would draw the whole tensors from it.
        expert_index: Makes this a layer of that expert, counted over all ranks, split over expert
            TP.
        device: Of the parameters; by default torch's.
        params_dtype: Of the parameters; by default torch's.
        tp_group, tp_size: Checked against the context, which is where they come from.
    """

    name: str | None
    context: ParallelContext | None
    backend: str
    generator: torch.Generator | None
    expert_index: int | None
    device: torch.device | str | None
    params_dtype: torch.dtype | None
    tp_group: dist.ProcessGroup | None
    tp_size: int
    _config: LayerConfig


# Transformer Engine's keywords that we lack, with the defaults at which they ask for nothing.
_OFF_BY_DEFAULT = """
    activation_params apply_residual_connection_post_layernorm checkpoint delay_wgrad_compute
    drop_path_rate get_rng_state_tracker micro_batch_size output_layernorm parallel_attention_mlp
    parameters_split return_layernorm_output return_layernorm_output_gathered rng_tracker_name
    rotary_pos_interleaved save_original_input seq_length softcap symmetric_ar_type ub_bulk_dgrad
    ub_bulk_wgrad ub_name ub_overlap_ag ub_overlap_rs ub_overlap_rs_dgrad ub_tp_comm_overlap
    window_size
"""
_UNIMPLEMENTED: dict[str, tuple[Any, ...]] = {
    **dict.fromkeys(_OFF_BY_DEFAULT.split(), (None, False)),
    "layer_type": ("encoder",),
    "softmax_type": ("vanilla",),
}


@dataclass(frozen=True)
class LayerConfig:
    """A layer's `LayerOptions`, resolved."""

    name: str
    is_named: bool  # by the user, rather than numbered
    coordinates: Coordinates
    backend: str
    generator: torch.Generator | None
    expert_index: int | None
    device: torch.device
    dtype: torch.dtype

    @classmethod
    def of(cls, layer: str, options: LayerOptions) -> LayerConfig:
        """Check the `options` that the class called `layer` was given."""
        if "_config" in options:  # a layer inside another
            return options["_config"]
        _refuse_unknown(layer, options)
        coordinates = Coordinates(options.get("context"))
        expert_index = options.get("expert_index")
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
        )
        config._check_tp_arguments(options.get("tp_group"), options.get("tp_size", 1))
        return config

    @property
    def axis(self) -> str:
        """The axis along which this layer's weights can be split."""
        return "tp" if self.expert_index is None else "etp"

    @property
    def size(self) -> int:
        return self.coordinates.sizes[self.axis]

    @property
    def rank(self) -> int:
        return self.coordinates.ranks[self.axis]

    def group(self) -> dist.ProcessGroup | None:
        """The ranks along `axis`, or None if this is the only one."""
        return self.coordinates.group(self.axis)

    def child(self, name: str) -> LayerConfig:
        return replace(self, name=f"{self.name}.{name}")

    def share(self, argument: str, total: int) -> int:
        """One rank's share of `total`."""
        if total % self.size:
            raise LayoutError(
                f"{argument}={total} is not divisible by {self.axis}={self.size}, among which it "
                f"is split. Use a multiple of {self.size}, or another {self.axis}."
            )
        return total // self.size

    def spans(self, length: int, parts: int = 1) -> list[Span]:
        """This rank's share, of `length`, in each of `parts` blocks."""
        return equal_shares(length, parts, self.size, self.rank)

    def _check_tp_arguments(self, group: dist.ProcessGroup | None, size: int) -> None:
        context = self.coordinates.context
        if group is not None and (group.size() > 1 or self.size > 1):
            given = dist.get_process_group_ranks(group)
            if context is None or tuple(given) != context._members[self.axis]:
                raise LayoutError(
                    f"tp_group has ranks {given}, which is not the {self.axis} group of the "
                    "layer's context. Layers take their groups from a context: call "
                    "initialize_model_parallel(), or pass context=."
                )
        elif size not in (1, self.size):
            raise LayoutError(
                f"tp_size={size}, but the layer's context has {self.axis}={self.size}. "
                "Leave it out, and call initialize_model_parallel() before building the layer."
            )


def _name_of(given: str | None, coordinates: Coordinates, expert_index: int | None) -> str:
    """The layer's name or number. No other expert has the same."""
    name = given or next_name(coordinates, expert_index)
    if expert_index is None:
        return name
    numbers = [part for part in name.split(".") if part.isdigit()]
    last_number = numbers[-1] if numbers else None
    has_the_index = given is not None and last_number == str(expert_index)
    return name if has_the_index else f"{name}.{expert_index}"


def _refuse_unknown(layer: str, options: Mapping[str, Any]) -> None:
    known = [key for key in LayerOptions.__annotations__ if not key.startswith("_")]
    for key, value in options.items():
        if key in _UNIMPLEMENTED and value not in _UNIMPLEMENTED[key]:
            raise ArgumentError(
                f"{layer} does not implement Transformer Engine's {key}={value!r}. Leave it out."
            )
        if key not in known and key not in _UNIMPLEMENTED:
            raise ArgumentError(
                f"{layer} has no argument {key!r}. See help(layers.{layer}) for its own. "
                f"{suggest(key, known)}"
            )
