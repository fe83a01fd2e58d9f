"""`Declaration`: a module's record of a parameter, made by one of our layers or by `declare`.

A module keeps two dictionaries by the parameter's name: `shard_specs` and `_declarations`. They
are on the module because FSDP2, `deepcopy` and `to_empty` replace the parameters.
"""

import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import nn

from parallel_state import ShardSpec, _torch_private
from parallel_state._groups import Coordinates
from parallel_state._sharding import has_padding, is_dtensor, is_expert, localize, tensor_axis

from .init import Initializer, Normal
from .partial_sum import PartialSum

# An attribute of a parameter: the `use_id` and `has_init` of the declaration that initialised it.
# It is on the parameter, since modules that share one know nothing else of each other. It holds
# plain values, since `torch.save` stores it.
_FILLED_BY = "_filled_by"
_WAS_LOADED = "_was_loaded"  # an attribute of a module

#: Called whenever a parameter is declared on several ranks. This is how the audit starts.
on_parallel_declaration: list[Callable[[], None]] = []


@dataclass(frozen=True)
class Declaration:
    """All that a module knows of one parameter, beyond its `ShardSpec`.

    Attributes:
        partition_dim: The dimension that tensor parallelism splits, or -1.
        partial_sum: The sum of its gradient over ranks, if each rank computes only a term of that.
        global_name: Its name in the whole model, in place of the one that its module gives it.
        key: The last part of that name, if it is not the parameter's own.
        tie: Parameters of one model that have the same `tie` are one tensor.
        is_of_layer: One of our layers made it, and computes with its shard.
        has_init: Its initializer is `declare`'s `init`, and not a layer's own.
        expert_dim: The dimension along which it is a stack of experts.
        use_id: Identifies this module's use of the parameter, however often it is declared.
        identity: Identifies this declaration in a cache. The declaration itself would keep its
            `init` alive there, and `init` may hold the module.
    """

    coordinates: Coordinates
    initializer: Initializer | None = None
    partition_dim: int = -1
    partial_sum: PartialSum | None = None
    global_name: str | None = None
    tie: str | None = None
    is_of_layer: bool = False
    has_init: bool = False
    expert_dim: int | None = None
    key: str | None = None
    use_id: str = field(default_factory=lambda: uuid.uuid4().hex)
    identity: object = field(default_factory=object, init=False)

    def __post_init__(self) -> None:
        context = self.coordinates.context
        if context is not None and context.layout.world_size > 1:
            for callback in on_parallel_declaration:
                callback()

    @classmethod
    def of_layer(
        cls, spec: ShardSpec, coordinates: Coordinates, initializer: Initializer
    ) -> "Declaration":
        """The declaration of a parameter that one of our layers makes."""
        axis = tensor_axis(spec)
        partition_dim = -1
        if axis in spec.split_axes:
            dims = range(len(spec.global_shape))
            split = [dim for dim in dims if spec.local_shape[dim] != spec.global_shape[dim]]
            # Take the last, since a stack of experts also has its first split, over EP.
            partition_dim = split[-1] if split else 0  # one rank holds all of it
        partial_sum = PartialSum(coordinates, axis, is_hook=False) if spec.partial_grad else None
        return cls(coordinates, initializer, partition_dim, partial_sum, is_of_layer=True)

    def apply_to(self, parameter: Any, spec: ShardSpec) -> None:
        """Set Megatron's attributes and the gradient hook on the parameter, or its replacement."""
        # Megatron's optimisers and DDP read these.
        parameter.tensor_model_parallel = self.partition_dim >= 0
        parameter.partition_dim = self.partition_dim
        parameter.partition_stride = max(1, len(spec.pieces))
        parameter.allreduce = not is_expert(spec)
        # Under FSDP2, gradients arrive at the gathered tensor, which gets its own hook later.
        if self.partial_sum is not None and self.partial_sum.is_hook and not is_dtensor(parameter):
            self.partial_sum.attach(parameter)

    def may_fill(self, parameter: torch.Tensor) -> bool:
        """Whether this use of a tied parameter sets its initial values.

        The first use that has an `init` does, or else the first use, as across pipeline stages.
        """
        if _FILLED_BY not in vars(parameter) or not (self.tie or self.global_name):
            return True
        use_id, has_init = vars(parameter)[_FILLED_BY]
        return use_id == self.use_id or (self.has_init and not has_init)

    def fill(self, parameter: torch.Tensor, spec: ShardSpec) -> None:
        """Give the parameter its initial values. With no initializer, it keeps those it has."""
        if not self.may_fill(parameter):
            return
        if self.initializer is not None:
            self.initializer.fill(parameter, spec, self.coordinates.context)
        vars(parameter)[_FILLED_BY] = self.use_id, self.has_init


def has_random_values(module: nn.Module, key: str) -> bool:
    """Whether the parameter `key` has only had our random initialisation, so its shards differ."""
    declaration = declarations_of(module).get(key)
    if declaration is None or declaration.initializer is None or _WAS_LOADED in vars(module):
        return False
    is_dense = not is_expert(shard_specs_of(module)[key])  # experts may start as copies
    return is_dense and isinstance(declaration.initializer.method, Normal)


def note_loaded(module: nn.Module) -> None:
    """Record that the module's parameters were loaded. Loaded tensors may have equal shards."""
    vars(module)[_WAS_LOADED] = True


def tie_buffers(module: nn.Module) -> None:
    """Record that every pipeline stage has `module` under one path, and so the same buffers."""
    vars(module)["_has_tied_buffers"] = True


def has_tied_buffers(module: nn.Module) -> bool:
    return "_has_tied_buffers" in vars(module)


def declarations_of(module: nn.Module) -> dict[str, Declaration]:
    return vars(module).get("_declarations", {})


def shard_specs_of(module: Any) -> dict[str, ShardSpec]:
    # A plain `getattr` would be slow on every module that has none.
    has_specs = "shard_specs" in vars(module) or hasattr(type(module), "shard_specs")
    return module.shard_specs if has_specs else {}


def own_shard_specs(module: nn.Module) -> dict[str, ShardSpec]:
    """The instance's own `shard_specs`, to add to. It is created if the instance has none."""
    return vars(module).setdefault("shard_specs", dict(shard_specs_of(module)))


def declared_parameters(module: nn.Module) -> Iterator[tuple[Declaration, torch.Tensor, ShardSpec]]:
    """The declared parameters that the module still has."""
    parameters = _torch_private.parameters_of(module)
    for name, declaration in declarations_of(module).items():
        if parameters.get(name) is not None:
            yield declaration, parameters[name], shard_specs_of(module)[name]


def initialize_all(root: nn.Module) -> None:
    for module in root.modules():
        for declaration, parameter, spec in declared_parameters(module):
            declaration.fill(parameter, spec)


def apply_declarations(module: nn.Module) -> None:
    for declaration, parameter, spec in declared_parameters(module):
        declaration.apply_to(parameter, spec)


@contextmanager
def converting(module: nn.Module) -> Iterator[None]:
    """Keep a module's parameters shared and declared across `to`, `to_empty` and the like.

    Off the meta device, torch gives each module a new `Parameter`, which would untie two that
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
    apply_declarations(module)
    for _, parameter, spec in declared_parameters(module):
        if has_padding(spec):
            _zero_padding(*localize(parameter, spec))


def _zero_padding(held: torch.Tensor, spec: ShardSpec) -> None:
    """Zero the padding rows. No load fills them, and a NaN there would reach every gradient."""
    real_rows = sum(piece.sizes[0] for piece in spec.pieces)
    held[real_rows:].data.zero_()
