"""`Conversion`: the changes to one model, which are all planned and checked before any is made."""

from collections import defaultdict
from collections.abc import Callable, Iterator
from functools import partial
from typing import NamedTuple

import torch
from torch import nn

from parallel_state import LayoutError, ShardSpec, _torch_private
from parallel_state._groups import Coordinates
from parallel_state._sharding import whole

from .._modules import Layer, LayerConfig, declare, declare_shard, override

Holder = tuple[nn.Module, str]  # a module, and the name of one of its own parameters


class PlannedShard(NamedTuple):
    """This rank's part of a parameter, and the dimensions that `declare` would be given."""

    spec: ShardSpec
    split_dim: int | None = None
    expert_dim: int | None = None


class Conversion:
    """The plan for one model. Each part of the converter adds to it, and `apply` carries it out.

    So a refusal leaves the model as it was. All ranks plan the whole model, and refuse it alike.

    Attributes:
        paths: The path of each module that may be changed, which leaves out our own layers.
        stack: The model's repeated layers, if it has a list of them.
        elsewhere: The modules that other pipeline stages run.
        on_own_tokens: The modules that see only this tensor-parallel rank's tokens.
        replacements: For a module, the function that builds the one to take its place.
    """

    def __init__(self, model: nn.Module, coordinates: Coordinates) -> None:
        self.model = model
        self.coordinates = coordinates
        self.sizes = coordinates.sizes
        layers = [module for module in model.modules() if isinstance(module, Layer)]
        ours = {module for layer in layers for module in layer.modules()}
        self.paths = {module: path for path, module in model.named_modules() if module not in ours}
        self.parents = {child: module for module in self.paths for child in module.children()}
        self.holders: dict[torch.Tensor, list[Holder]] = defaultdict(list)
        for module in model.modules():
            for name, parameter in own_parameters(module):
                self.holders[parameter].append((module, name))
        self.stack = _largest_list(list(self.paths))
        self.elsewhere: set[nn.Module] = set()
        self.on_own_tokens: set[nn.Module] = set()
        self.shards: dict[Holder, PlannedShard] = {}
        self.ties = {
            holder: self.name_of(*holders[0])
            for holders in self.holders.values()
            for holder in holders
            if len(holders) > 1 and all(module in self.paths for module, _ in holders)
        }
        self.replacements: dict[nn.Module, Callable[[], nn.Module]] = {}
        self._edits: list[tuple[nn.Module, Callable[[nn.Module], object]]] = []

    def name_of(self, module: nn.Module, *attributes: str) -> str:
        """What messages call a module, or one of its parameters."""
        path = ".".join(filter(None, [self.paths.get(module), *attributes]))
        return path or type(module).__name__

    def layer_config(self, module: nn.Module, device: torch.device) -> LayerConfig:
        """The options of a layer of ours that serves `module`. It is stored under its path."""
        return LayerConfig(
            name=self.name_of(module),
            is_named=False,
            coordinates=self.coordinates,
            backend="auto",
            generator=None,
            expert_index=None,
            device=device,
            dtype=torch.get_default_dtype(),
            axis="tp",
        )

    def require_stack(self, purpose: str) -> list[nn.Module]:
        """The repeated layers, which `purpose` needs the model to call in turn."""
        layers = [] if self.stack is None else list(self.stack)
        if not layers or any(map(is_container, layers)) or len(set(layers)) < len(layers):
            raise LayoutError(
                f"{purpose} needs the model's layers in an nn.ModuleList or nn.Sequential, each "
                f"once and with a forward method. {type(self.model).__name__} has no such list."
            )
        return layers

    def edit(self, module: nn.Module, change: Callable[[nn.Module], object]) -> None:
        """Have `change` called with the module, or with its replacement, on every stage."""
        self._edits.append((module, change))

    def override(self, module: nn.Module, function: Callable[..., object]) -> None:
        """Override `forward`, if this stage runs it. A later override encloses an earlier one."""
        if module not in self.elsewhere:
            self.edit(module, partial(override, name="forward", function=function))

    def apply(self) -> None:
        for holders in self.holders.values():
            self._require_one_shard(holders)
        for parameter, holders in self.holders.items():
            if holders[0] in self.shards and any(m not in self.elsewhere for m, _ in holders):
                _keep_shard(parameter, self.shards[holders[0]].spec)
        built = self._replace_modules()
        for (module, name), shard in self.shards.items():
            if module not in self.elsewhere and module not in built:
                spec, split_dim, expert_dim = shard
                declare_shard(module, name, spec, self.coordinates, split_dim, expert_dim)
        for (module, name), tie in self.ties.items():
            if module not in self.elsewhere:
                declare(built.get(module, module), name, tie=tie, context=self.coordinates.context)
        for module, change in self._edits:
            change(built.get(module, module))

    def _replace_modules(self) -> dict[nn.Module, nn.Module]:
        wanted = self.replacements.items()
        built = {module: build() for module, build in wanted if module not in self.elsewhere}
        for old, new in built.items():
            _torch_private.share_hooks(old, new.train(old.training))
        for parent in self.paths:
            for name, child in list(_torch_private.children_of(parent).items()):
                if child is not None and child in built:
                    parent.add_module(name, built[child])
        return built

    def _require_one_shard(self, holders: list[Holder]) -> None:
        unsplit = PlannedShard(whole(getattr(*holders[0]).shape))
        first, *others = (self.shards.get(holder, unsplit).spec for holder in holders)
        for holder, spec in zip(holders[1:], others, strict=True):
            if spec != first:
                raise LayoutError(
                    f"{self.name_of(*holders[0])} and {self.name_of(*holder)} are one tensor, but "
                    "would be split in different ways. Give both the style 'replicate', or a "
                    "head 'colwise_gather_output' and its embedding 'embedding_rowwise'."
                )


def is_container(module: nn.Module) -> bool:
    """Whether `module` has no `forward`, as an `nn.ModuleList` has none."""
    return type(module).forward is nn.Module.forward


def own_parameters(module: nn.Module) -> Iterator[tuple[str, torch.Tensor]]:
    return module.named_parameters(recurse=False, remove_duplicate=False)


def _largest_list(modules: list[nn.Module]) -> nn.ModuleList | nn.Sequential | None:
    lists = [module for module in modules if isinstance(module, nn.ModuleList | nn.Sequential)]
    return max(lists, key=lambda one: sum(p.numel() for p in one.parameters()), default=None)


@torch.no_grad()
def _keep_shard(parameter: torch.Tensor, spec: ShardSpec) -> None:
    """Replace a whole parameter's values by a copy of this rank's part, which frees the rest."""
    if spec.local_shape != spec.global_shape:
        shard = parameter.new_zeros(spec.local_shape)
        for piece in spec.pieces:
            shard[piece.in_local].copy_(parameter[piece.in_whole])
        _torch_private.replace_data(parameter, shard)
