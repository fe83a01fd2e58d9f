"""The names by which pickles of earlier releases know this package's classes."""

from typing import Any

from parallel_state._old_pickles import alias_modules, alias_name, renaming, upgrade_on_load
from parallel_state.rng._internal import MaskSource

from ._models import GPT
from ._modules import (
    ActivationDropout,
    DotProductAttention,
    Dropout,
    Heads,
    LayerConfig,
    MultiheadAttention,
    Normal,
)

_MOVED = {
    "layers._checkpoint": "layers._state.checkpoint",
    "layers._checkpoint.load": "layers._state.checkpoint.load",
    "layers._checkpoint.save": "layers._state.checkpoint.save",
    "layers._modules.attention.self_attention": "layers._modules.attention.multihead",
    "layers._modules.gpt": "layers._models.gpt",
    "layers._modules.qkv": "layers._modules.attention.qkv",
    "layers._modules.site": "layers._modules.config",
    "layers._ops.rotary": "layers._modules.rotary",
    "layers._ops.sequence": "layers._ops.context_parallel.sequence",
    "layers._training.full_state": "layers._state.whole_tensors",
}


def register() -> None:
    renamed = {
        "BlockSettings": "AttentionSettings",
        "SelfAttention": "MultiheadAttention",
        "Site": "LayerConfig",
    }
    alias_modules(_MOVED, renamed)
    alias_name("layers._modules.base", "Normal", Normal)
    alias_name("layers._modules.qkv", "Heads", Heads)
    alias_name("layers._modules.transformer", "HiddenDropout", ActivationDropout)
    alias_name("layers._modules.attention", "SelfAttention", MultiheadAttention)
    alias_name("parallel_state.rng._dropout", "Dropout", MaskSource)

    upgrade_on_load(ActivationDropout, _upgrade_dropout)
    upgrade_on_load(GPT, _upgrade_gpt)
    upgrade_on_load(LayerConfig, renaming(placement="coordinates"))
    upgrade_on_load(MaskSource, renaming(_site="_identity"))
    upgrade_on_load(MultiheadAttention, _upgrade_attention)


def _upgrade_attention(state: dict[str, Any]) -> dict[str, Any]:
    """It had no `core_attention`, and drew the dropout itself."""
    if "core_attention" in state["_modules"]:
        return state
    settings = state["_settings"]
    config = state.get("_config") or state["_site"]
    core = DotProductAttention(
        settings.heads.queries,
        settings.heads.size,
        settings.heads.groups,
        invariant_attention_dropout=settings.invariant_attention_dropout,
        _config=config.child("core_attention"),
    )
    core._dropout = state.pop("_dropout")
    state["_modules"]["core_attention"] = core.train(state["training"])
    state["_modules"]["proj"] = state["_modules"].pop("proj")  # it comes last
    return state


def _upgrade_dropout(state: dict[str, Any]) -> dict[str, Any]:
    return {"_backend": "auto"} | renaming(_dropout="masks", _placement="_coordinates")(state)


def _upgrade_gpt(state: dict[str, Any]) -> dict[str, Any]:
    if "_placement" not in state:
        return state
    children = state["_modules"]
    first_layer = next(iter(children["layers"].values()))
    state["_context"] = state.pop("_placement").context
    state["_backend"] = first_layer._config.backend
    old = state.pop("_dropout", None)  # it was no module
    if state["is_first"]:
        dropout = Dropout(
            old.masks.p,
            name="embedding",
            sequence_parallel=children["embedding"].sequence_parallel,
            context=state["_context"],
        )
        dropout._dropout = old  # it has the seed and the ranks
        children["_dropout"] = dropout.train(state["training"])
    return state
