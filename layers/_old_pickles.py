"""The names by which pickles of earlier releases know this package's classes."""

import sys
from typing import Any

from parallel_state._old_pickles import alias_class, alias_modules, renaming
from parallel_state.rng._internal import MaskSource

from ._models import GPT
from ._modules import ActivationDropout, Dropout, Heads, LayerConfig, Normal

_MOVED = {
    "layers._checkpoint": "layers._state.checkpoint",
    "layers._checkpoint.load": "layers._state.checkpoint.load",
    "layers._checkpoint.save": "layers._state.checkpoint.save",
    "layers._modules.gpt": "layers._models.gpt",
    "layers._modules.qkv": "layers._modules.attention.qkv",
    "layers._modules.site": "layers._modules.config",
    "layers._ops.rotary": "layers._modules.rotary",
    "layers._ops.sequence": "layers._ops.context_parallel.sequence",
    "layers._training.full_state": "layers._state.whole_tensors",
}


def register() -> None:
    alias_modules(_MOVED, renamed={"BlockSettings": "AttentionSettings"})
    alias_class("layers._modules.site", "Site", LayerConfig, renaming(placement="coordinates"))
    alias_class("layers._modules.gpt", "GPT", GPT, _upgrade_gpt)
    alias_class("layers._modules.transformer", "HiddenDropout", ActivationDropout, _upgrade_dropout)
    alias_class("parallel_state.rng._dropout", "Dropout", MaskSource, renaming(_site="_identity"))
    # These classes have left the module that their neighbours are still in.
    vars(sys.modules["layers._modules.qkv"])["Heads"] = Heads
    vars(sys.modules["layers._modules.base"])["Normal"] = Normal


def _upgrade_dropout(state: dict[str, Any]) -> dict[str, Any]:
    return {"_backend": "auto"} | renaming(_dropout="masks", _placement="_coordinates")(state)


def _upgrade_gpt(state: dict[str, Any]) -> dict[str, Any]:
    children = state["_modules"]
    first_layer = next(iter(children["layers"].values()))
    state["_context"] = state.pop("_placement").context
    state["_backend"] = first_layer._config.backend
    if "_dropout" in state:  # it was no module
        old = state.pop("_dropout")
        dropout = Dropout(
            old.masks.p,
            name="embedding",
            sequence_parallel=children["embedding"].sequence_parallel,
            context=state["_context"],
        )
        dropout._dropout = old  # it has the seed and the ranks
        children["_dropout"] = dropout.train(state["training"])
    return state
