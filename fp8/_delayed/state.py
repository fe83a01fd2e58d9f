"""`Fp8Meta`, the FP8 state that one layer owns, and finding the layers that have one."""

from __future__ import annotations

import copy
import functools
import weakref
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import torch
from torch import nn

from parallel_state import ArgumentError, _torch_private
from parallel_state._groups import Coordinates

from .._casts import LayerMonitor, WeightCache
from .._recipes import DelayedScaling
from .host_flags import HostFlags
from .registry import process_registry
from .scaling import ScalingState

if TYPE_CHECKING:
    from .manager import Fp8Manager

COLUMNS_PER_PRODUCT = {"scaling_fwd": 3, "scaling_bwd": 2}
_FIELDS = ("amax_history", "scale")
STATE_KEYS = tuple(
    f"fp8_meta.{direction}.{field}" for direction in COLUMNS_PER_PRODUCT for field in _FIELDS
)


@dataclass(eq=False, repr=False)
class Fp8Meta:
    """One layer's FP8 state: its `fp8_meta`, as in Transformer Engine.

    Index it with "scaling_fwd" or "scaling_bwd" once it has delayed-scaling state. The tensors are
    not buffers, which DDP would overwrite with rank 0's and `.bfloat16()` would round.

    Attributes:
        handle: A CPU tensor by which operations that are opaque to the compiler find this object.
            As a tensor it is an input of the graph, so one graph serves every layer.
        scale_updates: How often a manager or a load has set the scales.
        is_tied: Whether another pipeline stage has a copy of the layer.
        has_unshared_amaxes: The layer has recorded amaxes that its tied copies do not have yet.
        weight_cache, monitor: Set while a `cache_weights` or a `monitor` scope holds the layer.
    """

    name: str
    products: int
    coordinates: Coordinates
    axis: str | None  # along which the layer's weights or tokens are split
    expert_index: int | None

    def __post_init__(self) -> None:
        self.used = False  # whether the layer has ever run in FP8
        self._scalings: dict[str, ScalingState] = {}
        self._manager: weakref.ref[Fp8Manager] | None = None
        self._reset_transient_state()

    @functools.cached_property
    def identity(self) -> str:
        """A name for the layer that is unique in its context, and the same on every rank."""
        return process_registry.new_identity(self.name, self.coordinates.context)

    def take_identity(self) -> None:
        """Assign `identity` now, as ranks build layers in one order but may run them in others."""
        self.identity = process_registry.new_identity(self.name, self.coordinates.context)

    def _reset_transient_state(self) -> None:
        """Initialise the attributes that a copy or a pickle does not take along."""
        self.scale_updates = 0
        self.is_tied = False
        self.has_unshared_amaxes = False
        self._forget_gradient_history()
        self.weight_cache: WeightCache | None = None
        self.monitor: LayerMonitor | None = None
        number = process_registry.add_layer(self)
        with torch.inference_mode(False):  # compiled backward passes save it
            self.handle = torch.tensor([number], device="cpu")

    def _forget_gradient_history(self) -> None:
        self._has_gradient_history = HostFlags(self.products)

    def __getitem__(self, direction: str) -> ScalingState:
        if direction not in self._scalings:
            raise KeyError(
                f"{direction!r}: a layer has 'scaling_fwd' and 'scaling_bwd' once an Fp8Manager, a "
                "forward pass under DelayedScaling or a load has made them."
            )
        return self._scalings[direction]

    def __contains__(self, direction: object) -> bool:
        return direction in self._scalings

    # Torch's state-dict tools look up the parts of a dotted key as attributes.
    @property
    def scaling_fwd(self) -> ScalingState | None:
        return self._scalings.get("scaling_fwd")

    @property
    def scaling_bwd(self) -> ScalingState | None:
        return self._scalings.get("scaling_bwd")

    @property
    def manager(self) -> Fp8Manager | None:
        return None if self._manager is None else self._manager()

    def set_manager(self, manager: Fp8Manager) -> None:
        """Let `manager` update the scales, for as long as it lives."""
        self._manager = weakref.ref(manager)

    def prepare(self, history_len: int, device: torch.device) -> None:
        """Make the delayed-scaling state on `device`, or check the length of the existing one."""
        if self._scalings:
            self.follow(device)
            self._check_history_len(history_len, "the recipe")
            return
        for direction, columns in COLUMNS_PER_PRODUCT.items():
            width = columns * self.products
            self._scalings[direction] = ScalingState.fresh(history_len, width, device)

    def follow(self, device: torch.device) -> None:
        """Move the state to the layer's device. It stays float32."""
        for scaling in self._scalings.values():
            if scaling.scale.device != device:
                rows, columns = scaling.amax_history.shape
                moved = ScalingState.fresh(rows, columns, device)
                if not scaling.scale.is_meta:
                    moved.amax_history.copy_(scaling.amax_history)
                    moved.scale.copy_(scaling.scale)
                scaling.amax_history = moved.amax_history
                scaling.scale = moved.scale
                self._forget_gradient_history()

    def has_gradient_history(self, product: int) -> bool | None:
        """Whether this product's gradient has a scale yet, or None if the host does not know."""
        known = self._has_gradient_history
        if known.values[product]:
            return True
        ask_for_gradient_histories([self])
        if known.values[product]:
            return True
        # A CUDA graph is replayed after later updates too, and must choose on the device.
        is_known = known.version == self._scales_version() and not _torch_private.is_capturing()
        return False if is_known else None

    def _scales_version(self) -> tuple[int, int]:
        """Each update writes all the scales, and a manager may have moved them into a new table."""
        scale = self["scaling_bwd"].scale
        return id(scale), _torch_private.writes_to(scale)

    def gradient_scales(self) -> torch.Tensor:
        """A copy of the backward scales, with 0 for a gradient that has no history."""
        backward = self["scaling_bwd"]
        if all(map(self.has_gradient_history, range(self.products))):
            return backward.scale.clone()
        return backward.scale * backward.has_history()

    def scalings(self) -> list[ScalingState]:
        """The forward and the backward state, once there is any."""
        return list(self._scalings.values())

    def scalings_with_limits(self, recipe: DelayedScaling) -> list[tuple[ScalingState, float]]:
        """The forward and the backward state, each with the largest value of its FP8 type."""
        return list(zip(self._scalings.values(), recipe.fp8_format.value, strict=True))

    def tensors(self) -> dict[str, torch.Tensor]:
        """The amax histories and the scales themselves, under their `state_dict` keys."""
        values = [
            getattr(scaling, field) for scaling in self._scalings.values() for field in _FIELDS
        ]
        return dict(zip(STATE_KEYS, values, strict=False))

    def check(self, stored: Mapping[str, torch.Tensor]) -> None:
        """Refuse stored state that `load` could not take."""
        if not stored:
            return
        if missing := [key for key in STATE_KEYS if key not in stored]:
            raise ArgumentError(
                f"The FP8 state of {self.name} lacks {missing}. Load all of it, or none."
            )
        rows = stored[STATE_KEYS[0]].shape[:1]
        for direction, per_product in COLUMNS_PER_PRODUCT.items():
            columns = per_product * self.products
            shapes = {"amax_history": (*rows, columns), "scale": (columns,)}
            for field, shape in shapes.items():
                key = f"fp8_meta.{direction}.{field}"
                if tuple(stored[key].shape) != shape:
                    raise ArgumentError(
                        f"{key} of {self.name} has shape {tuple(stored[key].shape)}, but this "
                        f"layer needs {shape}. Load the state of the same kind of layer."
                    )
        self._check_history_len(rows[0], "the state being loaded")

    def load(self, stored: Mapping[str, torch.Tensor], device: torch.device) -> None:
        """Load `stored` state that has passed `check`. If it is empty, start a fresh history.

        A managed layer's tensors are written in place, since they are views of its manager's table.
        """
        if stored:
            self.prepare(stored[STATE_KEYS[0]].shape[0], device)
        elif self.manager is None:
            self._scalings = {}
        for key, tensor in self.tensors().items():
            if stored:
                tensor.copy_(stored[key].detach())
            elif key.endswith(".scale"):
                tensor.fill_(1)
            else:
                tensor.zero_()
        for scaling in self._scalings.values():
            scaling.ran = False
        self.has_unshared_amaxes = False
        self.scale_updates += 1
        self._forget_gradient_history()
        if self.weight_cache is not None:  # new weights come with this state
            self.weight_cache = WeightCache(self.name)

    def _check_history_len(self, wanted: int, source: str) -> None:
        if self._scalings and (held := self["scaling_fwd"].amax_history.shape[0]) != wanted:
            raise ArgumentError(
                f"Layer {self.name} has an amax history of length {held}, but {source} has "
                f"amax_history_len={wanted}. Use the same length, or load the weights without "
                "their fp8_meta keys to start a fresh history."
            )

    def __getstate__(self) -> dict[str, object]:
        """The state of a copy, which has tensors of its own and no manager, cache or monitor."""
        own = {
            direction: ScalingState(state.amax_history.clone(), state.scale.clone(), state.ran)
            for direction, state in self._scalings.items()
        }
        return {
            **vars(self),
            "_scalings": own,
            "_manager": None,
            "weight_cache": None,
            "monitor": None,
        }

    def __setstate__(self, state: dict[str, object]) -> None:
        vars(self).update(state)
        self._reset_transient_state()

    def __deepcopy__(self, memo: dict[int, object]) -> Fp8Meta:
        copied = copy.copy(self)
        if "identity" in vars(self):
            copied.take_identity()
        return copied


