"""What a module records of a parameter, whether one of our layers made it or a user declared it.

A module keeps two dictionaries by the parameter's name: `shard_specs` and `_declarations`. They
are on the module because FSDP2, `deepcopy` and `to_empty` replace the parameters.
"""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import nn

from parallel_state import ShardSpec, _torch_private
from parallel_state._runtime import Coordinates
from parallel_state._sharding import is_dtensor, is_expert, tensor_axis

from .._ops import reduce_from_tensor_model_parallel_region
from .init import Initializer


class PartialSum:
    """The sum of a partial gradient over the tensor-parallel ranks, and who is to make it.

    By default each backward pass makes it: our layers inside their graph, and for any other module
    this object, as a hook on the parameter. Once it is deferred, a `GradientSync` makes it.
    """

    def __init__(self, coordinates: Coordinates, axis: str, *, is_hook: bool) -> None:
        self._coordinates = coordinates
        self._axis = axis
        self.is_hook = is_hook
        self.is_deferred = False

    def __call__(self, grad: torch.Tensor) -> torch.Tensor:
        group = self._coordinates.group(self._axis)
        if group is None or self.is_deferred:
            return grad
        return reduce_from_tensor_model_parallel_region(grad, group)

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "is_deferred": False}  # no GradientSync knows the copy


@dataclass(frozen=True)
class Declaration:
    """All that a module knows of one parameter, beyond its `ShardSpec`.

    Attributes:
        partition_dim: The dimension that tensor parallelism splits, or -1.
        partial_sum: None unless ranks each compute a term of its gradient.
        global_name: Its name in the whole model, in place of the one that its module gives it.
        tie: Parameters of one model that have the same are one tensor.
        is_of_layer: One of our layers made it, and computes with its shard.
        identity: Stands for this declaration where `init`, which may hold its module, must not
            be kept alive.
    """

    coordinates: Coordinates
    initializer: Initializer | None
    partition_dim: int
    partial_sum: PartialSum | None
    global_name: str | None = None
    tie: str | None = None
    is_of_layer: bool = False
    identity: object = field(default_factory=object, init=False)

    @classmethod
    def of_layer(
        cls, spec: ShardSpec, coordinates: Coordinates, initializer: Initializer
    ) -> "Declaration":
        axis = tensor_axis(spec)
        partition_dim = -1
        if axis in spec.split_axes:
            dims = range(len(spec.global_shape))
            split = [dim for dim in dims if spec.local_shape[dim] != spec.global_shape[dim]]
            partition_dim = split[0] if split else 0  # one rank holds all of it
        partial_sum = PartialSum(coordinates, axis, is_hook=False) if spec.partial_grad else None
        return cls(coordinates, initializer, partition_dim, partial_sum, is_of_layer=True)

    def equip(self, parameter: Any, spec: ShardSpec) -> None:
        """Give a tensor that has taken the parameter's place what must be on the tensor itself."""
        # Megatron's optimisers and DDP read these.
        parameter.tensor_model_parallel = self.partition_dim >= 0
        parameter.partition_dim = self.partition_dim
        parameter.partition_stride = max(1, len(spec.pieces))
        parameter.allreduce = not is_expert(spec)
        # Under FSDP2, gradients arrive at the gathered tensor, which is equipped in its turn.
        if self.partial_sum is not None and self.partial_sum.is_hook and not is_dtensor(parameter):
            _hook_once(parameter, self.partial_sum)


def declarations_of(module: nn.Module) -> dict[str, Declaration]:
    return vars(module).get("_declarations", {})


def shard_specs_of(module: Any) -> dict[str, ShardSpec]:
    # A plain `getattr` would be slow on every module that has none.
    has_specs = "shard_specs" in vars(module) or hasattr(type(module), "shard_specs")
    return module.shard_specs if has_specs else {}


def own_shard_specs(module: nn.Module) -> dict[str, ShardSpec]:
    """`module.shard_specs`, to add to. It is made if the module has none of its own."""
    return vars(module).setdefault("shard_specs", dict(shard_specs_of(module)))


def initialize(module: nn.Module, name: str) -> None:
    """Give a parameter its declared initial values, if it has any."""
    declaration = declarations_of(module)[name]
    if declaration.initializer is not None:
        spec = shard_specs_of(module)[name]
        declaration.initializer.fill(getattr(module, name), spec, declaration.coordinates.context)


def initialize_all(root: nn.Module) -> None:
    for module in root.modules():
        for name in declarations_of(module):
            initialize(module, name)


def equip_all(module: nn.Module) -> None:
    specs = shard_specs_of(module)
    for name, declaration in declarations_of(module).items():
        parameter = getattr(module, name)
        if parameter is not None:
            declaration.equip(parameter, specs[name])


@contextmanager
def converting(module: nn.Module) -> Iterator[None]:
    """Around `to`, `to_empty` and their kin: keep the module's parameters shared and equipped.

    Off the meta device, torch gives each module a new `Parameter`, which would part two that
    shared one. So the new memory goes into the old object.
    """
    parameters = _torch_private.parameters_of(module)
    on_meta = {name: old for name, old in parameters.items() if old is not None and old.is_meta}
    yield
    for name, old in on_meta.items():
        if parameters[name] is not old:
            with suppress(RuntimeError):  # a live graph or a weak reference pins the old one
                torch.utils.swap_tensors(old, parameters[name])
                parameters[name] = old
    equip_all(module)


def _hook_once(tensor: torch.Tensor, hook: PartialSum) -> None:
    """Two modules may share the tensor, and its gradient must be summed once."""
    if any(isinstance(other, PartialSum) for other in _torch_private.gradient_hooks(tensor)):
        _torch_private.reconnect_gradient_hooks(tensor)
    elif tensor.requires_grad:
        tensor.register_hook(hook)
    elif isinstance(tensor, nn.Parameter) and not tensor.is_inference():
        # It is frozen, and may be thawed later.
        tensor.requires_grad_(True).register_hook(hook)
        tensor.requires_grad_(False)
