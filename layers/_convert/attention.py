"""Our attention behind transformers' attention interface, for context parallelism and dropout.

Any other model keeps its own attention, which is right on each rank's heads.
"""

import re
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import nn

from parallel_state import LayoutError, StateError
from parallel_state._recomputation import replayable

from .._modules import DotProductAttention, Heads, LayerConfig
from . import transformers_private
from .conversion import Conversion
from .linear import has_split_output
from .operations import one_operation

_WITH_DROPOUT = "parallel_state"
_CONTEXT_PARALLEL = "parallel_state_context_parallel"


class WholeSequences(NamedTuple):
    """What attention must know of the whole sequences, of which this rank has a part.

    Attributes:
        hidden: True where a key is hidden, or None.
        cu_seqlens: The boundaries of packed documents, or None.
    """

    position_ids: torch.Tensor
    hidden: torch.Tensor | None
    cu_seqlens: torch.Tensor | None


class CurrentSequences:
    """Holds the `WholeSequences` while a model's forward pass runs under context parallelism."""

    value: WholeSequences | None = None


class _Window(NamedTuple):
    """A causal mask under context parallelism, as its window: a tensor would be quadratic."""

    size: int | None


class ConvertedAttention(DotProductAttention):
    """The attention of one of a model's modules. Each call says how many heads there are."""

    def __init__(self, config: LayerConfig, is_split: bool, sequences: CurrentSequences) -> None:
        super().__init__(1, 1, qkv_format="bshd", _config=config)
        self._is_split = is_split
        self.sequences = sequences

    def _heads_of(self, q: torch.Tensor, k: torch.Tensor, v: torch.Tensor) -> Heads:
        heads = Heads(q.shape[2], k.shape[2], q.shape[3])
        if not self._is_split:
            return heads
        ranks = self._config.size
        queries, groups = ranks * heads.queries, ranks * heads.groups
        return replace(heads, queries=queries, groups=groups, ranks=ranks, rank=self._config.rank)


def plan_attention(conversion: Conversion, model: Any, sequences: CurrentSequences) -> None:
    """Plan to take over the attention of one of transformers' models, if there is a need."""
    modules = list(filter(transformers_private.uses_attention_interface, model.modules()))
    is_context_parallel = conversion.sizes["cp"] > 1
    if not modules or not (is_context_parallel or _has_attention_dropout(model)):
        return
    for module in modules:
        if module not in conversion.elsewhere:
            config = conversion.layer_config(module, torch.device("cpu")).child("core_attention")
            conversion.edit(module, partial(_add_core, config, sequences))
    if is_context_parallel:
        functions = _CONTEXT_PARALLEL, _attend_to_all_ranks, _describe_mask
    else:
        functions = _WITH_DROPOUT, _attend_with_dropout, None  # type: ignore[assignment]
    conversion.edit(model, lambda model: transformers_private.set_attention(model, *functions))


def _has_attention_dropout(model: Any) -> bool:
    settings = vars(model.config.get_text_config()).items()
    rates = [value for name, value in settings if re.search("att.*drop", name)]
    return any(isinstance(rate, float) and rate > 0 for rate in rates)


def _add_core(config: LayerConfig, sequences: CurrentSequences, module: nn.Module) -> None:
    is_split = any(map(has_split_output, module.modules()))
    module.core_attention = ConvertedAttention(config, is_split, sequences)


def _attend_with_dropout(
    module: Any,
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    attention_mask: Any,
    **given: Any,
) -> tuple[torch.Tensor, None]:
    """Attention with transformers' own mask for torch's kernel: None, or True where visible."""
    mask = attention_mask  # some models pass it by that name
    is_additive = mask is not None and mask.dtype != torch.bool
    has_extras = given.get("softcap") is not None or given.get("s_aux") is not None
    is_ours = given.get("dropout") or has_extras
    if is_additive or given.get("position_bias") is not None or not is_ours:
        return transformers_private.attend_by_torch(module, q, k, v, mask, **given)
    if mask is not None:
        masking = {"attn_mask_type": "arbitrary", "attention_mask": ~mask[..., : k.shape[2]]}
    else:
        is_causal = q.shape[2] > 1 and _is_causal(module, given)
        masking = {"attn_mask_type": "causal" if is_causal else "no_mask"}
    return _attend(q, k, v, given.get("s_aux"), module.core_attention, masking, given), None


def _describe_mask(local_size: int | None = None, use_vmap: bool = False, **_: Any) -> _Window:
    if use_vmap:  # transformers' sign of a model's own mask function
        raise LayoutError(
            "The model adds a mask function of its own, but context parallelism knows only causal "
            "masks, windows, padding and packed documents. Use cp=1."
        )
    return _Window(local_size)


def _attend_to_all_ranks(
    module: Any,
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    attention_mask: Any,
    **given: Any,
) -> tuple[torch.Tensor, None]:
    core: ConvertedAttention = module.core_attention
    sequences, _ = replayable(core, lambda: core.sequences.value)
    if sequences is None:
        raise StateError(
            f"{core.name} is context-parallel, but its sequence was not split. Call the model "
            "that parallelize() returned, and not a part of it."
        )
    extras = [
        key for key in ("position_bias", "indices", "block_indices") if given.get(key) is not None
    ]
    if extras or not isinstance(attention_mask, _Window) or not _is_causal(module, given):
        raise LayoutError(
            f"{core.name} is given {extras[0] if extras else 'a mask that is not causal'}, which "
            "context parallelism cannot split. Use cp=1."
        )
    masking = {
        "attention_mask": sequences.hidden,
        "cu_seqlens": sequences.cu_seqlens,
        "window_size": (attention_mask.size - 1 if attention_mask.size else -1, 0),
    }
    return _attend(q, k, v, given.get("s_aux"), core, masking, given), None


def _is_causal(module: nn.Module, given: dict[str, Any]) -> bool:
    is_causal = given.get("is_causal")
    return getattr(module, "is_causal", True) if is_causal is None else is_causal


@one_operation
def _attend(
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    sinks: torch.Tensor | None,
    core: ConvertedAttention,
    masking: dict[str, Any],
    given: dict[str, Any],
) -> torch.Tensor:
    """From [batch, heads, sequence, size], compute [batch, sequence, heads, size]."""
    core.train()  # the model passes a rate of zero in evaluation
    core._dropout.p = given.get("dropout") or 0.0
    core.softmax_scale = given.get("scaling") or q.shape[-1] ** -0.5
    q, k, v = (x.transpose(1, 2) for x in (q, k, v))
    y = core.forward(q, k, v, sinks=sinks, softcap=given.get("softcap"), **masking)
    return y.unflatten(-1, (q.shape[2], -1))