def gradient_histories(metas: Sequence[Fp8Meta]) -> torch.Tensor:
    """For each layer and product, whether its gradient has a scale. The layers must be alike."""
    states = [meta["scaling_bwd"] for meta in metas]
    joined = ScalingState(
        torch.cat([state.amax_history for state in states], 1),
        torch.cat([state.scale for state in states]),
    )
    return joined.has_history()[:: COLUMNS_PER_PRODUCT["scaling_bwd"]].reshape(len(metas), -1)


def ask_for_gradient_histories(metas: Sequence[Fp8Meta]) -> None:
    """Start one copy to the host of those `gradient_histories` that may have changed."""
    targets = {meta: (meta._has_gradient_history, meta._scales_version()) for meta in metas}
    if stale := [meta for meta, (flags, version) in targets.items() if flags.needs_copy(version)]:
        HostFlags.copy([targets[meta] for meta in stale], gradient_histories(stale))


def meta_of(handle: torch.Tensor) -> Fp8Meta | None:
    """The `Fp8Meta` that has this `handle`, or None if its layer is gone."""
    return process_registry.layers.get(int(handle))


def fp8_layers(model: nn.Module | Iterable[nn.Module]) -> dict[str, Any]:
    """The layers that can run in FP8, by their path in a module or in a list of pipeline chunks."""
    modules = root_of(model).named_modules()
    return {
        path: module
        for path, module in modules
        if isinstance(getattr(module, "fp8_meta", None), Fp8Meta)
    }


def root_of(model: nn.Module | Iterable[nn.Module]) -> nn.Module:
    """`model` as one module: itself, or a `ModuleList` of its pipeline chunks."""
    if isinstance(model, nn.Module):
        return model
    chunks = list(model) if isinstance(model, Iterable) else [model]
    for chunk in chunks:
        if not isinstance(chunk, nn.Module):
            raise ArgumentError(
                f"The model holds {type(chunk).__name__}. Pass the module itself, or a list of "
                "pipeline chunks."
            )
    return nn.ModuleList(chunks)
