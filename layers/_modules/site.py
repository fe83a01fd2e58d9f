"""The keywords that every layer takes: where it stands in the model, and where it runs."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, TypedDict

import torch
import torch.distributed as dist

from parallel_state._context import ParallelContext
from parallel_state._errors import ArgumentError, LayoutError
from parallel_state._placement import Placement
from parallel_state._text import suggest, whole_number
from parallel_state.rng._stream import next_name

from .._backends.select import check_name


class LayerOptions(TypedDict, total=False):
    """Keywords of every layer.

    Attributes:
        name: The layer's path in the whole model. It keys random values and stored state.
        context: By default the current one. The layer keeps it.
        backend: "auto", "te", "triton", "apex" or "torch".
        generator: Draw initial values as torch would draw the whole tensors from it.
        expert_index: Makes this a layer of that expert, counted over all ranks, split over expert
            TP.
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
    _site: Site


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
class Site:
    """A layer's `LayerOptions`, resolved."""

    name: str
    is_named: bool  # by the user, rather than numbered
    placement: Placement
    backend: str
    generator: torch.Generator | None
    expert_index: int | None
    device: torch.device
    dtype: torch.dtype

    @classmethod
    def of(cls, layer: str, options: LayerOptions) -> Site:
        if "_site" in options:
            return options["_site"]
        _refuse_unknown(layer, options)
        placement, expert, name = (
            Placement(options.get("context")),
            options.get("expert_index"),
            options.get("name"),
        )
        expert = None if expert is None else whole_number("expert_index", expert, 0)
        if name is not None and not (isinstance(name, str) and name):
            raise ArgumentError(
                f"name={name!r} is not valid. Pass the layer's path in the model, such as "
                "'layers.3'."
            )
        device = options.get("device")
        site = cls(
            name or next_name(placement, expert),
            name is not None,
            placement,
            check_name(options.get("backend", "auto")),
            options.get("generator"),
            expert,
            torch.get_default_device() if device is None else torch.device(device),
            options.get("params_dtype") or torch.get_default_dtype(),
        )
        site._check_tp_arguments(options.get("tp_group"), options.get("tp_size", 1))
        return (
            site
            if expert is None
            else replace(site, name=_with_expert(site.name, expert, site.is_named))
        )

    @property
    def axis(self) -> str:
        """The axis along which this layer's weights can be split."""
        return "tp" if self.expert_index is None else "etp"

    @property
    def size(self) -> int:
        return self.placement.sizes[self.axis]

    @property
    def rank(self) -> int:
        return self.placement.ranks[self.axis]

    def child(self, name: str) -> Site:
        return replace(self, name=f"{self.name}.{name}")

    def share(self, argument: str, total: int) -> int:
        """One rank's share of `total`."""
        if total % self.size:
            raise LayoutError(
                f"{argument}={total} is not divisible by {self.axis}={self.size}, among which it "
                f"is split. Use a multiple of {self.size}, or another {self.axis}."
            )
        return total // self.size

    def span(self, start: int, length: int) -> tuple[int, int, range]:
        """This rank's one of equal spans that begin at `start`, for `cut`."""
        return start + self.rank * length, length, range(self.rank, self.rank + 1)

    def _check_tp_arguments(self, group: dist.ProcessGroup | None, size: int) -> None:
        context = self.placement.context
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


def _with_expert(name: str, index: int, is_named: bool) -> str:
    """A name that no other expert has."""
    numbers = [part for part in name.split(".") if part.isdigit()]
    return name if is_named and numbers[-1:] == [str(index)] else f"{name}.{index}"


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
