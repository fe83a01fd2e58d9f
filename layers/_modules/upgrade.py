"""Bringing the attributes of a layer that an earlier release pickled up to date."""

from dataclasses import replace
from typing import Any

from parallel_state._sharding import is_whole, of_one_expert

from .declaration import Declaration
from .init import Initializer


def upgrade_layer(state: dict[str, Any]) -> dict[str, Any]:
    """`state` itself, unless it is from before layers had declarations."""
    if "_declarations" in state:
        return state
    state = dict(state)
    del state["_deferred"]
    config = state.pop("_site")
    methods = state.pop("_initial")
    specs = {}
    declarations = {}
    for name, spec in state["shard_specs"].items():
        if not is_whole(spec) or any(piece.holders is not None for piece in spec.pieces):
            spec = replace(spec, split_axes=("tp",))
        if config.expert_index is not None:
            spec = of_one_expert(spec)
        specs[name] = spec
        if name in methods:
            initializer = Initializer(methods[name], f"{config.name}.{name}", config.generator)
            declarations[name] = Declaration.of_layer(spec, config.coordinates, initializer)
    return state | {"_config": config, "shard_specs": specs, "_declarations": declarations}
