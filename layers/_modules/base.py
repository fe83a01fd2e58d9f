"""What all layers share: sharded parameters, their initial values and their gradient sums."""

import math
import warnings
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any, TypeVar

import torch
from torch import nn

from parallel_state._dtensor import localize
from parallel_state._errors import ArgumentError
from parallel_state._sharding import ShardSpec, whole
from parallel_state.rng._fill import fill_normal, initial_key

from .._backends.interface import Backend, Norm
from .._backends.select import choose
from .._ops.chain import is_autocast_on
from .._ops.gradients import SumOverHolders
from .site import LayerOptions, Site

InitMethod = Callable[[torch.Tensor], Any]
_Layer = TypeVar("_Layer", bound="Layer")


@dataclass(frozen=True)
class Normal:
    """An `init_method` that layers recognise, and for which they draw only their shard."""

    std: float

    def __call__(self, weight: torch.Tensor) -> None:
        weight.normal_(std=self.std)


DEFAULT_INIT = Normal(0.023)  # Transformer Engine's


class Layer(nn.Module):
    """A module whose parameters are described by `shard_specs`.

    The specs are on the module because FSDP2, `deepcopy` and `to_empty` replace the parameters.
    """

    def __init__(self, options: LayerOptions) -> None:
        super().__init__()
        self._site = Site.of(type(self).__name__, options)
        self.shard_specs: dict[str, ShardSpec] = {}
        self._initial: dict[str, InitMethod | float] = {}
        # Parameters whose gradient a GradientSync sums.
        self._deferred: frozenset[str] = frozenset()

    @property
    def name(self) -> str:
        """The path that the layer was given, or its number."""
        return self._site.name

    @property
    def backend(self) -> str:
        """The back end that serves on the present device: "te", "triton", "apex" or "torch"."""
        return choose(self._site.backend, next(self.parameters()).device).backend.name

    @property
    def backend_reason(self) -> str:
        """Why it is that one."""
        return choose(self._site.backend, next(self.parameters()).device).reason

    def reset_parameters(self) -> None:
        """Give this layer and those inside it their initial values, as after `to_empty`."""
        for module in self.modules():
            if isinstance(module, Layer):
                for name in module._initial:
                    module._initialize(name)

    def _declare(
        self, name: str, spec: ShardSpec, initial: InitMethod | float | None = None
    ) -> None:
        """Add a parameter that starts as a constant or as an `init_method` leaves it."""
        self.shard_specs[name], self._initial[name] = (
            spec,
            DEFAULT_INIT if initial is None else initial,
        )
        self.register_parameter(
            name,
            nn.Parameter(
                torch.empty(spec.local_shape, device=self._site.device, dtype=self._site.dtype)
            ),
        )
        self._initialize(name)
        self._tag_parameters()

    def _declare_norm(
        self, prefix: str, size: int, kind: str, norm: Norm, partial_grad: bool
    ) -> None:
        spec = whole((size,), partial_grad=partial_grad and self._site.size > 1)
        self._declare(f"{prefix}weight", spec, 0.0 if norm.zero_centered else 1.0)
        if kind == "LayerNorm":
            self._declare(f"{prefix}bias", spec, 0.0)
        else:
            self.register_parameter(f"{prefix}bias", None)

    @torch.no_grad()
    def _initialize(self, name: str) -> None:
        site, initial, parameter = self._site, self._initial[name], getattr(self, name)
        held, spec = localize(parameter, self.shard_specs[name])
        key = initial_key(site.placement.context, f"{site.name}.{name}")
        if isinstance(initial, float):
            held.fill_(initial)
        elif isinstance(initial, Normal):
            fill_normal(held, spec, 0.0, initial.std, site.generator or key)
        elif site.generator is not None:
            raise ArgumentError(
                "An init_method cannot be made to draw from generator=. Pass one of the two."
            )
        elif not held.is_meta:
            # The whole tensor, so that neither the fan-in nor the random values depend on the
            # layout.
            full = torch.full(spec.global_shape, torch.nan, dtype=held.dtype, device="cpu")
            with torch.random.fork_rng(devices=[]):
                torch.default_generator.manual_seed(key)
                initial(full)
            if full.isnan().any():
                raise ArgumentError(
                    f"The init_method of {self._label} left values of {name} unset. Fill it in "
                    "place."
                )
            held.zero_()
            for piece in spec.pieces:
                held[piece.in_local].copy_(full[piece.in_whole])

    def _tag_parameters(self) -> None:
        """Set what Megatron's optimisers and DDP read from a parameter."""
        for name, spec in self.shard_specs.items():
            parameter = getattr(self, name)
            split = [
                dim for dim, size in enumerate(spec.local_shape) if size != spec.global_shape[dim]
            ]
            is_sharded = any(piece.holders is not None for piece in spec.pieces) or bool(split)
            parameter.tensor_model_parallel = is_sharded
            parameter.partition_dim = (split or [0])[0] if is_sharded else -1
            parameter.partition_stride = max(1, len(spec.pieces))
            parameter.allreduce = self._site.expert_index is None

    def _completed(
        self, names: Iterable[str], known: dict[str, torch.Tensor] | None = None
    ) -> dict[str, Any]:
        """Parameters to compute with. One collective sums their partial gradients."""
        tensors = {name: getattr(self, name) for name in names} | (known or {})
        partial = [
            name
            for name, tensor in tensors.items()
            if tensor is not None
            and self.shard_specs[name].partial_grad
            and tensor.requires_grad
            and name not in self._deferred
        ]
        if partial and (group := self._site.placement.group(self._site.axis)) is not None:
            specs = [self.shard_specs[name] for name in partial]
            summed = SumOverHolders.apply(group, specs, *(tensors[name] for name in partial))
            tensors.update(zip(partial, summed, strict=True))
        return tensors

    def _kernels(self, x: torch.Tensor) -> Backend:
        return choose(self._site.backend, x.device).backend

    def _check_input(self, x: torch.Tensor, width: int, weight: torch.Tensor) -> torch.dtype:
        """Refuse an input that does not fit, and return the dtype to compute in."""
        self._check_width_and_device(x, width, weight)
        if is_autocast_on(x) and x.dtype != torch.float64:
            return torch.get_autocast_dtype(x.device.type)
        if x.dtype != weight.dtype:
            raise ArgumentError(
                f"{self._label} has {weight.dtype} parameters, but its input is {x.dtype}. "
                "Convert one of them, or run under torch.autocast."
            )
        return x.dtype

    def _check_width_and_device(self, x: torch.Tensor, width: int, weight: torch.Tensor) -> None:
        if x.device != weight.device:
            fix = (
                "Call to_empty() and reset_parameters() first."
                if weight.is_meta
                else "Move one with .to()."
            )
            raise ArgumentError(
                f"{self._label} is on {weight.device}, but its input is on {x.device}. {fix}"
            )
        if x.dim() == 0 or x.shape[-1] != width:
            raise ArgumentError(
                f"{self._label} takes {width} features on this rank, but its input has shape "
                f"{tuple(x.shape)}. Pass [sequence, batch, {width}]."
            )

    @property
    def _label(self) -> str:
        return f"{type(self).__name__} {self._site.name}"

    def _apply(
        self: _Layer, fn: Callable[[torch.Tensor], torch.Tensor], recurse: bool = True
    ) -> _Layer:
        super()._apply(fn, recurse)
        self._tag_parameters()
        for name, spec in self.shard_specs.items():
            if sum(math.prod(piece.sizes) for piece in spec.pieces) < math.prod(spec.local_shape):
                _zero_padding(*localize(getattr(self, name), spec))
        return self

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self._deferred = frozenset()  # no GradientSync knows the copy
        self._tag_parameters()

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *args: Any) -> None:
        drop_extra_state(state_dict, prefix)
        super()._load_from_state_dict(state_dict, prefix, *args)
        self._tag_parameters()


def _zero_padding(held: torch.Tensor, spec: ShardSpec) -> None:
    """No load fills padding rows, and a NaN from `to_empty` there would reach every gradient."""
    held[sum(piece.sizes[0] for piece in spec.pieces) :].data.zero_()


def drop_extra_state(state: dict[str, Any], prefix: str) -> None:
    """Remove Transformer Engine's `_extra_state` entries.

    They are pickles, so we never read them.
    """
    for key in [
        key for key in state if key.startswith(prefix) and key.rpartition(".")[2] == "_extra_state"
    ]:
        value = state.pop(key)
        if value is not None and not (isinstance(value, torch.Tensor) and value.numel() == 0):
            warnings.warn(
                "Transformer Engine's pickled FP8 state (_extra_state) is not loaded. "
                "Delayed scaling starts with a fresh history.",
                stacklevel=2,
            )
