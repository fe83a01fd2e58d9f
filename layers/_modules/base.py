"""`Layer`, the base class: sharded parameters, their initial values and their gradient sums."""

import warnings
from collections.abc import Container, Iterator
from contextlib import contextmanager
from dataclasses import replace
from itertools import chain
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import nn

from parallel_state import ArgumentError, LayoutError, ShardSpec, _torch_private
from parallel_state._sharding import of_one_expert, whole

from .._backends import Backend, Norm, choose
from .._ops import SumOverHolders, WgradQueue, compute_wgrads, is_autocast_on
from .config import LayerConfig, LayerOptions
from .declaration import Declaration, apply_declarations, converting, initialize_all
from .init import DEFAULT_INIT, Initializer, InitMethod
from .state_dicts import mark_state_dict_of

EXTRA_STATE = "_extra_state"  # torch's key for what `get_extra_state` returns

_MaybeTensor = TypeVar("_MaybeTensor", bound=torch.Tensor | None)


class Layer(_torch_private.ObservantModule):
    """The base class of our layers. It records a `Declaration` of each parameter that it makes.

    Attributes:
        shard_specs: Which part of the unsharded tensor each parameter holds, by its name.
    """

    def __init__(self, options: LayerOptions | LayerConfig) -> None:
        super().__init__()
        self._config = LayerConfig.of(type(self), options)
        self.shard_specs: dict[str, ShardSpec] = {}
        self._declarations: dict[str, Declaration] = {}
        # For its passes, a pipeline puts its own in this place, or None.
        self._wgrad_queue = WgradQueue() if self._config.delay_wgrad_compute else None

    @property
    def name(self) -> str:
        """The layer's path in the whole model, as given by `name=`, or else its number."""
        return self._config.name

    @property
    def backend(self) -> str:
        """The back end in use on the layer's device: "te", "triton", "apex" or "torch"."""
        return choose(self._config.backend, self._device).backend.name

    @property
    def backend_reason(self) -> str:
        """A sentence that says why `backend` was chosen."""
        return choose(self._config.backend, self._device).reason

    def reset_parameters(self) -> None:
        """Give this layer and those inside it their initial values.

        Parameters on the meta device are first allocated, unless that is torch's default device: on
        the current GPU if there is one, as in Transformer Engine.
        """
        inner = [one for one in self.modules() if isinstance(one, Layer)]
        device = torch.get_default_device()
        if device.type == "cpu" and torch.cuda.is_available():
            device = torch.device("cuda")
        for layer in inner if device.type != "meta" else ():
            own = *layer.parameters(recurse=False), *layer.buffers(recurse=False)
            if any(one.is_meta for one in own):
                layer.to_empty(device=device, recurse=False)
        initialize_all(self)
        for layer in inner:
            layer._reset_buffers()

    def backward_dw(self) -> None:
        """Compute the weight gradients that the oldest backward pass left, here and in sublayers.

        Under `delay_wgrad_compute=True`, call it once for each backward pass, on all ranks that ran
        that. If no gradient is waiting, it does nothing.
        """
        inner = [one for one in self.modules() if isinstance(one, Layer)]
        queues = [one._wgrad_queue for one in reversed(inner) if one._wgrad_queue is not None]
        own = [queue for queue in queues if not queue.is_scheduled]
        compute_wgrads([delayed for queue in own for delayed in queue.take()])

    def set_tensor_parallel_group(self, tp_group: dist.ProcessGroup | None) -> None:
        """Check `tp_group` against the layer's own. Unlike Transformer Engine's, it sets nothing.

        Args:
            tp_group: The group that the layer was built for, and so is already sharded over.
        """
        if tp_group is None:
            return
        if tp_group.size() != self._config.size:
            raise LayoutError(
                f"{self._label} was built for {self._config.size} tensor-parallel ranks, but "
                f"tp_group has {tp_group.size()}. Pass tp_group to its constructor."
            )
        self._config.coordinates.take_group("tp_group", self._config.axis, tp_group)

    def _declare(
        self,
        name: str,
        spec: ShardSpec | None,
        init: InitMethod | float | None = None,
        *,
        key: str | None = None,
        expert_dim: int | None = None,
    ) -> None:
        """Create, register and initialise a parameter. `init` is a constant or an `init_method`.

        With no `spec`, the parameter is None. `key` and `expert_dim` are its `Declaration`'s.
        """
        if spec is None:
            self.register_parameter(name, None)
            return
        config = self._config
        if config.axis == "etp":
            spec = of_one_expert(spec)
        method = DEFAULT_INIT if init is None else init
        initializer = Initializer(method, f"{config.name}.{key or name}", config.generator)
        declaration = Declaration.of_layer(spec, config.coordinates, initializer)
        declaration = replace(declaration, key=key, expert_dim=expert_dim)
        values = torch.empty(spec.local_shape, device=config.device, dtype=config.dtype)
        self._add_parameter(name, nn.Parameter(values), spec, declaration)
        declaration.fill(getattr(self, name), spec)

    def _add_parameter(
        self, name: str, parameter: nn.Parameter, spec: ShardSpec, declaration: Declaration
    ) -> None:
        self.shard_specs[name] = spec
        self._declarations[name] = declaration
        self.register_parameter(name, parameter)
        declaration.apply_to(parameter, spec)
        mark_state_dict_of(self)

    def _reset_buffers(self) -> None:
        """Give the layer's own buffers their initial values. Most layers have none."""

    def _after_tensors_replaced(self) -> None:
        """Restore what is lost when a conversion, a load or a copy replaces the layer's tensors."""

    def _conventions(self) -> dict[str, int]:
        """The arguments that change the meaning of the layer's tensors, but not their shapes."""
        return {}

    def _declare_norm(
        self, prefix: str, shape: tuple[int, ...], kind: str, norm: Norm, *, partial_grad: bool
    ) -> None:
        spec = whole(shape, partial_grad=partial_grad and self._config.size > 1)
        self._declare(f"{prefix}weight", spec, init=0.0 if norm.zero_centered else 1.0)
        self._declare(f"{prefix}bias", spec if kind == "LayerNorm" else None, init=0.0)

    def _with_gradient_sums(self, tensors: dict[str, _MaybeTensor]) -> dict[str, _MaybeTensor]:
        """Pass parameters through an identity whose backward pass sums their partial gradients."""
        if self._config.size == 1:
            return tensors
        names = [name for name, tensor in tensors.items() if self._sums_gradient(name, tensor)]
        group = self._config.group() if names else None
        if group is None:
            return tensors
        specs = [self.shard_specs[name] for name in names]
        summed = SumOverHolders.apply(group, specs, *(tensors[name] for name in names))
        return tensors | dict(zip(names, summed, strict=True))

    def _sums_gradient(self, name: str, tensor: torch.Tensor | None) -> bool:
        if tensor is None or not tensor.requires_grad or name not in self._declarations:
            return False
        partial_sum = self._declarations[name].partial_sum
        return partial_sum is not None and not partial_sum.is_hook and not partial_sum.is_deferred

    def _queue_for_wgrads(self) -> WgradQueue | None:
        """Where this call's weight gradients wait, or None if its backward pass computes them."""
        if torch.compiler.is_compiling() or (queue := self._wgrad_queue) is None:
            return None
        # FSDP2 would reduce at the end of the backward pass, and never see a later gradient.
        return queue if queue.is_scheduled or not _torch_private.is_fsdp_managed(self) else None

    def _backend_for(self, x: torch.Tensor) -> Backend:
        return choose(self._config.backend, x.device).backend

    def _check_input(self, x: torch.Tensor, width: int, weight: torch.Tensor) -> torch.dtype:
        """Refuse an input that does not fit, and return the dtype to compute in."""
        self._check_width_and_device(x, width, weight)
        return self._check_dtype(x, weight)

    def _check_dtype(self, x: torch.Tensor, weight: torch.Tensor) -> torch.dtype:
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
            fix = "Move one with .to()."
            if weight.is_meta:
                fix = "Call to_empty() and reset_parameters() first."
            raise ArgumentError(
                f"{self._label} is on {weight.device}, but its input is on {x.device}. {fix}"
            )
        if x.dim() == 0 or x.shape[-1] != width:
            raise ArgumentError(
                f"{self._label} takes {width} features on this rank, but its input has shape "
                f"{tuple(x.shape)}. Pass [sequence, batch, {width}]."
            )

    @property
    def _device(self) -> torch.device:
        tensors = chain(self.parameters(), self.buffers())
        return next((tensor.device for tensor in tensors), self._config.device)

    @property
    def _label(self) -> str:
        return f"{type(self).__name__} {self._config.name}"

    @contextmanager
    def _converting(self) -> Iterator[None]:
        with converting(self):
            yield
        self._after_tensors_replaced()

    @contextmanager
    def _loading(self, state: dict[str, Any], prefix: str) -> Iterator[None]:
        modules = self.named_modules(prefix=prefix[:-1], remove_duplicate=False)
        wanted = {
            f"{path}.{EXTRA_STATE}".lstrip(".") for path, one in modules if takes_extra_state(one)
        }
        drop_extra_state(state, prefix, wanted)
        yield
        apply_declarations(self)
        self._after_tensors_replaced()

    def __setstate__(self, state: dict[str, object]) -> None:
        super().__setstate__(state)
        self._is_copy = True  # so that the audit does not compare it with other ranks' originals
        apply_declarations(self)
        mark_state_dict_of(self)
        self._after_tensors_replaced()


def takes_extra_state(module: nn.Module) -> bool:
    return type(module).set_extra_state is not nn.Module.set_extra_state


def drop_extra_state(state: dict[str, Any], prefix: str, wanted: Container[str]) -> None:
    """Remove the `_extra_state` keys that are not `wanted`: Transformer Engine's FP8 pickles."""
    for key in list(state):
        if key.startswith(prefix) and key.rpartition(".")[2] == EXTRA_STATE and key not in wanted:
            value = state.pop(key)
            is_empty = value is None or (isinstance(value, torch.Tensor) and value.numel() == 0)
            if not is_empty:
                warnings.warn(
                    "Transformer Engine's pickled FP8 state (_extra_state) is not loaded. "
                    "Delayed scaling starts with a fresh history.",
                    stacklevel=2,
                )
